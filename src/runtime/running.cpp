#include "runtime/running.hpp"

#include <utility>

#include "runtime/device_state.hpp"

namespace devferry::detail {

void run_job(const std::optional<Queue>& queue, Accesses accesses, Job job) {
  if (queue) {
    queue->state().enqueue_job(std::move(accesses), std::move(job));
  } else {
    run_blocking(accesses, job);
  }
}

bool is_queue_of(const Device& device, const std::optional<Queue>& queue) {
  return queue && &queue->device().state() == &device.state();
}

void run_on_device(const Device& device, const std::optional<Queue>& queue, Accesses accesses,
                   StoredCommands commands, Blocking blocking) {
  if (queue && is_queue_of(device, queue)) {
    queue->state().enqueue(std::move(accesses), commands, blocking);
    return;
  }
  run_job(queue, std::move(accesses), [device, commands = std::move(commands)](Writing& writing) {
    run_on_borrowed_stream(device.state(), commands, writing);
  });
}

void enqueue_transfer(Stream& stream, const Transfer& transfer, Writing& writing) {
  try {
    stream.transfer(transfer);
  } catch (const PartialTransfer&) {
    writing.begin();
    throw;
  }
  writing.begin();
}

void run_on_borrowed_stream(DeviceState& device, Commands commands, Writing& writing) {
  device.with_borrowed_stream([&](BorrowedStream& borrowed) {
    commands(borrowed.stream(), writing);
    writing.begin();
  });
}

}  // namespace devferry::detail
