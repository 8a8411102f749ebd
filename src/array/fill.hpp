#pragma once

// `Route::Fill`: one value from the host, repeated on a device. The value is read during the call,
// and travels inside the command.

#include <cstdint>
#include <optional>

#include "array/copy_kernels.hpp"
#include "layout/plan.hpp"
#include "runtime/queue_state.hpp"

namespace devferry::detail {

/// Whether `plan` repeats one small value. `src` is on the host, and `dst` is a device's memory.
bool is_fill(const CopyPlan& plan, const Memory& dst);

/// A memset, or one kernel.
class Fill {
 public:
  /// Reads and converts the value. Returns `nullopt` if the fill takes a kernel and the device has
  /// no compiler.
  static std::optional<Fill> read(const CopyPlan& plan, const Memory& dst, const Memory& src);

  StoredCommands prepare(DeviceState& device) const;

 private:
  std::optional<KernelCopy> kernel_;
  // The memset, if there is no kernel.
  Location start_;
  std::int64_t nbytes_ = 0;
  std::uint8_t byte_ = 0;
};

}  // namespace devferry::detail
