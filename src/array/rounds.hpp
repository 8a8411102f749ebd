#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "devferry/array.hpp"
#include "runtime/interval_tree.hpp"

namespace devferry::detail {

/// Divides a sequence of copies into rounds. The copies of a round do not depend on each other, so
/// running the rounds in order gives the result of running the copies in order.
///
/// Views that interleave without sharing a byte are independent. Telling that takes a test for each
/// two of them, so a copy whose span meets those of too many others starts afresh after them all.
/// That keeps the time for each copy bounded.
class Rounds {
 public:
  /// Returns the round of the next copy, which is at most one more than any so far.
  std::size_t add(const Array& dst, const Array& src);

 private:
  struct Operand {
    const void* space = nullptr;
    Layout layout;  ///< Its offset counts from the start of `space`.
    std::size_t round = 0;
  };

  /// The spans of the operands in one address space. An entry's number indexes `operands_`.
  struct Spans {
    IntervalTree written;
    IntervalTree read;
  };

  static Operand operand_of(const Array& array);

  /// Raises `round` past those of `earlier` that share a byte with `operand`. Returns false if
  /// there are too many to test.
  bool place_after(const IntervalTree& earlier, const Operand& operand, std::size_t& round) const;

  std::map<const void*, Spans> spans_;
  std::vector<Operand> operands_;
  std::size_t first_open_ = 0;  ///< The rounds before this one take no more copies.
  std::size_t count_ = 0;
};

}  // namespace devferry::detail
