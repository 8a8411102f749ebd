#pragma once

// Other libraries' memory and streams. A stream is named as in `__cuda_array_interface__`: 1 is the
// legacy default stream, 2 the per-thread one, and a greater number is a handle. 0 counts as 1.

#include <cstdint>
#include <memory>

#include "devferry/buffer.hpp"
#include "devferry/queue.hpp"

namespace devferry::detail::cuda {

inline constexpr std::uintptr_t kLegacyStream = 1;
inline constexpr std::uintptr_t kPerThreadStream = 2;

/// The device that allocated or registered `address`. For null, the one whose context is current,
/// or else the first. Throws `std::invalid_argument` if the driver does not know the address.
Device device_holding(const void* address);

/// Makes `device` this thread's current one, for other libraries too, until it drops the result.
std::shared_ptr<const void> make_current(const Device& device);

/// Blocks until the work that the producer of `imported` now has on `stream` has ended.
void wait_for_stream(const Buffer& imported, std::uintptr_t stream);

/// From now on, `stream` waits for queued work on `imported`, a new buffer that keeps it valid.
void hold_back_for(const Buffer& imported, std::uintptr_t stream);

/// Puts what `stream` does from now on behind the pending work on `buffer`.
void order_stream_after(const Buffer& buffer, std::uintptr_t stream);

/// A queue that enqueues on `stream`. A default stream is that of the current context's device.
/// Dropping the result does not wait: it is kept, with `owner`, until a later call finds it idle.
Queue queue_over(std::uintptr_t stream, std::shared_ptr<const void> owner);

}  // namespace devferry::detail::cuda
