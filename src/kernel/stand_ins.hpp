#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "devferry/kernel.hpp"
#include "kernel/matching.hpp"

namespace devferry::detail {

/// Whether a kernel on `device` can take `array` as it is. It cannot if the memory is out of its
/// reach, unaligned or byte-swapped, or if a pointer cannot describe it.
bool is_directly_usable(const Array& array, const Parameter& parameter, const Device& device);

/// Whether the two may share a byte, without being the same elements in the same order.
bool overlaps_partly(const Array& a, const Array& b);

/// Memory that `device`'s kernels can take, whatever placement is in force.
Buffer kernel_memory(const Device& device, std::int64_t nbytes);

/// Copies on a device, for the arguments that are not directly usable. Arguments that share memory,
/// where the kernel writes to it, share it again.
class StandIns {
 public:
  /// Allocates, and copies nothing yet. Throws `std::invalid_argument` for arguments whose overlap
  /// no copy can keep.
  StandIns(const Signature& signature, Arguments originals, const Device& device);

  /// What to launch with.
  Arguments arguments() const { return arguments_; }

  void copy_in(const std::optional<Queue>& queue) const;
  void copy_back(const std::optional<Queue>& queue) const;

 private:
  using Group = std::vector<std::size_t>;

  const Array& original(std::size_t position) const { return *originals_[position].array(); }
  Mode mode(std::size_t position) const { return signature_.parameters[position].mode; }
  std::vector<Group> overlapping_groups() const;
  void replace_compactly(const Group& group);
  bool try_replacing_as_span(const Group& group);

  const Signature& signature_;
  Arguments originals_;
  Device device_;
  std::vector<Kernel::Argument> arguments_;
  Group replaced_;
};

}  // namespace devferry::detail
