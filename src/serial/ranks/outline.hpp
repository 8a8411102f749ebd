#pragma once

// What a rank tells the others about its tree. It comes in two parts, because most ranks have the
// same outline and differ only in their boxes, so that each outline is sent and parsed only once.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "devferry/checkpoint.hpp"
#include "runtime/memory.hpp"
#include "serial/format/split.hpp"

namespace devferry::detail {

struct OutlinedLeaf {
  enum class Kind : std::uint8_t { Array, Kernel, Shards };

  Kind kind = Kind::Array;
  DType dtype;  ///< As a file would have it.
  Dims shape;   ///< Of the whole array.
  /// An index into `Outline::leaves`, which may be the leaf's own. For an array, the first that it
  /// shares memory with. For shards, the first that is the same memory, or nothing if all are
  /// empty.
  std::optional<std::size_t> leader = std::nullopt;
  SavedPlacement place = {};
  Dims axis_order = {};
  std::string name = {};
};

struct Outline {
  Tree tree;  ///< Has null for each of `leaves`.
  Tree notes;
  Metadata metadata;
  std::vector<OutlinedLeaf> leaves;
};

struct RankReport {
  std::string outline;
  std::string boxes;
};

/// Throws `std::invalid_argument` for a tree that cannot be saved.
RankReport report_tree(const Tree& tree, const Tree& notes, const Metadata& metadata);

Outline parse_outline(std::string_view text);

/// Steps through `RankReport::boxes`.
class BoxCursor {
 public:
  explicit BoxCursor(std::string_view boxes) : rest_(boxes) {}

  /// Adds the boxes of the rank's next leaf of shards to `split`.
  void add_next(std::size_t rank, BoxSplit& split);

 private:
  Dims take(std::size_t count);

  std::string_view rest_;
};

}  // namespace devferry::detail
