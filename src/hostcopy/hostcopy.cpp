#include "hostcopy/hostcopy.hpp"

#include <cstring>

namespace devferry::detail::hostcopy {

void run(const CopyPlan& plan, std::byte* dst, const std::byte* src) {
  if (plan.run == 0) return;
  for_each_index(plan.axes, [&](std::int64_t to, std::int64_t from) {
    std::memcpy(dst + plan.dst_offset + to, src + plan.src_offset + from,
                static_cast<std::size_t>(plan.run));
  });
}

std::string describe(const CopyPlan& /*plan*/) { return "plain loops"; }

}  // namespace devferry::detail::hostcopy
