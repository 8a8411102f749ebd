#pragma once

#include <memory>

#include "backends/opencl/api.hpp"
#include "runtime/backend.hpp"
#include "runtime/worker.hpp"

namespace devferry::detail::opencl {

/// A command queue, used in order.
class OpenClStream : public Stream {
 public:
  OpenClStream(std::shared_ptr<_cl_context> context, DeviceId device);

  /// Retains someone else's queue. If that runs out of order, barriers surround each command.
  OpenClStream(std::shared_ptr<_cl_context> context, QueueId borrowed);

  void transfer(const Transfer& transfer) override;
  void fill(Location start, std::int64_t nbytes, std::uint8_t value) override;
  void launch(Function& function, const Launch& launch) override;
  bool can_call() const override { return true; }
  void call(std::function<void()> job) override;
  bool wait(const std::shared_ptr<Fence>& fence) override;
  std::shared_ptr<Fence> record() override;
  void synchronize() override;
  void* native_handle() const override { return is_borrowed_ ? queue_.get() : nullptr; }

  /// Holds later commands back until `event`, or if that is null, until all earlier commands.
  void enqueue_barrier(EventId event);

  /// Blocks until the driver has set memory aside for a new buffer. Thread-safe.
  void commit(MemId buffer);

  /// Blocks until the host may use the bytes. Dropping the result enqueues the unmapping.
  /// Thread-safe.
  std::shared_ptr<std::byte> map(Location start, std::int64_t nbytes, bool writable);

 private:
  /// Calls a clEnqueue function with `arguments`, and remembers its event.
  template <class Enqueue, class... Arguments>
  void enqueue(const char* name, Enqueue function, Arguments... arguments);

  std::shared_ptr<_cl_event> take_last_event();

  std::shared_ptr<_cl_context> context_;
  std::shared_ptr<_cl_command_queue> queue_;
  bool is_borrowed_ = false;
  bool is_out_of_order_ = false;
  /// The latest command's, if no fence has taken it. It saves `record` a marker.
  std::shared_ptr<_cl_event> last_event_;
  Worker worker_;
};

}  // namespace devferry::detail::opencl
