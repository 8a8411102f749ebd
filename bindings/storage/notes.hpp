#pragma once

// What a checkpoint records about Python's objects beyond their values. `_restoring/saved.py` reads
// it, and docs/checkpoint-format.md specifies it.

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "devferry/tree.hpp"

namespace devferry::python {

class Notes {
 public:
  /// The origin of a plain value, and of an array that belongs to no library with an origin.
  static constexpr std::string_view kNoOrigin{};

  /// Call it once for each leaf, in order.
  void add_leaf(std::string_view origin, bool is_array);

  /// Records the `_metadata` of the state dict that has this dotted name.
  void add_metadata(std::string name, Tree metadata) {
    metadata_.emplace(std::move(name), std::move(metadata));
  }

  /// Records that a dict is a `collections.Counter`, as one of PyTorch's schedulers needs.
  void add_counter(std::string name) { counters_.emplace(std::move(name), true); }

  /// Records that the tree has an object's state, whose arrays may have to be made without a
  /// template.
  void add_object() { has_objects_ = true; }

  /// Null for a plain tree of NumPy's and devferry's arrays, which needs no notes. The notes of a
  /// collective save name every origin, so that those of all ranks can be merged.
  Tree finish(const Tree& tree, bool is_collective) &&;

 private:
  struct Origin {
    std::string name;
    bool is_array = false;
    std::size_t count = 0;
  };

  std::vector<Origin> origins_;
  std::vector<std::size_t> leaves_;  ///< An index into `origins_` for each.
  std::map<std::string, Tree> metadata_;
  std::map<std::string, Tree> counters_;
  bool has_objects_ = false;
};

}  // namespace devferry::python
