#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/sycl/api.hpp"

namespace devferry::detail::sycl {

/// How many bytes of its allocation lie at and after `address`. SYCL has no such query, so OpenCL
/// is asked: nothing unless `device`, which is one of `context`'s, runs on that.
std::optional<std::int64_t> bytes_left_at(const std::byte* address, ContextRef context,
                                          DeviceRef device);

}  // namespace devferry::detail::sycl
