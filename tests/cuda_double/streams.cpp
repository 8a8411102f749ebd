#include "streams.hpp"

#include <algorithm>
#include <utility>

namespace cuda_double {
namespace {

struct Event {
  Context* context = nullptr;
  Point recorded = {};
  CapturedPoint captured = {};  ///< Set instead of `recorded` by a record in a capture.
};

using Streams = Handles<CUstream, Stream>;
using Events = Handles<CUevent, Event>;

thread_local CUstream null_stream = CU_STREAM_LEGACY;

Point end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->completed + stream->pending.size()};
}

std::shared_ptr<Stream> create_stream(Context& context, bool blocking) {
  std::erase_if(context.streams, [](const std::shared_ptr<Stream>& stream) {
    return stream.use_count() == 1 && stream->pending.empty();
  });
  return context.streams.emplace_back(std::make_shared<Stream>(Stream{&context, blocking}));
}

CUstream create_stream_handle(unsigned int flags) {
  require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "unknown flags");
  auto stream = create_stream(current_context(), flags == CU_STREAM_DEFAULT);
  ++counter("live_streams");
  return immortal<Streams>().add(std::move(stream));
}

/// Appends a command, and adds the dependencies that the legacy stream's implicit synchronization
/// and `cuCtxWaitEvent` require.
Point append(const std::shared_ptr<Stream>& stream, Command command) {
  refuse_implicit_capture(*stream);
  const auto& waits = stream->context->waits;
  if (waits != nullptr && !waits->pending.empty()) command.after.push_back(end_of(waits));
  const auto& legacy = stream->context->legacy_stream;
  for (const auto& other : stream->context->streams) {
    const bool ordered = stream == legacy ? other->blocking : stream->blocking && other == legacy;
    if (ordered && other != stream && !other->pending.empty()) {
      command.after.push_back(end_of(other));
    }
  }
  stream->pending.push_back(std::move(command));
  return end_of(stream);
}

bool uses(const Command& command, Allocation::State state) {
  return std::ranges::any_of(command.operands,
                             [&](const auto& block) { return block && block->state() == state; });
}

void run_until(const Point& point) {  // Recurses one level per stream at most.
  if (point.stream == nullptr) return;
  Stream& stream = *point.stream;
  while (stream.completed < point.count) {
    for (const Point& earlier : stream.pending.front().after) run_until(earlier);
    const Command command = std::move(stream.pending.front());
    stream.pending.pop_front();
    ++stream.completed;
    if (stream.context->fault != CUDA_SUCCESS || !command.run) continue;
    if (uses(command, Allocation::State::Freed)) {
      raise_fault(*stream.context, CUDA_ERROR_ILLEGAL_ADDRESS, "memory was freed before its use");
    } else if (uses(command, Allocation::State::Promised)) {
      raise_fault(*stream.context, CUDA_ERROR_ILLEGAL_ADDRESS,
                  "memory was used before its stream allocated it");
    } else {
      command.run();
    }
  }
}

void wait_for(const Point& point) {
  run_until(point);
  if (point.stream != nullptr) check_fault(*point.stream->context);
}

/// The first query of a point reports that it is not ready, and the second runs the work, so that a
/// caller that only polls still finishes.
void poll(const Point& point) {
  if (point.stream != nullptr &&
      point.count > std::max(point.stream->completed, point.stream->polled)) {
    check_fault(*point.stream->context);
    point.stream->polled = point.count;
    throw Outcome{CUDA_ERROR_NOT_READY};
  }
  wait_for(point);
}

/// What a query or a synchronization of the stream waits for.
Point host_visible_end(CUstream handle) {
  const auto stream = stream_of(handle);
  refuse_if_captured(stream->captured, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                     "the stream is in a capture");
  refuse_implicit_capture(*stream);
  refuse_if_unsafe();
  return end_of(stream);
}

/// What a query or a synchronization of the event waits for.
Point host_visible_point(CUevent handle) {
  const Event& event = *immortal<Events>().get(handle);
  refuse_if_captured(event.captured, CUDA_ERROR_CAPTURED_EVENT,
                     "the event was recorded in a capture");
  refuse_if_unsafe();
  return event.recorded;
}

Event& event_of(const Context& context, CUevent handle) {
  Event& event = *immortal<Events>().get(handle);
  require(event.context == &context, CUDA_ERROR_INVALID_HANDLE,
          "the event belongs to another context");
  return event;
}

}  // namespace

void set_null_stream(CUstream meaning) { null_stream = meaning; }

std::shared_ptr<Stream> stream_of(CUstream handle) {
  if (handle == nullptr) handle = null_stream;
  if (reinterpret_cast<std::uintptr_t>(handle) > 2) return immortal<Streams>().get(handle);
  Context& context = current_context();
  auto& stream = reinterpret_cast<std::uintptr_t>(handle) == 2
                     ? context.per_thread_streams[std::this_thread::get_id()]
                     : context.legacy_stream;
  if (stream == nullptr) stream = create_stream(context, true);
  return stream;
}

