#include "array/explanation.hpp"

#include <algorithm>

#include "layout/casting.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

std::string describe_place(const Memory& memory) {
  return concat(memory.device.spec(), " (", to_string(memory.kind), ")");
}

}  // namespace

void Explanation::add(std::string_view lines, std::int64_t moved, std::int64_t staged) {
  lines_ += concat(lines, '\n');
  moved_ += moved;
  staged_ = std::max(staged_, staged);
}

void Explanation::add_plan(const CopyPlan& plan) {
  lines_ += "axes: ";
  for (const Axis& axis : plan.axes) {
    lines_ += concat(axis.extent, " (strides ", axis.dst_stride, " <- ", axis.src_stride, ") x ");
  }
  add(concat(plan.run, " contiguous bytes"));
  if (plan.conversion) add("converting: " + describe(*plan.conversion));
}

void Explanation::add_places(const Memory& dst, const Memory& src) {
  add(concat("from: ", describe_place(src), "\nto: ", describe_place(dst)));
}

std::string Explanation::text() const {
  return concat(moved_ == 0 ? "route: nothing\n" : "", lines_, "moved: ", moved_,
                " bytes\nstaged: ", staged_, " bytes");
}

}  // namespace devferry::detail
