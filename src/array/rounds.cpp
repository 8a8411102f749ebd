#include "array/rounds.hpp"

#include <algorithm>
#include <utility>

#include "layout/overlap.hpp"
#include "runtime/memory.hpp"

namespace devferry::detail {
namespace {

/// Enough for the halos of several fields that are interleaved in one grid.
constexpr int kMaxTests = 256;

}  // namespace

Rounds::Operand Rounds::operand_of(const Array& array) {
  const Position start = position_of(*array.buffer().memory());
  return {start.space, array.layout().shifted(start.offset)};
}

bool Rounds::place_after(const IntervalTree& earlier, const Operand& operand,
                         std::size_t& round) const {
  int tests = 0;
  return !earlier.any_of(operand.layout.span(), [&](const IntervalTree::Entry& entry) {
    const Operand& other = operands_[entry.number];
    if (other.round >= round && may_overlap(other.layout, operand.layout)) round = other.round + 1;
    return ++tests > kMaxTests;
  });
}

std::size_t Rounds::add(const Array& dst, const Array& src) {
  Operand to = operand_of(dst);
  Operand from = operand_of(src);
  std::size_t round = first_open_;
  if (!place_after(spans_[to.space].written, to, round) ||
      !place_after(spans_[to.space].read, to, round) ||
      !place_after(spans_[from.space].written, from, round)) {
    round = first_open_ = count_;
    spans_.clear();
    operands_.clear();
  }
  count_ = std::max(count_, round + 1);
  to.round = from.round = round;
  spans_[to.space].written.insert({to.layout.span(), operands_.size()});
  operands_.push_back(std::move(to));
  spans_[from.space].read.insert({from.layout.span(), operands_.size()});
  operands_.push_back(std::move(from));
  return round;
}

}  // namespace devferry::detail
