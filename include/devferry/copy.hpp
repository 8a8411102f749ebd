#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "devferry/array.hpp"
#include "devferry/buffer.hpp"
#include "devferry/queue.hpp"

// Without a queue, each of these is complete when it returns. With one it is enqueued: host
// results are valid after `Queue::synchronize`, and host memory that has no owner must last until
// then. On CUDA and SYCL, a copy that needs steps on the host still blocks. Bad arguments throw
// before anything is written.

namespace devferry {

/// NumPy's `dst[...] = src` between any two devices, broadcasting and overlap included. Bytes
/// between `dst`'s elements are never written. Throws `TypeError` if the types differ in more than
/// byte order.
void copy(const Array& dst, const Array& src, const std::optional<Queue>& queue = std::nullopt);

/// Writes all of `src` to the start of `dst`, which may be larger.
void copy(const Buffer& dst, const Buffer& src, const std::optional<Queue>& queue = std::nullopt);

/// A new buffer with the contents and alignment of `src`, on its device and of its kind unless
/// `placement` says otherwise.
Buffer clone(const Buffer& src, const Placement& placement = {});

/// Sets every byte of `dst`.
void fill(const Buffer& dst, std::uint8_t value, const std::optional<Queue>& queue = std::nullopt);

/// What `copy(dst, src)` would do: the route, the merged axes, and the bytes moved and staged.
std::string explain(const Array& dst, const Array& src);

/// For callers who have only an address on `device`. Null is fine with zero bytes.
void copy_ptr_to_host(const void* pointer, std::span<std::byte> out, const Device& device,
                      const std::optional<Queue>& queue = std::nullopt);
void copy_host_to_ptr(std::span<const std::byte> data, void* pointer, const Device& device,
                      const std::optional<Queue>& queue = std::nullopt);

}  // namespace devferry
