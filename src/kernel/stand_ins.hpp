#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "devferry/kernel.hpp"
#include "kernel/matching.hpp"

namespace devferry::detail {

/// The largest alignment that an element can need.
inline constexpr std::int64_t kLargestItem = 16;

/// Whether a kernel on `device` can use `array` without a copy. It cannot if the memory is
/// inaccessible to it, unaligned or byte-swapped, or if `parameter` is a pointer and a pointer
/// alone cannot describe the array.
bool is_directly_usable(const Array& array, const Parameter& parameter, const Device& device);

/// Whether `a` and `b` may share a byte.
bool share_memory(const Array& a, const Array& b);

/// Whether `a` and `b` may share a byte, without being the same elements in the same order.
bool overlaps_partly(const Array& a, const Array& b);

/// Allocates memory that kernels on `device` can use, ignoring the current placement.
Buffer allocate_for_kernel(const Device& device, std::int64_t nbytes);

/// Temporary copies on a device that replace the arguments that are not directly usable. If
/// arguments overlap and the kernel writes to one of them, their copies overlap in the same way.
class StandIns {
 public:
  /// Allocates the copies, which `copy_in` then fills. Throws `std::invalid_argument` if arguments
  /// overlap in a way that the copies cannot reproduce.
  StandIns(const Signature& signature, Arguments originals, const Device& device);

  /// The arguments to launch with, in which the copies replace their originals.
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
