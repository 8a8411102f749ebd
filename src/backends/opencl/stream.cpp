#include "backends/opencl/stream.hpp"

#include <array>
#include <utility>

#include "backends/opencl/program.hpp"
#include "backends/opencl/query.hpp"

namespace devferry::detail::opencl {
namespace {

constexpr Uint kNonBlocking = 0;
constexpr Uint kBlocking = 1;

class EventFence final : public Fence {
 public:
  EventFence(std::shared_ptr<_cl_event> event, ContextId context)
      : event_(std::move(event)), context_(context) {}

  EventId event() const { return event_.get(); }
  ContextId context() const { return context_; }

  bool done() override {
    const auto status = query<Status>(api().clGetEventInfo, event(), kEventStatus);
    if (status < 0) check(status, "an enqueued command");
    return status == kComplete;
  }

  void wait() override {
    EventId awaited = event();
    const Status status = api().clWaitForEvents(1, &awaited);
    if (status != kSuccess) done();  // The event's status has the real cause, which this throws.
    check(status, "clWaitForEvents");
  }

 private:
  std::shared_ptr<_cl_event> event_;
  ContextId context_;
};

MemId mem(const Location& location) { return static_cast<MemId>(location.handle); }
Size size(std::int64_t value) { return static_cast<Size>(value); }

}  // namespace

OpenClStream::OpenClStream(std::shared_ptr<_cl_context> context, const DeviceInfo& info,
                           DeviceId device)
    : context_(std::move(context)), can_call_(info.shares_host_memory) {
  Status status = kSuccess;
  queue_ = own(api().clCreateCommandQueue(context_.get(), device, 0, &status),
               api().clReleaseCommandQueue);
  check(status, "clCreateCommandQueue");
}

OpenClStream::OpenClStream(std::shared_ptr<_cl_context> context, const DeviceInfo& info,
                           QueueId borrowed)
    : context_(std::move(context)),
      can_call_(info.shares_host_memory),
      is_borrowed_(true),
      is_out_of_order_((query<Flags>(api().clGetCommandQueueInfo, borrowed, kQueueProperties) &
                        kQueueOutOfOrder) != 0) {
  check(api().clRetainCommandQueue(borrowed), "clRetainCommandQueue");
  queue_ = own(borrowed, api().clReleaseCommandQueue);
}

// On an out-of-order queue, a barrier goes before each command. The barrier after it comes from the
// next command or from the next fence.
template <class Enqueue, class... Arguments>
void OpenClStream::enqueue(const char* name, Enqueue function, Arguments... arguments) {
  if (is_out_of_order_) enqueue_barrier(nullptr);
  EventId event = nullptr;
  check(function(queue_.get(), arguments..., 0, nullptr, &event), name);
  last_event_ = own(event, api().clReleaseEvent);
}

void OpenClStream::transfer(const Transfer& transfer) {
  const Location& dst = transfer.dst.start;
  const Location& src = transfer.src.start;
  if (transfer.is_linear()) {
    const Size nbytes = size(transfer.width);
    if (dst.handle == nullptr) {
      enqueue("clEnqueueReadBuffer", api().clEnqueueReadBuffer, mem(src), kNonBlocking,
              size(src.offset), nbytes, dst.address);
    } else if (src.handle == nullptr) {
      enqueue("clEnqueueWriteBuffer", api().clEnqueueWriteBuffer, mem(dst), kNonBlocking,
              size(dst.offset), nbytes, src.address);
    } else {
      enqueue("clEnqueueCopyBuffer", api().clEnqueueCopyBuffer, mem(src), mem(dst),
              size(src.offset), size(dst.offset), nbytes);
    }
    return;
  }

  const std::array<Size, 3> region{size(transfer.width), size(transfer.height),
                                   size(transfer.depth)};
  const std::array<Size, 3> dst_origin{size(dst.offset), 0, 0};
  const std::array<Size, 3> src_origin{size(src.offset), 0, 0};
  const Size dst_row = size(transfer.dst.row_pitch);
  const Size src_row = size(transfer.src.row_pitch);
  const Size dst_slice = size(transfer.dst.slice_pitch);
  const Size src_slice = size(transfer.src.slice_pitch);
  if (dst.handle == nullptr) {
    enqueue("clEnqueueReadBufferRect", api().clEnqueueReadBufferRect, mem(src), kNonBlocking,
            src_origin.data(), dst_origin.data(), region.data(), src_row, src_slice, dst_row,
            dst_slice, dst.address);
  } else if (src.handle == nullptr) {
    enqueue("clEnqueueWriteBufferRect", api().clEnqueueWriteBufferRect, mem(dst), kNonBlocking,
            dst_origin.data(), src_origin.data(), region.data(), dst_row, dst_slice, src_row,
            src_slice, src.address);
  } else {
    enqueue("clEnqueueCopyBufferRect", api().clEnqueueCopyBufferRect, mem(src), mem(dst),
            src_origin.data(), dst_origin.data(), region.data(), src_row, src_slice, dst_row,
            dst_slice);
  }
}

void OpenClStream::fill(Location start, std::int64_t nbytes, std::uint8_t value) {
  // Drivers write one pattern at a time, so the widest one that fits is the fastest.
  std::array<std::uint8_t, 16> pattern{};
  pattern.fill(value);
  const Size width = size(start.offset | nbytes) % pattern.size() == 0 ? pattern.size() : 1;
  enqueue("clEnqueueFillBuffer", api().clEnqueueFillBuffer, mem(start), pattern.data(), width,
          size(start.offset), size(nbytes));
}

void OpenClStream::launch(Function& function, const Launch& launch) {
  std::array<Size, 3> global{};
  std::array<Size, 3> local{};
  for (std::size_t i = 0; i < global.size(); ++i) {
    local[i] = size(launch.block[i]);
    global[i] = size(launch.grid[i]) * local[i];
  }
  static_cast<OpenClFunction&>(function).with_arguments(launch.arguments, [&](KernelId kernel) {
    enqueue("clEnqueueNDRangeKernel", api().clEnqueueNDRangeKernel, kernel, Uint{3}, nullptr,
            global.data(), local.data());
  });
}

// The worker thread waits for the commands enqueued so far, runs the job, and then completes a user
// event. Later commands wait for that event.
void OpenClStream::call(std::function<void()> job) {
  const std::shared_ptr<_cl_event> reached = take_last_event();
  Status status = kSuccess;
  const auto gate = own(api().clCreateUserEvent(context_.get(), &status), api().clReleaseEvent);
  check(status, "clCreateUserEvent");
  enqueue_barrier(gate.get());
  try {
    worker_.post([reached, gate, job = std::move(job)] {
      // A failure here is reported by the fence of the command that failed.
      EventId awaited = reached.get();
      api().clWaitForEvents(1, &awaited);
      job();
      api().clSetUserEventStatus(gate.get(), kComplete);
    });
  } catch (...) {
    api().clSetUserEventStatus(gate.get(), kComplete);
    throw;
  }
}

bool OpenClStream::can_wait(const Fence& fence) const {
  const auto* known = dynamic_cast<const EventFence*>(&fence);
  return known != nullptr && known->context() == context_.get();
}

void OpenClStream::wait(const std::shared_ptr<Fence>& fence) {
  enqueue_barrier(static_cast<const EventFence&>(*fence).event());
}

std::shared_ptr<Fence> OpenClStream::record() {
  return std::make_shared<EventFence>(take_last_event(), context_.get());
}

void OpenClStream::synchronize() {
  const std::shared_ptr<_cl_event> last = std::exchange(last_event_, nullptr);
  check(api().clFinish(queue_.get()), "clFinish");
  // clFinish succeeds even if a command failed, so check the last event too.
  if (last) EventFence(last, context_.get()).done();
}

void OpenClStream::commit(MemId buffer) {
  EventId event = nullptr;
  const Status status = api().clEnqueueMigrateMemObjects(
      queue_.get(), 1, &buffer, kMigrateWithoutContent, 0, nullptr, &event);
  check(status == kOutOfResources ? kAllocationFailure : status, "clEnqueueMigrateMemObjects");
  EventFence(own(event, api().clReleaseEvent), context_.get()).wait();
}

std::shared_ptr<std::byte> OpenClStream::map(Location start, std::int64_t nbytes, bool writable) {
  Status status = kSuccess;
  void* mapped = api().clEnqueueMapBuffer(
      queue_.get(), mem(start), kBlocking, writable ? kMapRead | kMapWrite : kMapRead,
      size(start.offset), size(nbytes), 0, nullptr, nullptr, &status);
  check(status, "clEnqueueMapBuffer");
  return {static_cast<std::byte*>(mapped), [queue = queue_, memory = mem(start)](void* address) {
            if (!is_driver_usable()) return;
            api().clEnqueueUnmapMemObject(queue.get(), memory, address, 0, nullptr, nullptr);
            api().clFlush(queue.get());
          }};
}

void OpenClStream::enqueue_barrier(EventId event) {
  EventId passed = nullptr;
  const bool waits_for_all = event == nullptr;
  check(api().clEnqueueBarrierWithWaitList(queue_.get(), waits_for_all ? 0 : 1,
                                           waits_for_all ? nullptr : &event, &passed),
        "clEnqueueBarrierWithWaitList");
  last_event_ = own(passed, api().clReleaseEvent);
}

std::shared_ptr<_cl_event> OpenClStream::take_last_event() {
  if (is_out_of_order_) enqueue_barrier(nullptr);
  if (!last_event_) enqueue("clEnqueueMarkerWithWaitList", api().clEnqueueMarkerWithWaitList);
  check(api().clFlush(queue_.get()), "clFlush");
  return std::exchange(last_event_, nullptr);
}

}  // namespace devferry::detail::opencl
