#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/sycl/api.hpp"

namespace devferry::detail::sycl {

/// The number of bytes from `address` to the end of its allocation. SYCL has no such query, so this
/// asks OpenCL, and returns `nullopt` unless `device` runs on OpenCL. `device` must belong to
/// `context`.
std::optional<std::int64_t> bytes_left_at(const std::byte* address, ContextRef context,
                                          DeviceRef device);

}  // namespace devferry::detail::sycl
