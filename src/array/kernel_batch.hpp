#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "array/copy_kernel_choice.hpp"
#include "devferry/buffer.hpp"
#include "layout/plan.hpp"
#include "runtime/access.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

/// Small independent copies within one context, as one launch of a gather that reads a table of
/// them from the device's memory. Each kind of conversion takes another launch. So does each group
/// of 63 buffers if the buffers have handles, as in OpenCL, because a kernel can then reach only
/// those that are its arguments.
class KernelBatch {
 public:
  /// The start of a copy's memory. `nullopt` stands for the scratch memory that `enqueue` is given.
  using Side = std::optional<Location>;

  /// Whether `add` takes this plan, and also the halves into which a `Split` would cut it.
  static bool takes(const CopyPlan& plan, Location dst, Location src);

  void add(const CopyPlan& plan, const Side& dst, const Side& src);

  bool empty() const { return pieces_.empty() && launches_.empty(); }
  std::int64_t launch_count() const { return std::ssize(launches_); }

  /// Call this once, after the last `add`. It builds the kernels and uploads the table. The caller
  /// must keep the returned table alive while launches are pending.
  Buffer build(const Device& device);

  /// `scratch` is the start of an allocation, if any copy uses it.
  void enqueue(Stream& stream, const std::optional<Location>& scratch, Writing& writing) const;

 private:
  struct Piece {
    CopyKernelChoice choice;
    Side dst;
    Side src;
    std::int64_t dst_offset = 0;
    std::int64_t src_offset = 0;
  };

  struct OneLaunch {
    std::optional<Conversion> conversion;
    std::vector<Location> memories = {};  ///< The kernel's arguments that follow the scratch.
    std::uint32_t first_block = 0;
    std::int64_t blocks = 0;
    std::shared_ptr<Function> function = nullptr;
  };

  std::vector<Piece> pieces_;
  std::vector<OneLaunch> launches_;
  Location table_;
  std::int64_t block_size_ = 1;
};

}  // namespace devferry::detail
