#include "streams.hpp"

#include <algorithm>
#include <utility>

namespace cuda_double {
namespace {

struct Event {
  Context* context = nullptr;
  Point recorded = {};
};

using Streams = Handles<CUstream, Stream>;
using Events = Handles<CUevent, Event>;

Point end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->completed + stream->pending.size()};
}

std::shared_ptr<Stream> create_stream(Context& context, bool blocking) {
  std::erase_if(context.streams, [](const std::shared_ptr<Stream>& stream) {
    return stream.use_count() == 1 && stream->pending.empty();
  });
  return context.streams.emplace_back(std::make_shared<Stream>(Stream{&context, blocking}));
}

std::shared_ptr<Stream> stream_of(CUstream handle) {
  if (reinterpret_cast<std::uintptr_t>(handle) > 2) return immortal<Streams>().get(handle);
  Context& context = current_context();
  auto& stream = reinterpret_cast<std::uintptr_t>(handle) == 2
                     ? context.per_thread_streams[std::this_thread::get_id()]
                     : context.legacy_stream;
  if (stream == nullptr) stream = create_stream(context, true);
  return stream;
}

/// Appends a command, and adds the dependencies that the legacy stream's implicit synchronization
/// requires.
Point append(const std::shared_ptr<Stream>& stream, Command command) {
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

void run_until(const Point& point) {  // Recurses one level per stream at most.
  if (point.stream == nullptr) return;
  Stream& stream = *point.stream;
  while (stream.completed < point.count) {
    for (const Point& earlier : stream.pending.front().after) run_until(earlier);
    const Command command = std::move(stream.pending.front());
    stream.pending.pop_front();
    ++stream.completed;
    if (stream.context->fault != CUDA_SUCCESS || !command.run) continue;
    if (std::ranges::any_of(command.operands,
                            [](const auto& block) { return block && block->is_freed(); })) {
      raise_fault(*stream.context, CUDA_ERROR_ILLEGAL_ADDRESS, "memory was freed before its use");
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

}  // namespace

std::shared_ptr<Stream> current_stream(CUstream handle) {
  const Context& context = current_context();
  auto stream = stream_of(handle);
  require(stream->context == &context, CUDA_ERROR_INVALID_HANDLE,
          "the stream belongs to another context");
  return stream;
}

void submit(const std::shared_ptr<Stream>& stream, Operands operands, std::function<void()> run) {
  const Point end = append(stream, {{}, std::move(operands), std::move(run)});
  if (setting("EAGER", 0) != 0) run_until(end);
}

}  // namespace cuda_double

using namespace cuda_double;

CUresult cuStreamCreate(CUstream* handle, unsigned int flags) {
  return enter(__func__, [&] {
    require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    *handle = immortal<Streams>().add(create_stream(current_context(), flags == CU_STREAM_DEFAULT));
    ++counter("live_streams");
  });
}

CUresult cuStreamDestroy_v2(CUstream handle) {
  return enter(__func__, [&] {
    immortal<Streams>().remove(handle);
    --counter("live_streams");
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return enter(__func__,
               [&] { *context = reinterpret_cast<CUcontext>(stream_of(handle)->context); });
}

// CUDA orders only commands with the legacy stream, so this call waits for no other stream.
CUresult cuStreamSynchronize(CUstream handle) {
  return enter(__func__, [&] { wait_for(end_of(stream_of(handle))); });
}

CUresult cuStreamQuery(CUstream handle) {
  return enter(__func__, [&] { poll(end_of(stream_of(handle))); });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned int flags) {
  return enter(__func__, [&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    append(current_stream(handle), {{immortal<Events>().get(event)->recorded}});
  });
}

CUresult cuCtxSynchronize() {
  return enter(__func__, [&] {
    const Context& context = current_context();
    for (const auto& stream : context.streams) run_until(end_of(stream));
    check_fault(context);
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

CUresult cuEventRecord(CUevent handle, CUstream stream) {
  return enter(__func__, [&] {
    Event& event = *immortal<Events>().get(handle);
    require(event.context == &current_context(), CUDA_ERROR_INVALID_HANDLE,
            "the event belongs to another context");
    event.recorded = append(current_stream(stream), {});
  });
}

CUresult cuEventQuery(CUevent handle) {
  return enter(__func__, [&] { poll(immortal<Events>().get(handle)->recorded); });
}

CUresult cuEventSynchronize(CUevent handle) {
  return enter(__func__, [&] { wait_for(immortal<Events>().get(handle)->recorded); });
}
