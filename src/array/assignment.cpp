#include "array/assignment.hpp"

#include <algorithm>
#include <stdexcept>

#include "layout/casting.hpp"
#include "layout/overlap.hpp"
#include "runtime/memory.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// Splits an element into byte ranges that can each be copied by one plan. `swapped` marks the
/// ranges whose byte order differs between the two types.
std::vector<DType::Part> stretches(const DType& dst, const DType& src) {
  std::vector<DType::Part> merged;
  for (std::size_t i = 0; i < dst.parts().size(); ++i) {
    DType::Part part = dst.parts()[i];
    part.swapped = part.swapped != src.parts()[i].swapped;
    if (!part.swapped) part.word = 1;
    if (!merged.empty() && merged.back().word == part.word &&
        merged.back().offset + merged.back().size == part.offset) {
      merged.back().size += part.size;
    } else {
      merged.push_back(part);
    }
  }
  return merged;
}

CopyPlan plan_stretch(const Layout& dst, const Layout& src, const DType::Part& part) {
  CopyPlan plan{part.size, dst.offset() + part.offset, src.offset() + part.offset};
  for (std::size_t i = 0; i < dst.rank(); ++i) {
    plan.axes.push_back({dst.shape()[i], dst.strides()[i], src.strides()[i]});
  }
  if (part.swapped) {
    plan.run = 1;
    plan.src_offset += part.word - 1;
    plan.axes.push_back({part.size / part.word, part.word, part.word});
    plan.axes.push_back({part.word, 1, -1});
  }
  return simplify(plan);
}

}  // namespace

Assignment::Assignment(const Array& dst, const Array& src, Casting casting) : dst_(dst), src_(src) {
  if (dst.buffer().readonly()) fail<std::invalid_argument>("copy: the destination is read-only");
  const std::optional<Conversion> conversion =
      require_cast(dst.dtype(), src.dtype(), casting, "copy");
  if (dst.shape() != src.shape()) broadcast_ = src.layout().broadcast_to(dst.shape());
  elements_ = plan_copy(dst.layout(), broadcast_ ? *broadcast_ : src.layout(), conversion);
}

bool Assignment::is_empty() const {
  if (elements_.run == 0) return true;
  const Position to = position_of(*dst_.buffer().memory());
  const Position from = position_of(*src_.buffer().memory());
  const auto in_step = [](const Axis& axis) { return axis.dst_stride == axis.src_stride; };
  return to.space == from.space &&
         to.offset + elements_.dst_offset == from.offset + elements_.src_offset &&
         dst_.device() == src_.device() && dst_.dtype() == src_.dtype() &&
         std::ranges::all_of(elements_.axes, in_step);
}

bool Assignment::overlaps() const {
  const Position to = position_of(*dst_.buffer().memory());
  const Position from = position_of(*src_.buffer().memory());
  if (to.space != from.space) return false;
  const std::int64_t distance = from.offset - to.offset;
  const ByteRange read = src_.layout().span();
  return dst_.layout().span().intersects({read.begin + distance, read.end + distance}) &&
         may_overlap(dst_.layout(), src_.layout().shifted(distance));
}

void Assignment::for_each_plan(FunctionRef<void(const CopyPlan&)> visit) const {
  if (elements_.conversion || elements_.run == 0 ||
      (dst_.dtype() == src_.dtype() && !dst_.dtype().has_padding())) {
    visit(elements_);
    return;
  }
  for (const DType::Part& part : stretches(dst_.dtype(), src_.dtype())) {
    visit(plan_stretch(dst_.layout(), broadcast_ ? *broadcast_ : src_.layout(), part));
  }
}

}  // namespace devferry::detail
