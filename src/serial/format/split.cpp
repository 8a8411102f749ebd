#include "serial/format/split.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "support/random.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

constexpr std::uint64_t kPrime = (std::uint64_t{1} << 61) - 1;

/// Gives every element of an array a random weight, such that the sum over a box takes one product.
///
/// An element's weight is the product of one weight for each of its indices. Those are the
/// differences of a random function, so along each axis a range sums to the difference at its ends.
/// Boxes make up a region if their sums add up to the region's. Others pass by a chance of about
/// one in 2^55, which a file cannot arrange, since the function differs in each process.
class Weights {
 public:
  /// Whether the parts of the boxes that lie between `begin` and `end` make up that region.
  bool is_made_up(const BoxSplit& split, const Dims& begin, const Dims& end) const {
    std::uint64_t total = 0;
    for (std::size_t i = 0; i < split.size(); ++i) {
      const SplitBox box = split[i];
      total = (total + sum_over(begin.size(),
                                [&](std::size_t axis) {
                                  return ByteRange{
                                      std::max(begin[axis], box.offset[axis]),
                                      std::min(end[axis], box.offset[axis] + box.extents[axis])};
                                })) %
              kPrime;
    }
    return total == sum_over(begin.size(),
                             [&](std::size_t axis) { return ByteRange{begin[axis], end[axis]}; });
  }

 private:
  template <class RangeOf>
  std::uint64_t sum_over(std::size_t rank, const RangeOf& range_of) const {
    __uint128_t product = 1;
    for (std::size_t axis = 0; axis < rank; ++axis) {
      const ByteRange range = range_of(axis);
      if (range.size() <= 0) return 0;
      product = product * (at(axis, range.end) + kPrime - at(axis, range.begin)) % kPrime;
    }
    return static_cast<std::uint64_t>(product);
  }

  std::uint64_t at(std::size_t axis, std::int64_t index) const {
    return scrambled(scrambled(seed_ + axis) ^ static_cast<std::uint64_t>(index)) % kPrime;
  }

  /// The finalizer of SplitMix64.
  static std::uint64_t scrambled(std::uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }

  std::uint64_t seed_ = random_number();
};

bool contains(const SplitBox& box, const Dims& element) {
  for (std::size_t axis = 0; axis < element.size(); ++axis) {
    const std::int64_t index = element[axis] - box.offset[axis];
    if (index < 0 || index >= box.extents[axis]) return false;
  }
  return true;
}

}  // namespace

std::int64_t SplitBox::size() const {
  if (std::ranges::count(extents, 0) > 0) return 0;
  return std::reduce(extents.begin(), extents.end(), std::int64_t{1}, std::multiplies());
}

BoxSplit::BoxSplit(const Dims& shape) : shape_(Layout::compact(shape, 1).shape()) {}

SplitBox BoxSplit::operator[](std::size_t index) const {
  const std::span numbers = std::span(numbers_).subspan(index * stride(), stride());
  return {static_cast<std::size_t>(numbers.front()), numbers.subspan(1, shape_.size()),
          numbers.last(shape_.size())};
}

void BoxSplit::add(const SplitBox& box) {
  check_box(shape_, box);
  if (box.size() == 0) return;
  numbers_.push_back(static_cast<std::int64_t>(box.holder));
  numbers_.insert(numbers_.end(), box.offset.begin(), box.offset.end());
  numbers_.insert(numbers_.end(), box.extents.begin(), box.extents.end());
}

bool operator<(const BoxSplit& a, const BoxSplit& b) {
  if (a.shape_ != b.shape_) return std::ranges::lexicographical_compare(a.shape_, b.shape_);
  return a.numbers_ < b.numbers_;
}

void check_box(const Dims& shape, const SplitBox& box) {
  bool fits = box.offset.size() == shape.size() && box.extents.size() == shape.size();
  const bool is_empty = std::ranges::count(box.extents, 0) > 0;
  for (std::size_t axis = 0; fits && axis < shape.size(); ++axis) {
    fits = shape[axis] >= 0 && box.offset[axis] >= 0 && box.extents[axis] >= 0 &&
           box.extents[axis] <= shape[axis] - (is_empty ? 0 : box.offset[axis]);
  }
  if (fits) return;
  fail<std::invalid_argument>("a shard of shape ", box.extents, " at offset ", box.offset,
                              " does not lie within shape ", shape);
}

std::optional<std::string> find_hole_or_overlap(const BoxSplit& split,
                                                FunctionRef<std::string(std::size_t)> name_holder) {
  static const Weights kWeights;
  Dims begin(split.shape().size());
  Dims end = split.shape();
  if (kWeights.is_made_up(split, begin, end)) return std::nullopt;

  // Halve the faulty region until one element is left.
  for (std::size_t axis = 0; axis < begin.size(); ++axis) {
    while (end[axis] - begin[axis] > 1) {
      const std::int64_t old_end = std::exchange(end[axis], std::midpoint(begin[axis], end[axis]));
      if (kWeights.is_made_up(split, begin, end)) begin[axis] = std::exchange(end[axis], old_end);
    }
  }
  std::vector<std::string> boxes;
  for (std::size_t i = 0; i < split.size() && boxes.size() < 2; ++i) {
    const SplitBox box = split[i];
    if (!contains(box, begin)) continue;
    boxes.push_back(
        concat(name_holder(box.holder), " (shape ", box.extents, " at offset ", box.offset, ')'));
  }
  if (boxes.size() < 2) {
    return concat("leave a hole: none has element ", begin, " of shape ", split.shape());
  }
  return concat("overlap: element ", begin, " is in those of ", boxes[0], " and ", boxes[1]);
}

}  // namespace devferry::detail
