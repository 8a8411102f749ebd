#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "devferry/array.hpp"
#include "devferry/buffer.hpp"
#include "devferry/casting.hpp"
#include "devferry/queue.hpp"

// Without a queue, these functions block until the work is complete. With a queue they enqueue it:
// results on the host are valid after `Queue::synchronize`, and host memory that has no owner must
// stay valid until then. On CUDA and SYCL, a copy that needs steps on the host still blocks. Bad
// arguments throw before anything is written.

namespace devferry {

/// NumPy's `dst[...] = src` between any two devices, broadcasting and overlap included. Bytes
/// between `dst`'s elements are never written. Throws `TypeError` if the types differ in more than
/// byte order.
void copy(const Array& dst, const Array& src, const std::optional<Queue>& queue = std::nullopt);

/// The same, but converts the values to the type of `dst`, as part of the copy. Throws `TypeError`
/// if `casting` refuses the two types, or if they differ and are not both number types.
///
/// The values are those of NumPy with ml_dtypes. Where those are undefined, a float saturates to an
/// integer's range, and NaN gives 0.
void copy(const Array& dst, const Array& src, Casting casting,
          const std::optional<Queue>& queue = std::nullopt);

/// Writes all of `src` to the start of `dst`, which may be larger.
void copy(const Buffer& dst, const Buffer& src, const std::optional<Queue>& queue = std::nullopt);

/// A new buffer with the contents and alignment of `src`. It also has the device and memory kind of
/// `src`, unless `placement` says otherwise.
Buffer clone(const Buffer& src, const Placement& placement = {});

/// Sets every byte of `dst`.
void fill(const Buffer& dst, std::uint8_t value, const std::optional<Queue>& queue = std::nullopt);

/// Describes what `copy(dst, src)` would do: the route, the merged axes, and the number of bytes
/// moved and staged.
std::string explain(const Array& dst, const Array& src, Casting casting = Casting::Equiv);

/// Copies between the host and a raw address on `device`. The pointer may be null if there are no
/// bytes to copy.
void copy_ptr_to_host(const void* pointer, std::span<std::byte> out, const Device& device,
                      const std::optional<Queue>& queue = std::nullopt);
void copy_host_to_ptr(std::span<const std::byte> data, void* pointer, const Device& device,
                      const std::optional<Queue>& queue = std::nullopt);

}  // namespace devferry
