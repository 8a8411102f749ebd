#include "hostcopy/converting.hpp"

#include "hostcopy/convert/converter.hpp"

namespace devferry::detail::hostcopy {

void run_converting(const CopyPlan& plan, std::byte* dst, const std::byte* src,
                    const Machine& machine) {
  if (!plan.conversion || plan.run == 0) return;
  const Converter converter(*plan.conversion, *machine.kernels);
  const std::int64_t count = plan.run_as_axis().extent;
  for_each_index(plan.axes, [&](std::int64_t to, std::int64_t from) {
    converter.convert(dst + plan.dst_offset + to, src + plan.src_offset + from, count);
  });
}

}  // namespace devferry::detail::hostcopy
