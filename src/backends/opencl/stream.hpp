#pragma once

#include <memory>

#include "backends/opencl/api.hpp"
#include "runtime/backend.hpp"
#include "runtime/worker.hpp"

namespace devferry::detail::opencl {

/// A command queue, used in order.
class OpenClStream : public Stream {
 public:
  OpenClStream(std::shared_ptr<_cl_context> context, const DeviceInfo& info, DeviceId device);

  /// Retains another library's queue. If it is an out-of-order queue, barriers surround each
  /// command.
  OpenClStream(std::shared_ptr<_cl_context> context, const DeviceInfo& info, QueueId borrowed);

  void transfer(const Transfer& transfer) override;
  void fill(Location start, std::int64_t nbytes, std::uint8_t value) override;
  void launch(Function& function, const Launch& launch) override;
  bool can_call() const override { return can_call_; }
  void call(std::function<void()> job) override;
  bool can_wait(const Fence& fence) const override;
  void wait(const std::shared_ptr<Fence>& fence) override;
  std::shared_ptr<Fence> record() override;
  void synchronize() override;
  void* native_handle() const override { return is_borrowed_ ? queue_.get() : nullptr; }

  /// Makes later commands wait for `event`, or for all earlier commands if `event` is null.
  void enqueue_barrier(EventId event);

  /// Blocks until the driver has set memory aside for a new buffer. Thread-safe.
  void commit(MemId buffer);

  /// Maps the bytes, and blocks until the host may use them. Dropping the result enqueues the
  /// unmapping. Thread-safe.
  std::shared_ptr<std::byte> map(Location start, std::int64_t nbytes, bool writable);

 protected:
  /// Makes the next fence come after the commands that others have enqueued meanwhile.
  void forget_last_event() { last_event_ = nullptr; }

 private:
  /// Calls a clEnqueue function with `arguments`, and remembers its event.
  template <class Enqueue, class... Arguments>
  void enqueue(const char* name, Enqueue function, Arguments... arguments);

  std::shared_ptr<_cl_event> take_last_event();

  std::shared_ptr<_cl_context> context_;
  std::shared_ptr<_cl_command_queue> queue_;
  /// `call` holds the queue with a user event. OpenCL leaves it undefined to release any object
  /// while such an event is pending, and on a discrete GPU, whose releases wait for the device,
  /// that is a deadlock. Any thread may release something at any time, so those GPUs get no user
  /// events.
  bool can_call_;
  bool is_borrowed_ = false;
  bool is_out_of_order_ = false;
  /// The event of the latest command, unless a fence has taken it. `record` uses it to avoid
  /// enqueuing a marker.
  std::shared_ptr<_cl_event> last_event_;
  Worker worker_;
};

}  // namespace devferry::detail::opencl
