#include "hostcopy/hostcopy.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "hostcopy/convert/converter.hpp"
#include "hostcopy/machine.hpp"
#include "hostcopy/tiling.hpp"
#include "layout/plan.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"
#include "threads/thread_pool.hpp"

namespace devferry::detail::hostcopy {
namespace {

using Random = std::mt19937_64;

constexpr std::int64_t kGuardBytes = 128;
constexpr std::byte kUnwritten{0xA5};

std::int64_t between(Random& random, std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(random() % static_cast<std::uint64_t>(high - low + 1));
}

bool one_in(Random& random, std::int64_t times) { return between(random, 1, times) == 1; }

/// Random bytes between inaccessible pages, so that a read beyond them crashes in any build.
class FencedBytes {
 public:
  FencedBytes() {
    EXPECT_NE(mapping_, MAP_FAILED);
    EXPECT_EQ(mprotect(begin(), kSize, PROT_READ | PROT_WRITE), 0);
    Random random(1);
    for (std::byte* at = begin(); at < end(); at += sizeof(std::uint64_t)) {
      const std::uint64_t word = random();
      std::memcpy(at, &word, sizeof word);
    }
  }
  FencedBytes(const FencedBytes&) = delete;
  FencedBytes& operator=(const FencedBytes&) = delete;
  ~FencedBytes() { munmap(mapping_, kSize + (2 * kFence)); }

  std::byte* begin() const { return static_cast<std::byte*>(mapping_) + kFence; }
  std::byte* end() const { return begin() + kSize; }

