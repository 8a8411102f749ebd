#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "layout/plan.hpp"
#include "runtime/backend.hpp"
#include "runtime/device_state.hpp"

namespace devferry::detail {

/// A plan as a generated kernel, between two places in one context's memory.
class KernelCopy {
 public:
  KernelCopy(const CopyPlan& plan, Location dst, Location src);

  /// Such as "tiled transpose of 4-byte words".
  std::string describe() const;

  /// Builds the kernel if this is its first use on `device`.
  std::shared_ptr<Function> function(DeviceState& device) const;

  void enqueue(Stream& stream, Function& function) const;

 private:
  Location dst_;
  Location src_;
  std::int64_t word_;  ///< The widest access that every address allows.
  Axes axes_;          ///< Over words, outermost first. A tile's two sides come last.
  bool ordered_;
  bool tiled_ = false;
};

/// The source of one kernel, whose entry point is "dv_copy". `word` is a power of two up to 16.
std::string copy_kernel_source(Language language, std::int64_t word, bool tiled);

}  // namespace devferry::detail
