#pragma once

#include <memory>

#include "devferry/device.hpp"

namespace devferry {

namespace detail {
class QueueState;
class Task;
}  // namespace detail

/// A point in a queue.
class Event {
 public:
  /// Whether all work before the event has ended, successfully or not. Does not block.
  bool done() const;

  /// Blocks until `done()`. Throws if work before the event failed and `Queue::synchronize` has not
  /// yet reported that failure.
  void synchronize() const;

 private:
  friend class Queue;
  explicit Event(std::shared_ptr<detail::Task> task) : task_(std::move(task)) {}

  std::shared_ptr<detail::Task> task_;
};

/// Runs work asynchronously and in order. A queue keeps the operands of its work alive, and
/// automatically waits for other queues' work on the same bytes. It is a cheap, thread-safe handle.
/// Destroying the last handle waits for the remaining work.
class Queue {
 public:
  explicit Queue(const Device& device);

  const Device& device() const;

  /// An event for the work enqueued so far.
  Event record() const;

  /// Makes later work wait for `event`, which may belong to any device. Does not block.
  void wait(const Event& event) const;

  /// Blocks until the queue is empty. Throws the first failure since the last call.
  void synchronize() const;

  // For devferry's own use.
  explicit Queue(std::shared_ptr<detail::QueueState> state) : state_(std::move(state)) {}
  detail::QueueState& state() const { return *state_; }

 private:
  std::shared_ptr<detail::QueueState> state_;
};

}  // namespace devferry
