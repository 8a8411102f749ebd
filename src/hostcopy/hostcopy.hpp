#pragma once

#include <cstddef>
#include <string>

#include "hostcopy/machine.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// Runs a simplified plan on host memory. The plan's offsets are relative to `dst` and `src`. No
/// byte that is read may also be written, though the two sides may interleave. Only the plan's runs
/// are written, and nothing outside its source span is read. Thread-safe. Throws
/// `std::invalid_argument` for a bad `DEVFERRY_SIMD`, or for a bad `DEVFERRY_NUM_THREADS` if the
/// copy is large enough to use threads.
void run(const CopyPlan& plan, std::byte* dst, const std::byte* src);

/// Like `run`, for a plan with no axes that is one piece of a copy too large for the cache, which
/// the caller divides among its own threads. It uses streaming stores, and only the calling thread.
void stream_piece(const CopyPlan& plan, std::byte* dst, const std::byte* src);

/// Like `stream_piece`, for a piece that is worth dividing among the threads.
void stream_large_piece(const CopyPlan& plan, std::byte* dst, const std::byte* src);

/// Whether a contiguous copy of that size is too large for the cache.
bool outgrows_cache(std::int64_t nbytes);

/// Describes how `run` would copy the plan, such as "tiled transpose, avx2, 2 threads".
std::string describe(const CopyPlan& plan);

/// Overloads that use the given machine settings. This CPU must be able to run `machine.kernels`.
void run(const CopyPlan& plan, std::byte* dst, const std::byte* src, const Machine& machine);
std::string describe(const CopyPlan& plan, const Machine& machine);

}  // namespace devferry::detail::hostcopy
