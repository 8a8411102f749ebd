#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "array/copy_kernel_choice.hpp"
#include "layout/plan.hpp"
#include "runtime/access.hpp"
#include "runtime/backend.hpp"
#include "runtime/device_state.hpp"
#include "runtime/queue_state.hpp"

namespace devferry::detail {

/// Runs a plan with generated kernels. The source and destination belong to one context.
class KernelCopy {
 public:
  KernelCopy(const CopyPlan& plan, Location dst, Location src);

  /// Writes `value` to every run of `plan`, whose source strides must all be 0. `value` has
  /// `plan.run` bytes, at most `kMaxFillBytes`. It is copied, and passed as a kernel argument.
  static KernelCopy filling(const CopyPlan& plan, Location dst, std::span<const std::byte> value);

  /// Such as "gather/scatter of 4-byte words".
  std::string describe() const { return pieces_.front().choice.form.describe(); }

  /// Builds the kernels that `device` has not used before.
  void prepare(DeviceState& device);

  /// Launches the kernels. `prepare` must have been called.
  void enqueue(Stream& stream, Writing& writing) const;

  /// Calls `prepare`, and returns commands that call `enqueue`.
  StoredCommands to_commands(DeviceState& device) &&;

 private:
  struct Piece {
    Location dst;
    Location src;
    CopyKernelChoice choice;
    ByteRange src_span = {};  ///< Relative to `src`.
    std::shared_ptr<Function> function = nullptr;
  };

  KernelCopy() = default;

  void enqueue(Stream& stream, const Piece& piece, Writing& writing) const;

  std::vector<Piece> pieces_;
  bool ordered_ = false;
  FillPattern pattern_ = {};
};

}  // namespace devferry::detail
