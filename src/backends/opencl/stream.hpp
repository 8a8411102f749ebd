#pragma once

#include <memory>

#include "backends/opencl/api.hpp"
#include "runtime/backend.hpp"
#include "runtime/worker.hpp"

namespace devferry::detail::opencl {

/// An in-order command queue.
class OpenClStream final : public Stream {
 public:
  OpenClStream(std::shared_ptr<_cl_context> context, DeviceId device);

  void transfer(const Transfer& transfer) override;
  void fill(Location start, std::int64_t nbytes, std::uint8_t value) override;
  void launch(Function& function, const Launch& launch) override;
  bool can_call() const override { return true; }
  void call(std::function<void()> job) override;
  bool wait(const std::shared_ptr<Fence>& fence) override;
  std::shared_ptr<Fence> record() override;
  void synchronize() override;

  /// Blocks until the driver has set memory aside for a new buffer. Thread-safe.
  void commit(MemId buffer);

  /// Blocks until the host may use the bytes. Dropping the result enqueues the unmapping.
  /// Thread-safe.
  std::shared_ptr<std::byte> map(Location start, std::int64_t nbytes, bool writable);

 private:
  /// Calls a clEnqueue function with `arguments`, and remembers its event.
  template <class Enqueue, class... Arguments>
  void enqueue(const char* name, Enqueue function, Arguments... arguments);

  void enqueue_barrier(EventId event);
  std::shared_ptr<_cl_event> take_last_event();

  std::shared_ptr<_cl_context> context_;
  std::shared_ptr<_cl_command_queue> queue_;
  /// The latest command's, if no fence has taken it. It saves `record` a marker.
  std::shared_ptr<_cl_event> last_event_;
  Worker worker_;
};

}  // namespace devferry::detail::opencl
