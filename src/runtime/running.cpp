#include "runtime/running.hpp"

#include <algorithm>
#include <iterator>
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

void run_work(Work work, const std::optional<Queue>& queue) {
  if (work.job) {
    run_job(queue, std::move(work.accesses), std::move(work.job));
  } else {
    run_on_device(*work.device, queue, std::move(work.accesses), std::move(work.commands),
                  work.blocking);
  }
}

void run_together(std::vector<Work> works, const std::optional<Queue>& queue) {
  for (auto first = works.begin(); first != works.end(); ++first) {
    if (first->job) run_work(std::move(*first), queue);
    if (!first->commands) continue;
    Work merged{.accesses = {}, .device = first->device};
    std::vector<StoredCommands> all;
    for (auto work = first; work != works.end(); ++work) {
      if (!work->commands || &work->device->state() != &merged.device->state()) continue;
      all.push_back(std::exchange(work->commands, nullptr));
      std::ranges::move(work->accesses, std::back_inserter(merged.accesses));
      merged.blocking = std::max(merged.blocking, work->blocking);
    }
    merged.commands = [all = std::move(all)](Stream& stream, Writing& writing) {
      for (const StoredCommands& commands : all) {
        commands(stream, writing);
        writing.begin();
      }
    };
    run_work(std::move(merged), queue);
  }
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