std::shared_ptr<Stream> current_stream(CUstream handle) {
  const Context& context = current_context();
  auto stream = stream_of(handle);
  require(stream->context == &context, CUDA_ERROR_INVALID_HANDLE,
          "the stream belongs to another context");
  return stream;
}

void submit(const std::shared_ptr<Stream>& stream, Operands operands, std::function<void()> run) {
  if (stream->captured) {
    capture_command(*stream);
    return;
  }
  const Point end = append(stream, {{}, std::move(operands), std::move(run)});
  if (setting("EAGER", 0) != 0) run_until(end);
}

void drain(const std::shared_ptr<Stream>& stream) {
  refuse_if_captured(stream->captured, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                     "the stream is in a capture");
  wait_for(append(stream, {}));
}

}  // namespace cuda_double

using namespace cuda_double;

CUresult cuStreamCreate(CUstream* handle, unsigned int flags) {
  return enter(__func__, [&] { *handle = create_stream_handle(flags); });
}

// The double has one priority, and cuda.h says that any other is clamped to the range.
CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned int flags, int /*priority*/) {
  return enter(__func__, [&] { *handle = create_stream_handle(flags); });
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return enter(__func__, [&] {
    current_context();
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = 0;
  });
}

CUresult cuStreamDestroy_v2(CUstream handle) {
  return enter(__func__, [&] {
    abandon_capture(*immortal<Streams>().remove(handle));
    --counter("live_streams");
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return enter(__func__,
               [&] { *context = reinterpret_cast<CUcontext>(stream_of(handle)->context); });
}

// CUDA orders only commands with the legacy stream, so this call waits for no other stream.
CUresult cuStreamSynchronize(CUstream handle) {
  return enter(__func__, [&] {
    count_host_wait();
    wait_for(host_visible_end(handle));
  });
}

CUresult cuStreamQuery(CUstream handle) {
  return enter(__func__, [&] { poll(host_visible_end(handle)); });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned int flags) {
  return enter(__func__, [&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    const auto stream = current_stream(handle);
    const Event& event = *immortal<Events>().get(event_handle);
    if (!stream->captured && !event.captured) {
      append(stream, {{event.recorded}});
    } else if (event.captured || event.recorded.stream != nullptr) {
      capture_wait(stream, event.captured);
    }
  });
}

CUresult cuCtxSynchronize() {
  return enter(__func__, [&] {
    const Context& context = current_context();
    count_host_wait();
    refuse_if_any_stream_captures(context);
    for (const auto& stream : context.streams) run_until(end_of(stream));
    check_fault(context);
  });
}

CUresult cuCtxRecordEvent(CUcontext context_handle, CUevent handle) {
  return enter(__func__, [&] {
    Context& context = context_of(context_handle);
    check_fault(context);
    Event& event = event_of(context, handle);
    refuse_if_any_stream_captures(context);
    if (context.records == nullptr) context.records = create_stream(context, false);
    Command command;
    for (const auto& stream : context.streams) {
      if (!stream->pending.empty()) command.after.push_back(end_of(stream));
    }
    event = {&context, append(context.records, std::move(command))};
  });
}

CUresult cuCtxWaitEvent(CUcontext context_handle, CUevent handle) {
  return enter(__func__, [&] {
    Context& context = context_of(context_handle);
    check_fault(context);
    const Event& event = *immortal<Events>().get(handle);
    refuse_if_any_stream_captures(context);
    refuse_if_captured(event.captured, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                       "the event was recorded in a capture");
    if (context.waits == nullptr) context.waits = create_stream(context, false);
    append(context.waits, {{event.recorded}});
  });
}

CUresult cuEventCreate(CUevent* handle, unsigned int flags) {
  return enter(__func__, [&] {
    require(flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING), CUDA_ERROR_INVALID_VALUE,
            "unknown flags");
    *handle = immortal<Events>().add(std::make_shared<Event>(Event{&current_context()}));
    ++counter("live_events");
  });
}

CUresult cuEventDestroy_v2(CUevent handle) {
  return enter(__func__, [&] {
    immortal<Events>().remove(handle);
    --counter("live_events");
  });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return enter(__func__, [&] {
    Event& event = event_of(current_context(), handle);
    const auto stream = current_stream(stream_handle);
    event = stream->captured ? Event{event.context, {}, capture_record(*stream)}
                             : Event{event.context, append(stream, {})};
  });
}

CUresult cuEventQuery(CUevent handle) {
  return enter(__func__, [&] { poll(host_visible_point(handle)); });
}

CUresult cuEventSynchronize(CUevent handle) {
  return enter(__func__, [&] {
    count_host_wait();
    wait_for(host_visible_point(handle));
  });
}
