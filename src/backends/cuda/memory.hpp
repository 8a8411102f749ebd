#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/gpu.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::cuda {

/// Throws the `OutOfMemoryError` for a failed allocation. The context must be current.
[[noreturn]] void report_exhaustion(const Gpu& gpu, std::int64_t nbytes, MemoryKind kind);

/// The implementations of `Context::allocate` and `Context::adopt`.
Region allocate(Gpu& gpu, std::int64_t nbytes, MemoryKind kind);
AdoptedRegion adopt(Gpu& gpu, std::byte* address, std::int64_t nbytes);

/// `Pinning::None` unless all of these bytes lie in one pinned allocation or registration.
Pinning pinning_of(Gpu& gpu, const std::byte* address, std::int64_t nbytes);

/// The GPU that allocated or registered `address`. Throws `std::invalid_argument` if none did.
Gpu& owner_of(const void* address);

}  // namespace devferry::detail::cuda
