#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "array/split.hpp"
#include "runtime/access.hpp"
#include "runtime/queue_state.hpp"

namespace devferry::detail {

/// Runs `Route::Relay`: a strided copy between a device and the host in which the host does
/// nothing. The bytes cross the link in the host's layout, to or from scratch memory on the device,
/// and a kernel rearranges and converts them there. Above 64 MiB, pieces take turns in the scratch
/// memory.
class Relay {
 public:
  /// Returns `nullopt` if one transfer cannot move the host's side efficiently. With
  /// `reach_across`, the kernel then works on the host's memory itself, if it can. That is slower
  /// than staging, but needs no thread.
  static std::optional<Relay> plan(const CopyPlan& plan, const Memory& dst, const Memory& src,
                                   bool reach_across);

  std::int64_t scratch_bytes() const { return scratch_bytes_; }
  std::string describe() const;

  /// Builds the kernels, and returns the commands. `scratch` has `scratch_bytes()`.
  StoredCommands prepare(DeviceState& device, Location scratch) const;

 private:
  /// A piece without a split is one kernel across the link.
  struct Piece {
    CopyPlan whole;
    std::optional<Split> split;
  };

  Location dst_;
  Location src_;
  bool is_upload_ = false;
  std::vector<Piece> pieces_;
  std::int64_t scratch_bytes_ = 0;
};

}  // namespace devferry::detail
