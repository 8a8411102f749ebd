#pragma once

// Steps that each run many independent copies. The copies have an `only_plan`.

#include <cstdint>
#include <memory>
#include <span>

#include "array/neighbours.hpp"
#include "array/prepared_copy.hpp"
#include "array/step.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {

using Copies = std::span<const PreparedCopy* const>;

/// The most that the copies of one staged step may add up to, by `staged_size`.
inline constexpr std::int64_t kMaxFusedStaging = 8 * kMiB;

/// At least the bytes that a copy takes up in staging memory.
std::int64_t staged_size(const CopyPlan& plan);

/// For copies within host memory: one pass of the thread pool.
std::unique_ptr<Step> fuse_on_host(Copies copies);

/// For copies that `KernelBatch` takes, and whose two sides the kernels of `device` can reach: one
/// launch.
std::unique_ptr<Step> fuse_in_kernel(Copies copies, const Device& device);

/// For copies that `KernelBatch` takes, all from one place to another, of which at most one is the
/// host. The source's side packs them into staging memory and the destination's side unpacks them.
/// A device does its part with one launch and one transfer.
std::unique_ptr<Step> fuse_through_staging(Copies copies);

/// For downloads from one device, without a kernel: a transfer for each group into staging memory,
/// one wait, and then the host unpacks them. The groups have at most `kMaxFusedStaging` in all.
std::unique_ptr<Step> fuse_downloads(std::span<const Neighbours> groups);

}  // namespace devferry::detail
