#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "devferry/layout.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// The non-empty parts of `whole` before and after `hole`. The two ranges must overlap.
SmallVector<ByteRange, 2> outside(ByteRange whole, ByteRange hole);

/// A set of byte ranges, which may overlap, each tagged with a number of the caller's choice.
/// Inserting and erasing take logarithmic time, and so does finding each entry that overlaps a
/// range.
///
/// It is a treap: a search tree that random priorities keep balanced. Each node also stores the
/// highest end and the highest number in its subtree, which lets a search skip whole subtrees.
class IntervalTree {
 public:
  struct Entry {
    ByteRange range;  ///< Not empty.
    std::uint64_t number = 0;
  };

  bool empty() const { return !root_; }
  std::size_t size() const { return size_; }

  void insert(const Entry& entry);

  /// `entry` must be in the tree.
  void erase(const Entry& entry);

  /// Whether `is_wanted` returns true for any entry that overlaps `range`. Entries are visited in
  /// order of their first byte, up to the first match. `is_wanted` must not change the tree.
  bool any_of(ByteRange range, FunctionRef<bool(const Entry&)> is_wanted) const;

  /// The entries that overlap `range`, in order of their first byte.
  std::vector<Entry> overlapping(ByteRange range) const;

  /// The highest number among the entries that overlap `range`, or 0 if there are none. If the
  /// entries are disjoint, this visits only a few paths, however many of them overlap `range`.
  std::uint64_t highest_number(ByteRange range) const;

 private:
  struct Node;
  using Link = std::unique_ptr<Node>;

  struct Node {
    Entry entry;
    std::uint32_t priority = 0;
    std::int64_t highest_end = 0;
    std::uint64_t highest_number = 0;
    Link left = nullptr;
    Link right = nullptr;

    void summarize();
  };

  static void insert(Link& tree, Link node);
  static void erase(Link& tree, const Entry& entry);
  static std::pair<Link, Link> split(Link tree, const Entry& first_of_right);
  static Link join(Link left, Link right);
  static bool any_of(const Node* tree, ByteRange range, FunctionRef<bool(const Entry&)> is_wanted);
  static void raise_to_highest(const Node* tree, ByteRange range, std::uint64_t& highest);

  Link root_;
  std::size_t size_ = 0;
  std::minstd_rand random_;
};

}  // namespace devferry::detail
