#include <gmock/gmock.h>

#include <array>
#include <cstring>
#include <span>
#include <string>

#include "array/copy_kernels.hpp"
#include "random_layouts.hpp"
#include "runtime/memory.hpp"
#include "test_devices.hpp"

namespace devferry::testing {
namespace {

using detail::CopyPlan;
using detail::KernelCopy;
using detail::kMaxFillBytes;

CopyPlan plan_fill(const Layout& layout) {
  return detail::plan_copy(layout, Layout(layout.shape(), Dims(layout.rank()), layout.itemsize()));
}

class FillKernel : public ::testing::Test {
 protected:
  void SetUp() override {
    if (std::ranges::count(kDeviceSpecs, "opencl:1") == 0) GTEST_SKIP() << "needs OpenCL";
  }

  /// Fills `layout`, compares the whole buffer, and returns the kernel's description.
  static std::string check(const Layout& layout, const Bytes& value) {
    const Device device("opencl:1");
    const CopyPlan plan = plan_fill(layout);
    Bytes expected = pattern(layout.span().end + 19, 1);
    const Buffer buffer = upload(expected, {.device = device});
    detail::for_each_index(plan.axes, [&](std::int64_t offset, std::int64_t) {
      std::memcpy(&expected[plan.dst_offset + offset], value.data(), value.size());
    });

    KernelCopy fill =
        KernelCopy::filling(plan, buffer.memory()->region.start, std::as_bytes(std::span(value)));
    fill.prepare(device.state());
    detail::Writing writing;
    device.state().with_borrowed_stream(
        [&](detail::BorrowedStream& borrowed) { fill.enqueue(borrowed.stream(), writing); });
    EXPECT_TRUE(download(buffer) == expected) << fill.describe() << ", value of " << value.size();
    return fill.describe();
  }
};

TEST_F(FillKernel, ContiguousAtEveryAlignment) {
  for (std::int64_t size = 1; size <= kMaxFillBytes; ++size) {
    for (std::int64_t offset = 0; offset < 16; ++offset) {
      const Layout layout = Layout::compact({48 + (offset * 67)}, size).shifted(offset);
      EXPECT_THAT(check(layout, pattern(size, 2)), ::testing::MatchesRegex("fill .*16-byte words"));
    }
  }
}

TEST_F(FillKernel, RandomLayouts) {
  RandomLayouts random(5);
  for (int trial = 0; trial < 300 && !HasFailure(); ++trial) {
    const std::int64_t size = std::array{1, 2, 3, 4, 8, 12, 16, 31, 32}[random.between(0, 8)];
    const Dims shape = trial % 2 == 0 ? random.shape(6) : random.shape(90, 2);
    check(random.arbitrary(shape, size), pattern(size, trial));
  }
}

TEST_F(FillKernel, DestinationThatOverlapsItself) {
  check(Layout({3000}, {1}, 3), {1, 2, 3});
  check(Layout({300, 40}, {7, 3}, 3), {1, 2, 3});
  check(Layout({300, 40}, {6, 4}, 4), {1, 2, 1, 2});  // Any order gives the same bytes.
}

}  // namespace
}  // namespace devferry::testing