 private:
  static constexpr std::size_t kFence = 64 * kKiB;
  static constexpr std::size_t kSize = 24 * kMiB;
  void* mapping_ =
      mmap(nullptr, kSize + (2 * kFence), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
};

const FencedBytes& source() {
  static const FencedBytes bytes;
  return bytes;
}

/// Copies or converts one run at a time. The converter's values have tests of their own.
void copy_naively(const CopyPlan& plan, std::byte* dst, const std::byte* src) {
  for_each_index(plan.axes, [&](std::int64_t to, std::int64_t from) {
    to += plan.dst_offset;
    from += plan.src_offset;
    if (plan.conversion) {
      Converter(*plan.conversion, kPortableKernels)
          .convert(dst + to, src + from, plan.run_as_axis().extent);
    } else {
      std::memcpy(dst + to, src + from, static_cast<std::size_t>(plan.run));
    }
  });
}

std::string to_text(const CopyPlan& plan) {
  std::string text = concat("run ", plan.run, " from ", plan.src_run());
  for (const Axis& axis : plan.axes) {
    text += concat(", {", axis.extent, ", ", axis.dst_stride, ", ", axis.src_stride, "}");
  }
  return text;
}

/// Lays the axes out in C order in the destination, from (extent, source stride) pairs.
CopyPlan gather(std::int64_t run, const std::vector<std::pair<std::int64_t, std::int64_t>>& axes,
                const std::optional<Conversion>& conversion = std::nullopt) {
  CopyPlan plan{run, 0, 0, Axes(axes.size()), conversion};
  for (std::size_t i = axes.size(); i-- > 0;) {
    plan.axes[i] = {axes[i].first, run, axes[i].second};
    run *= axes[i].first;
  }
  return simplify(plan);
}

/// Gives one side of `plan` a random order of axes, with some reversed, stepped or padded.
void scatter_strides(Random& random, CopyPlan& plan, std::int64_t Axis::* side, bool dense) {
  std::vector<std::size_t> order(plan.axes.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  std::int64_t stride = side == &Axis::dst_stride ? plan.run : plan.src_run();
  for (const std::size_t i : order) {
    if (!dense && one_in(random, 5)) stride *= 2;
    if (!dense && one_in(random, 5)) stride += between(random, 1, 9);
    plan.axes[i].*side = one_in(random, 4) ? -stride : stride;
    stride *= plan.axes[i].extent;
  }
}

/// Has every pair of element sizes. No result is a NaN, whose bits would be unspecified.
Conversion random_conversion(Random& random) {
  using enum NumberType;
  const std::vector<NumberFormat> integers = {{Int8, 1, false},  {UInt8, 1, false},
                                              {Int16, 2, false}, {UInt16, 2, true},
                                              {Int32, 4, false}, {UInt64, 8, false}};
  const std::vector<NumberFormat> floats = {{BFloat16, 2, false},
                                            {Float32, 4, false},
                                            {Float32, 4, true},
                                            {Float64, 8, false},
                                            {Complex128, 16, false}};
  const NumberFormat integer = integers[random() % integers.size()];
  const NumberFormat real = floats[random() % floats.size()];
  return one_in(random, 2) ? Conversion{integer, real} : Conversion{real, integer};
}

CopyPlan random_plan(Random& random, const std::optional<Conversion>& conversion = std::nullopt) {
  const std::vector<std::int64_t> runs = {1, 1, 1, 2, 2, 4, 4, 8, 16, 3, 6, 12, 24, 50, 100, 5000};
  CopyPlan plan{runs[random() % runs.size()], 0, 0, {}, conversion};
  if (conversion) plan.run = (one_in(random, 2) ? 1 : plan.run) * conversion->dst.size;
  std::int64_t room = std::min(32 * kKiB, 256 * kKiB / std::max(plan.run, plan.src_run()));
  for (std::int64_t left = between(random, 1, 6); left > 0 && room > 1; --left) {
    const std::int64_t longest = left == 1 ? room : (one_in(random, 2) ? 8 : 600 / left);
    std::int64_t extent = between(random, 2, std::min(room, longest));
    if (one_in(random, 4)) extent = std::int64_t{1} << (std::ilogb(extent));
    plan.axes.push_back({extent});
    room /= extent;
  }
  scatter_strides(random, plan, &Axis::dst_stride, !one_in(random, 4));
  scatter_strides(random, plan, &Axis::src_stride, !one_in(random, 3));
  if (one_in(random, 8)) plan.axes[random() % plan.axes.size()].src_stride = 0;
  return simplify(plan);
}

/// Compares the destination, its gaps and its surroundings with a naive copy. The source lies right
/// next to an inaccessible page, and the destination starts anywhere in a cache line.
void expect_exact_copy(const CopyPlan& plan, const Machine& machine, Random& random) {
  const ByteRange read = plan.src_span();
  ASSERT_LE(read.size(), source().end() - source().begin());
  const std::byte* const src =
      one_in(random, 2) ? source().begin() - read.begin : source().end() - read.end;

  const ByteRange written = plan.dst_span();
  const std::int64_t origin = kGuardBytes + between(random, 0, kLineBytes - 1) - written.begin;
  std::vector<std::byte> expected(static_cast<std::size_t>(origin + written.end + kGuardBytes),
                                  kUnwritten);
  std::vector<std::byte> actual = expected;
  copy_naively(plan, expected.data() + origin, src);
  run(plan, actual.data() + origin, src, machine);
  EXPECT_EQ(std::memcmp(actual.data(), expected.data(), actual.size()), 0)
      << to_text(plan) << " by " << describe(plan, machine);
}

class HostCopy : public testing::TestWithParam<const Kernels*> {
 protected:
  static Machine full_size() {
    Machine machine = this_machine();
    machine.kernels = GetParam();
    return machine;
  }

  /// A `Machine` with tiny thresholds, so that a copy of a few KiB uses many tiles, threads and
  /// streaming stores.
  static Machine miniature() {
    return {.kernels = GetParam(),
            .tile_bytes = kKiB,
            .block_bytes = 8 * kKiB,
            .min_stream_bytes = 0,
            .max_stream_piece = 3 * kKiB,
            .task_bytes = 8 * kKiB};
  }

  static Machine streaming_full_tiles() {
    Machine machine = miniature();
    machine.tile_bytes = this_machine().tile_bytes;
    machine.block_bytes = this_machine().block_bytes;
    return machine;
  }

  void check(const CopyPlan& plan) {
    expect_exact_copy(plan, full_size(), random_);
    expect_exact_copy(plan, miniature(), random_);
    Machine cached = miniature();
    cached.min_stream_bytes = 1024 * kMiB;
    expect_exact_copy(plan, one_in(random_, 2) ? cached : streaming_full_tiles(), random_);
  }

  /// Also checks that the plan reaches the shuffle kernel, where there is one.
  void check_shuffled(const CopyPlan& plan) {
    check(plan);
    if (GetParam()->shuffle == nullptr) return;
    EXPECT_TRUE(describe(plan, miniature()).starts_with("byte shuffle")) << to_text(plan);
  }

  Random random_{2024};
};

TEST_P(HostCopy, RandomLayouts) {
  for (int i = 0; i < 300 && !HasFailure(); ++i) check(random_plan(random_));
}

TEST_P(HostCopy, TransposesOfEveryItemSize) {
  for (const std::int64_t item : {1, 2, 3, 4, 6, 8, 12, 16, 40}) {
    for (const auto& [rows, columns] : {std::pair{16, 130}, {131, 17}, {67, 67}, {421, 97}}) {
      check(gather(item, {{columns, item}, {rows, columns * item}}));
    }
    check(gather(item, {{300, item}, {200, 8 * kKiB}}));
  }
}

TEST_P(HostCopy, PixelsOfThreeChannelsAreTransposedInVectors) {
  if (GetParam()->shuffle == nullptr) GTEST_SKIP() << "no byte shuffles";
  for (const std::int64_t item : {3, 6, 12}) {
    const CopyPlan plan = gather(item, {{211, -item}, {157, 211 * item}});
    check(plan);
    EXPECT_TRUE(describe(plan, miniature()).starts_with("tiled transpose"));
  }
}

TEST_P(HostCopy, SourceRowsWiderThanABand) {
  for (const std::int64_t item : {1, 4, 16}) {
    for (const std::int64_t columns : {1100, 2311, 4000}) {
      check(gather(item, {{columns, item}, {600 / item, columns * item}}));
    }
  }
}

TEST_P(HostCopy, RandomConvertingLayouts) {
  for (int i = 0; i < 150 && !HasFailure(); ++i) {
    check(random_plan(random_, random_conversion(random_)));
  }
}

TEST_P(HostCopy, ConvertingRunsOfEveryLength) {
  for (const std::int64_t count : {1, 63, 64, 700, 5'001, 40'003}) {
    for (int i = 0; i < 4; ++i) {
      const Conversion conversion = random_conversion(random_);
      const std::int64_t run = count * conversion.dst.size;
      check(gather(run, {}, conversion));
      check(gather(run, {{3, -(count + i) * conversion.src.size}}, conversion));
    }
  }
}

TEST_P(HostCopy, ConversionsHappenInsideTiles) {
  const Conversion conversion{{NumberType::Float32, 4, false}, {NumberType::UInt8, 1, false}};
  const CopyPlan transposed = gather(4, {{301, 1}, {203, 301}}, conversion);
  check(transposed);
  EXPECT_TRUE(describe(transposed, miniature()).starts_with("tiled transpose with conversion"));
  check_shuffled(gather(4, {{3, 1}, {20'003, 3}}, conversion));
}

TEST_P(HostCopy, ChannelsInBothDirections) {
  constexpr std::int64_t kPixels = 40'003;
  for (const std::int64_t item : {1, 2, 4}) {
    for (std::int64_t channels = 2; channels <= 8; ++channels) {
      check(gather(item, {{kPixels / 4, item}, {channels, kPixels * item}}));
      check(gather(item, {{channels, item}, {kPixels / 4, channels * item}}));
    }
  }
  check_shuffled(gather(1, {{kPixels, 1}, {3, kPixels}}));
  check_shuffled(gather(1, {{3, 1}, {kPixels, 3}}));
}

TEST_P(HostCopy, ReversalsAndByteSwaps) {
  for (const std::int64_t item : {1, 2, 3, 4, 8}) {
    check_shuffled(gather(item, {{100'001 / item, -item}}));
    if (item > 1) check_shuffled(gather(1, {{100'001 / item, item}, {item, -1}}));
  }
}

TEST_P(HostCopy, FillsAndBroadcasts) {
  for (const std::int64_t item : {1, 2, 3, 8, 16, 100}) {
    check(gather(item, {{70, 0}}));
    check(gather(item, {{20'011, 0}}));
    check(gather(item, {{150, item}, {67, 0}}));
    check(gather(item, {{5'000, item}, {3, 0}}));
  }
}

TEST_P(HostCopy, SlidingWindows) {
  check(gather(2, {{30'000, 2}, {5, 2}}));
  check(gather(1, {{90, 100}, {90, 1}, {7, 100}, {7, 1}}));
}

TEST_P(HostCopy, ContiguousAtEveryDistanceWithinAPage) {
  constexpr std::int64_t kBytes = 20'001;
  std::vector<std::byte> dst(kBytes + 2, kUnwritten);
  for (std::int64_t shift = 0; shift < 4096; shift += 7) {
    const std::byte* const src = source().begin() + shift;
    run(CopyPlan{kBytes}, dst.data() + 1, src, shift % 2 == 0 ? full_size() : miniature());
    ASSERT_EQ(std::memcmp(dst.data() + 1, src, kBytes), 0) << shift;
  }
  EXPECT_EQ(dst.front(), kUnwritten);
  EXPECT_EQ(dst.back(), kUnwritten);
}

TEST_P(HostCopy, RunsLongEnoughToBeReadInParts) {
  Machine one_task = miniature();
  one_task.task_bytes = 128 * kKiB;
  one_task.max_stream_piece = kMiB;
  for (const std::int64_t nbytes : {256 * kKiB - 1, 256 * kKiB + 64, 301 * kKiB + 33}) {
    // The shifts cover both directions of streaming, wherever the destination lies.
    for (std::int64_t shift = 0; shift < 4096; shift += 251) {
      std::vector<std::byte> dst(static_cast<std::size_t>(nbytes) + 2, kUnwritten);
      const std::byte* const src = source().begin() + shift;
      run(CopyPlan{nbytes}, dst.data() + 1, src, one_task);
      ASSERT_EQ(std::memcmp(dst.data() + 1, src, dst.size() - 2), 0) << nbytes << ", " << shift;
      ASSERT_EQ(dst.front(), kUnwritten);
      ASSERT_EQ(dst.back(), kUnwritten);
    }
  }
}

TEST_P(HostCopy, LargeEnoughToStreamWithoutShrinkingTheMachine) {
  const CopyPlan plan = gather(16, {{1031, 16}, {1033, 1031 * 16}});
  EXPECT_EQ(describe(plan, full_size()).find("streaming") != std::string::npos,
            GetParam()->stream != nullptr);
  expect_exact_copy(plan, full_size(), random_);
}

TEST_P(HostCopy, RunsThatOverwriteEachOtherKeepLoopOrder) {
  const CopyPlan plan = simplify({4, 0, 0, {{300, 6, 4}, {200, 4, 1200}}});
  ASSERT_TRUE(plan.is_ordered());
  check(plan);
}

TEST_P(HostCopy, ConvertedRunsThatOverwriteEachOtherKeepLoopOrder) {
  const Conversion conversion{{NumberType::Float32, 4, false}, {NumberType::Int16, 2, false}};
  for (const std::int64_t run : {4, 12, 400}) {
    const CopyPlan plan = simplify({run, 0, 0, {{60, 6, 2}, {200, 5, 600}}, conversion});
    ASSERT_TRUE(plan.is_ordered());
    check(plan);
  }
}

TEST_P(HostCopy, RunsInsideATask) {
  parallel_for(4, [](std::int64_t task) {
    Random random(static_cast<std::uint64_t>(task));
    expect_exact_copy(gather(4, {{131, 4}, {257, 131 * 4}}), miniature(), random);
  });
}

TEST_P(HostCopy, SidesMayInterleave) {
  constexpr std::int64_t kPairs = 100'000;
  std::vector<std::byte> actual(source().begin(), source().begin() + (2 * kPairs));
  std::vector<std::byte> expected = actual;
  const CopyPlan plan{1, 0, (2 * kPairs) - 1, {{kPairs, 2, -2}}};
  copy_naively(plan, expected.data(), expected.data());
  run(plan, actual.data(), actual.data(), miniature());
  EXPECT_TRUE(actual == expected);
}

// Shuffles would load the destination's rows, which ThreadSanitizer reports as a race.
TEST_P(HostCopy, DestinationRowsMayLieBetweenTheSourcesRuns) {
  constexpr std::int64_t kRows = 1000;
  std::vector<std::byte> actual(source().begin(), source().begin() + (192 * kRows));
  std::vector<std::byte> expected = actual;
  const CopyPlan plan{1, 48, 192 * (kRows - 1), {{kRows, 192, -192}, {2, 24, 144}, {24, 1, 2}}};
  copy_naively(plan, expected.data(), expected.data());
  run(plan, actual.data(), actual.data(), miniature());
  EXPECT_TRUE(actual == expected);
}

TEST_P(HostCopy, AnEmptyPlanTouchesNothing) {
  std::byte untouched = kUnwritten;
  run(CopyPlan{}, &untouched, nullptr, miniature());
  EXPECT_EQ(untouched, kUnwritten);
}

INSTANTIATE_TEST_SUITE_P(EveryInstructionSet, HostCopy, testing::ValuesIn(available_kernels()),
                         [](const auto& test) { return std::string(test.param->name); });

TEST(Tiling, TilesStaySmallWhenSourceAxesOverlap) {
  const CopyPlan windows = gather(4, {{20, 4}, {20, 4}, {20, 4}, {20, 4}, {20, 4}, {20, 4}});
  const Extents block = block_extents(windows, tile_extents(windows, 4 * kKiB, 128), 64 * kKiB);
  EXPECT_LE(list_shapes(windows, cut(windows, block)).front().plan.bytes(), 256 * kKiB);
}

TEST(ChooseKernels, FollowsTheSettingOrTakesTheBest) {
  EXPECT_EQ(&choose_kernels(nullptr), available_kernels().front());
  EXPECT_EQ(&choose_kernels(""), available_kernels().front());
  EXPECT_EQ(&choose_kernels("portable"), &kPortableKernels);
  EXPECT_THROW(choose_kernels("mmx"), std::invalid_argument);
}

}  // namespace
}  // namespace devferry::detail::hostcopy
