#pragma once

#include <memory>

#include "backends/cuda/gpu.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::cuda {

/// A new stream, which is not ordered with the legacy default stream.
std::unique_ptr<Stream> create_stream(Gpu& gpu);

/// Wraps an existing stream, which `owner` keeps valid. Several threads may call `wait` on the
/// result at once.
std::unique_ptr<Stream> wrap_stream(Gpu& gpu, CUstream_st* handle,
                                    std::shared_ptr<const void> owner);

/// Whether a transfer of several rows is within the driver's limits.
bool accepts(const Transfer& transfer, std::int64_t max_pitch);

}  // namespace devferry::detail::cuda
