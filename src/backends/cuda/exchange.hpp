#pragma once

// Working with other libraries' memory and streams. Streams are numbered as in
// `__cuda_array_interface__`: 1 is the legacy default stream, 2 is the per-thread default stream,
// and a greater number is a handle. 0 is treated as 1.

#include <cstdint>
#include <memory>
#include <string_view>

#include "devferry/buffer.hpp"
#include "devferry/queue.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::cuda {

inline constexpr std::uintptr_t kLegacyStream = 1;
inline constexpr std::uintptr_t kPerThreadStream = 2;

/// The device that allocated or registered `address`. For a null address, the device whose context
/// is current, or else the first device. Throws `std::invalid_argument` if the driver does not know
/// the address.
Device device_holding(const void* address);

/// Makes `device` the calling thread's current device, for other libraries too, until the thread
/// releases the result.
std::shared_ptr<const void> make_current(const Device& device);

/// Validates a stream number. Throws `std::invalid_argument`, naming `protocol`, if it is negative
/// or 0. The protocols forbid 0 because it could mean either default stream.
std::uintptr_t check_stream(std::int64_t stream, std::string_view protocol);

/// Resolves a stream number given by another library that uses `buffer`. Each GPU has its own
/// default streams. Every GPU can access managed and pinned memory, so for those kinds the current
/// context decides which GPU's default stream is meant.
std::unique_ptr<Stream> stream_for(const Buffer& buffer, std::uintptr_t stream);

/// Blocks until the work that the producer of `imported` has enqueued on `stream` so far has
/// finished.
void wait_for_stream(const Buffer& imported, std::uintptr_t stream);

/// From now on, `stream` waits for any work that devferry queues on `imported`. `imported` must be
/// a new buffer, and must keep the stream valid.
void make_stream_follow(const Buffer& imported, std::uintptr_t stream);

/// A queue that enqueues on `stream`. A default stream refers to the device of the current context.
/// Dropping the result does not block: the queue and `owner` are kept until a later call finds the
/// queue idle.
Queue queue_over(std::uintptr_t stream, std::shared_ptr<const void> owner);

}  // namespace devferry::detail::cuda
