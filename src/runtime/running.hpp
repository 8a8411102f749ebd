#pragma once

// Runs work in a queue if the caller gave one, and otherwise at once.

#include <optional>
#include <vector>

#include "runtime/queue_state.hpp"

namespace devferry::detail {

/// Runs `job` after the work that it conflicts with: on this thread if there is no queue, and
/// otherwise through `QueueState::enqueue_job`.
void run_job(const std::optional<Queue>& queue, Accesses accesses, Job job);

/// Runs `commands` on a stream of `device`, in order with `queue`, which may belong to another
/// device. Without a queue, this waits for the commands.
void run_on_device(const Device& device, const std::optional<Queue>& queue, Accesses accesses,
                   StoredCommands commands, Blocking blocking = Blocking::Never);

/// Work that is ready to run: either a job, or commands for a stream of `device`.
struct Work {
  Accesses accesses;
  Job job = nullptr;
  StoredCommands commands = nullptr;
  const Device* device = nullptr;  ///< The accesses keep it alive.
  Blocking blocking = Blocking::Never;
};

/// Calls `run_job` or `run_on_device`.
void run_work(Work work, const std::optional<Queue>& queue);

/// Runs pieces of work that do not depend on each other, in any order. All the commands for one
/// device become one task, so a blocking call waits once for each device.
void run_together(std::vector<Work> works, const std::optional<Queue>& queue);

/// Whether `queue` puts its work on a stream of `device`.
bool is_queue_of(const Device& device, const std::optional<Queue>& queue);

/// Enqueues `transfer` on `stream`, and calls `writing.begin()` if the transfer may write anything.
void enqueue_transfer(Stream& stream, const Transfer& transfer, Writing& writing);

/// Puts `commands` on a stream borrowed from `device`, and waits for them.
void run_on_borrowed_stream(DeviceState& device, Commands commands, Writing& writing);

}  // namespace devferry::detail
