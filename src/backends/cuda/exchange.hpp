#pragma once

// Other libraries' memory and streams. A stream is named as in `__cuda_array_interface__`: 1 is the
// legacy default stream, 2 the per-thread one, and a greater number is a handle. 0 counts as 1.

#include <cstdint>
#include <memory>
#include <string_view>

#include "devferry/buffer.hpp"
#include "devferry/queue.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::cuda {

inline constexpr std::uintptr_t kLegacyStream = 1;
inline constexpr std::uintptr_t kPerThreadStream = 2;

/// The device that allocated or registered `address`. For null, the one whose context is current,
/// or else the first. Throws `std::invalid_argument` if the driver does not know the address.
Device device_holding(const void* address);

/// Makes `device` this thread's current one, for other libraries too, until it drops the result.
std::shared_ptr<const void> make_current(const Device& device);

/// 0 would be ambiguous between the two default streams, so the protocols forbid it. Throws
/// `std::invalid_argument`, naming `protocol`, for that or a negative number.
std::uintptr_t check_stream(std::int64_t stream, std::string_view protocol);

/// The stream that another user of `buffer` means. Each GPU has its own default streams, and any of
/// them reaches managed and pinned memory, so there the current context decides.
std::unique_ptr<Stream> stream_for(const Buffer& buffer, std::uintptr_t stream);

/// Blocks until the work that the producer of `imported` now has on `stream` has ended.
void wait_for_stream(const Buffer& imported, std::uintptr_t stream);

/// From now on, `stream` waits for queued work on `imported`, a new buffer that keeps it valid.
void hold_back_for(const Buffer& imported, std::uintptr_t stream);

/// A queue that enqueues on `stream`. A default stream is that of the current context's device.
/// Dropping the result does not wait: it is kept, with `owner`, until a later call finds it idle.
Queue queue_over(std::uintptr_t stream, std::shared_ptr<const void> owner);

}  // namespace devferry::detail::cuda
