#pragma once

// The argument `stream`, which is RMM's and Numba's spelling of `queue`.

#include <optional>

#include "bindings/common/arguments.hpp"
#include "devferry/buffer.hpp"
#include "runtime/device_state.hpp"

namespace devferry::python {

/// The queue of a copy to or from the host, from a call that has both spellings.
class TransferQueue {
 public:
  TransferQueue(nb::handle stream, nb::handle queue)
      : queue_(to_stream(stream)), is_stream_(queue_.has_value()) {
    if (queue.is_none()) return;
    if (is_stream_) fail<TypeError>("stream is another name for queue, so pass only one of them");
    queue_ = to_queue(queue);
  }

  const std::optional<Queue>& get() const { return queue_; }

  /// Call this once the copy is enqueued. In CUDA a copy in a stream has finished with pageable
  /// memory when the call returns, and programs that pass `stream` rely on that.
  void finish_with(const Buffer& other_side) const {
    if (is_stream_ && other_side.device().state().is_cpu()) synchronize();
  }

  void synchronize() const {
    if (queue_) without_gil([&] { queue_->synchronize(); });
  }

 private:
  std::optional<Queue> queue_;
  bool is_stream_;
};

/// The destination of `copy_to_host`, which RMM and Numba call `ary`.
inline nb::handle out_or_ary(nb::handle out, nb::handle ary) {
  if (ary.is_none()) return out;
  if (!out.is_none()) fail<TypeError>("ary is another name for out, so pass only one of them");
  return ary;
}

}  // namespace devferry::python
