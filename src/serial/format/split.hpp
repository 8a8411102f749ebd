#pragma once

// How an array is cut into boxes, and whether those boxes make up the array.

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "devferry/layout.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// One box of an array, and the number of the file or rank that has it.
struct SplitBox {
  std::size_t holder = 0;
  std::span<const std::int64_t> offset;
  std::span<const std::int64_t> extents;

  std::int64_t size() const;
};

/// The boxes of an array. They are kept as one list of numbers, because there may be millions.
class BoxSplit {
 public:
  /// Throws `std::invalid_argument` unless an array could have that shape.
  explicit BoxSplit(const Dims& shape);

  const Dims& shape() const { return shape_; }
  std::size_t size() const { return numbers_.size() / stride(); }

  /// Valid until the next `add`.
  SplitBox operator[](std::size_t index) const;

  /// Ignores an empty box. Throws as `check_box` does.
  void add(const SplitBox& box);

  friend bool operator<(const BoxSplit& a, const BoxSplit& b);

 private:
  std::size_t stride() const { return 1 + (2 * shape_.size()); }

  Dims shape_;
  std::vector<std::int64_t> numbers_;
};

/// Throws `std::invalid_argument` unless the box lies within `shape`. An empty box may start
/// anywhere past the end, as it does when there are more ranks than rows.
void check_box(const Dims& shape, const SplitBox& box);

/// Names an element that is in no box, or in two. Nothing if the boxes make up the array. The time
/// is proportional to the number of boxes.
std::optional<std::string> find_hole_or_overlap(const BoxSplit& split,
                                                FunctionRef<std::string(std::size_t)> name_holder);

}  // namespace devferry::detail
