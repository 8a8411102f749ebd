#pragma once

#include <memory>

#include "backends/cuda/gpu.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::cuda {

inline CUstream_st* legacy_handle() { return reinterpret_cast<CUstream_st*>(1); }

/// A new stream, which is not ordered with the legacy default stream.
std::unique_ptr<Stream> create_stream(Gpu& gpu);

/// If `create_stream` made `handle`, something that keeps it valid. Otherwise null.
std::shared_ptr<const void> find_own_stream(CUstream_st* handle);

/// Stands for all streams of the GPU, where it is not known which one another library uses, or how
/// long that one will exist. Before CUDA 12.5 it cannot wait, and its `record` blocks.
std::unique_ptr<Stream> every_stream(Gpu& gpu);

/// Wraps an existing stream, which `owner` keeps valid. Several threads may call `record` and
/// `wait` on the result at once.
std::unique_ptr<Stream> wrap_stream(Gpu& gpu, CUstream_st* handle,
                                    std::shared_ptr<const void> owner);

/// Whether a transfer of several rows is within the driver's limits.
bool accepts(const Transfer& transfer, std::int64_t max_pitch);

}  // namespace devferry::detail::cuda
