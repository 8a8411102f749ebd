#include "capture.hpp"

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "streams.hpp"

namespace cuda_double {

struct Capture {
  CUstreamCaptureMode mode;
  std::vector<std::shared_ptr<Stream>> streams;  ///< The first began it. Empty once it has ended.
  std::thread::id thread = std::this_thread::get_id();
  std::size_t node_count = 0;
  bool invalidated = false;
};

namespace {

struct Graph {};

using Graphs = Handles<CUgraph, Graph>;
using OngoingCaptures = std::vector<std::shared_ptr<Capture>>;
using CaptureFilter = std::function<bool(const Capture&)>;

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void check_mode(CUstreamCaptureMode mode) {
  require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE, "unknown capture mode");
}

void check_valid(const Capture& capture) {
  if (capture.invalidated) throw Outcome{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
}

void refuse_conflicts(const CaptureFilter& conflicts, CUresult code, const char* rule) {
  bool found = false;
  for (const auto& capture : immortal<OngoingCaptures>()) {
    if (conflicts(*capture)) found = capture->invalidated = true;
  }
  require(!found, code, rule);
}

bool is_legacy(const Stream& stream) { return stream.context->legacy_stream.get() == &stream; }

/// Whether `stream` is a legacy stream that is ordered with one of the capture's streams.
bool depends_implicitly(const Stream& stream, const Capture& capture) {
  return is_legacy(stream) && std::ranges::any_of(capture.streams, [&](const auto& member) {
           return member->blocking && member->context == stream.context;
         });
}

void add_node(CapturedPoint& end) { end.nodes.insert(end.capture->node_count++); }

void finish(Capture& capture) {
  for (const auto& stream : std::exchange(capture.streams, {})) stream->captured = {};
  std::erase_if(immortal<OngoingCaptures>(),
                [&](const auto& each) { return each.get() == &capture; });
}

}  // namespace

void capture_command(Stream& stream) {
  check_valid(*stream.captured.capture);
  add_node(stream.captured);
  tally("captured_commands");
}

CapturedPoint capture_record(const Stream& stream) {
  check_valid(*stream.captured.capture);
  return stream.captured;
}

void capture_wait(const std::shared_ptr<Stream>& stream, const CapturedPoint& event) {
  CapturedPoint& end = stream->captured;
  if (!event) {
    refuse_if_captured(end, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                       "a capturing stream waits for an event from outside the capture");
  }
  require(!event.capture->streams.empty(), CUDA_ERROR_CAPTURED_EVENT,
          "the event was recorded in a capture that has ended");
  if (is_legacy(*stream)) {
    refuse_if_captured(event, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                       "the legacy stream cannot join a capture");
  }
  if (end && end.capture != event.capture) {
    end.capture->invalidated = true;
    refuse_if_captured(event, CUDA_ERROR_STREAM_CAPTURE_MERGE, "this would merge two captures");
  }
  check_valid(*event.capture);
  if (!end) {
    end.capture = event.capture;
    end.capture->streams.push_back(stream);
    add_node(end);  // So that the stream must be joined back even if it is given no work.
  }
  end.nodes.insert(event.nodes.begin(), event.nodes.end());
}

void abandon_capture(const Stream& stream) {
  const auto capture = stream.captured.capture;
  if (capture != nullptr && capture->streams.front().get() == &stream) finish(*capture);
}

void refuse_if_captured(const CapturedPoint& point, CUresult code, const char* rule) {
  if (!point) return;
  point.capture->invalidated = true;
  throw Outcome{code, rule};
}

void refuse_implicit_capture(const Stream& stream) {
  refuse_conflicts([&](const Capture& capture) { return depends_implicitly(stream, capture); },
                   CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                   "the legacy stream is used during the capture of a blocking stream");
}

void refuse_if_any_stream_captures(const Context& context) {
  refuse_conflicts(
      [&](const Capture& capture) {
        return std::ranges::any_of(capture.streams,
                                   [&](const auto& stream) { return stream->context == &context; });
      },
      CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream of the context is in a capture");
}

void refuse_if_unsafe() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  refuse_conflicts(
      [](const Capture& capture) {
        if (capture.thread == std::this_thread::get_id()) {
          return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        }
        return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
               thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
      },
      CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "an unsafe call during a capture");
}

}  // namespace cuda_double

using namespace cuda_double;

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
  return enter(__func__, [&] {
    check_mode(mode);
    const auto stream = current_stream(handle);
    require(!is_legacy(*stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the legacy stream cannot be captured");
    require(!stream->captured, CUDA_ERROR_ILLEGAL_STATE, "the stream is already in a capture");
    stream->captured.capture = std::make_shared<Capture>(Capture{mode, {stream}});
    immortal<OngoingCaptures>().push_back(stream->captured.capture);
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return enter(__func__, [&] {
    *graph = nullptr;
    const auto stream = stream_of(handle);
    const CapturedPoint end = stream->captured;
    require(end.capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not in a capture");
    Capture& capture = *end.capture;
    if (capture.streams.front() != stream) {
      refuse_if_captured(end, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
                         "the capture began on another stream");
    }
    if (capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        capture.thread != std::this_thread::get_id()) {
      refuse_if_captured(end, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
                         "the capture began on another thread");
    }
    finish(capture);
    check_valid(capture);
    require(end.nodes.size() == capture.node_count, CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
            "a stream that entered the capture was not joined back");
    *graph = immortal<Graphs>().add(std::make_shared<Graph>());
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return enter(__func__, [&] {
    const auto stream = stream_of(handle);
    for (const auto& capture : immortal<OngoingCaptures>()) {
      if (depends_implicitly(*stream, *capture)) throw Outcome{CUDA_ERROR_STREAM_CAPTURE_IMPLICIT};
    }
    if (!stream->captured) {
      *status = CU_STREAM_CAPTURE_STATUS_NONE;
    } else {
      *status = stream->captured.capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                                      : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    }
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return enter(__func__, [&] {
    check_mode(*mode);
    std::swap(*mode, thread_mode);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return enter(__func__, [&] { immortal<Graphs>().remove(graph); });
}
