#pragma once

// Runs work in a queue if the caller gave one, and otherwise at once.

#include <optional>

#include "runtime/queue_state.hpp"

namespace devferry::detail {

/// Runs `job` after the work that it conflicts with: on this thread if there is no queue, and
/// otherwise through `QueueState::enqueue_job`.
void run_job(const std::optional<Queue>& queue, Accesses accesses, Job job);

/// Runs `commands` on a stream of `device`, in order with `queue`, which may belong to another
/// device. Without a queue, this waits for the commands.
void run_on_device(const Device& device, const std::optional<Queue>& queue, Accesses accesses,
                   StoredCommands commands, Blocking blocking = Blocking::Never);

/// Whether `queue` puts its work on a stream of `device`.
bool is_queue_of(const Device& device, const std::optional<Queue>& queue);

/// Enqueues `transfer` on `stream`, and calls `writing.begin()` if the transfer may write anything.
void enqueue_transfer(Stream& stream, const Transfer& transfer, Writing& writing);

/// Puts `commands` on a stream borrowed from `device`, and waits for them.
void run_on_borrowed_stream(DeviceState& device, Commands commands, Writing& writing);

}  // namespace devferry::detail
