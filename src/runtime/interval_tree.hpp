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

/// The parts of `whole` before and after `hole`, which meets it, unless they are empty.
SmallVector<ByteRange, 2> outside(ByteRange whole, ByteRange hole);

/// Byte ranges, which may overlap, each with a number that its user gives a meaning. Inserting and
/// erasing take logarithmic time, and so does finding each entry that meets a range.
///
/// It is a treap: a search tree that random priorities keep balanced. Each node also knows the
/// highest end and the highest number below it, which lets a search skip whole subtrees.
class IntervalTree {
 public:
  struct Entry {
    ByteRange range;  ///< Not empty.
    std::uint64_t number = 0;
  };

  bool empty() const { return !root_; }
  std::size_t size() const { return size_; }

  void insert(const Entry& entry);

  /// `entry` is in the tree.
  void erase(const Entry& entry);

  /// Whether `is_wanted` accepts an entry that meets `range`. It sees them by their first bytes,
  /// until it accepts one, and must not change the tree.
  bool any_of(ByteRange range, FunctionRef<bool(const Entry&)> is_wanted) const;

  /// The entries that meet `range`, by their first bytes.
  std::vector<Entry> meeting(ByteRange range) const;

  /// The highest number of an entry that meets `range`, or 0. Where no entries overlap each other,
  /// this visits only a few paths, however many entries meet `range`.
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
