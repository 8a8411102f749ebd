#pragma once

// Working with other libraries' memory and streams. Streams are numbered as in
// `__cuda_array_interface__`: 1 is the legacy default stream, 2 is the per-thread default stream,
// and a greater number is a handle. 0 is treated as 1.

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "devferry/buffer.hpp"
#include "devferry/queue.hpp"
#include "runtime/backend.hpp"
#include "runtime/dlpack_rules.hpp"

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

/// The stream `number`, for use during the present call. Each GPU has its own default streams, and
/// those of `device` are meant. Without a device, the thread's current context decides.
std::shared_ptr<Stream> stream_now(const std::optional<Device>& device, std::uintptr_t number);

/// Like `stream_now`, but for as long as the result is kept. Using a stream that has been destroyed
/// may crash the driver. So unless the stream is known to last, the result is `unknown_stream`.
std::shared_ptr<Stream> lasting_stream(const std::optional<Device>& device,
                                       const NumberedStream& stream);

/// Stands for whichever stream of the GPU another library may use.
std::shared_ptr<Stream> unknown_stream(const std::optional<Device>& device);

/// Sets a function that tells whether the calling thread is capturing a graph through some library.
/// The driver can be asked only about a given stream. It is called with none of devferry's locks
/// held.
void set_capture_probe(bool (*probe)());

/// The device whose default streams a library means when it uses `buffer`. There is none for
/// managed and pinned memory, which every GPU can access.
std::optional<Device> device_of_streams(const Buffer& buffer);

/// A queue that enqueues on `stream`. A default stream refers to the device of the current context.
/// Dropping the result does not block: the queue and `owner` are kept until a later call finds the
/// queue idle.
Queue queue_over(std::uintptr_t stream, std::shared_ptr<const void> owner);

}  // namespace devferry::detail::cuda
