#include "devferry/layout.hpp"

#include <gtest/gtest.h>

#include <limits>
#include <random>
#include <set>
#include <stdexcept>
#include <utility>
#include <vector>

#include "devferry/dtype.hpp"
#include "devferry/error.hpp"
#include "layout/overlap.hpp"
#include "layout/plan.hpp"
#include "random_layouts.hpp"

namespace devferry {
namespace {

using detail::CopyPlan;
using testing::element_offsets;
using testing::RandomLayouts;

constexpr std::int64_t kMax = std::numeric_limits<std::int64_t>::max();

using BytePairs = std::multiset<std::pair<std::int64_t, std::int64_t>>;

void add_bytes(BytePairs& pairs, const CopyPlan& plan) {
  detail::for_each_index(plan.axes, [&](std::int64_t dst, std::int64_t src) {
    for (std::int64_t i = 0; i < plan.run; ++i) {
      pairs.emplace(plan.dst_offset + dst + i, plan.src_offset + src + i);
    }
  });
}

std::set<std::int64_t> bytes_of(const Layout& layout) {
  std::set<std::int64_t> bytes;
  for (const std::int64_t offset : element_offsets(layout)) {
    for (std::int64_t i = 0; i < layout.itemsize(); ++i) bytes.insert(offset + i);
  }
  return bytes;
}

TEST(Layout, RefusesWhatCouldOverflow) {
  EXPECT_THROW(Layout::compact({kMax, 2}, 1), std::invalid_argument);
  EXPECT_THROW(Layout::compact({0, kMax, kMax}, 1), std::invalid_argument);
  EXPECT_THROW(Layout({3}, {kMax}, 1), std::invalid_argument);
  EXPECT_THROW(Layout({2, 2}, {kMax - 1, 1 - kMax}, 1), std::invalid_argument);
  EXPECT_THROW(Layout({1}, {-kMax - 1}, 1), std::invalid_argument);
  EXPECT_THROW(Layout({1}, {1}, 1, kMax), std::invalid_argument);
  EXPECT_THROW(Layout::compact({-1}, 1), std::invalid_argument);
  EXPECT_THROW(Layout::compact(Dims(65, 1), 1), std::invalid_argument);
}

TEST(Layout, IndexesLikeNumPy) {
  const Layout matrix = Layout::compact({3, 4}, 4);
  EXPECT_EQ(matrix.index({Slice{.step = -2}, NewAxis{}, Slice{1, kMax, 2}}),
            Layout({2, 1, 2}, {-32, 0, 8}, 4, 36));
  EXPECT_EQ(matrix.index({Ellipsis{}, -1}), Layout({3}, {16}, 4, 12));
  EXPECT_EQ(matrix.index({Slice{.step = -kMax - 1}}).shape(), (Dims{1, 4}));
  EXPECT_THROW(matrix.index({3}), std::out_of_range);
  EXPECT_THROW(matrix.index({0, 0, 0}), std::out_of_range);
}

TEST(Layout, ReshapesOnlyWithoutCopying) {
  const Layout padded({2, 3, 4}, {100, 8, 2}, 1);
  EXPECT_EQ(padded.reshape({2, 2, -1}), Layout({2, 2, 6}, {100, 12, 2}, 1));
  EXPECT_THROW(padded.reshape({24}), std::invalid_argument);
  EXPECT_THROW(padded.reshape({5, -1}), std::invalid_argument);
}

TEST(DType, KnowsPaddingAndByteOrder) {
  EXPECT_EQ(DType::of<float>(), DType("float32"));
  EXPECT_THROW(DType("float33"), TypeError);
  const DType swapped = DType::custom("int32", 4, {{0, 4, 4, true}});
  EXPECT_TRUE(swapped.matches(DType("int32")));
  EXPECT_NE(swapped, DType("int32"));
  EXPECT_EQ(swapped.native(), DType("int32"));
  EXPECT_TRUE(DType::custom("record", 8, {{0, 1}, {4, 4, 4}}).has_padding());
  EXPECT_THROW(DType::custom("record", 4, {{2, 4}}), TypeError);
}

TEST(Plan, MergesAxesIntoTheRun) {
  const Layout reversed = Layout::compact({4, 5, 6}, 4).index({Slice{.step = -1}}).transpose();
  const CopyPlan plan = detail::plan_copy(reversed, reversed);
  EXPECT_EQ(plan.run, 480);
  EXPECT_TRUE(plan.axes.empty());
}

TEST(Plan, PiecesPairTheSameBytesAsTheLayouts) {
  RandomLayouts random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const Dims shape = random.shape(5);
    const std::int64_t itemsize = random.between(1, 5);
    const Layout dst = random.disjoint(shape, itemsize);
    const Layout src = random.arbitrary(shape, itemsize);
    BytePairs expected;
    const std::vector<std::int64_t> from = element_offsets(src);
    std::size_t element = 0;
    for (const std::int64_t to : element_offsets(dst))
      add_bytes(expected, {itemsize, to, from[element++]});

    const std::int64_t limit = random.between(1, 200);
    BytePairs actual;
    detail::for_each_piece(detail::plan_copy(dst, src), limit, [&](const CopyPlan& piece) {
      EXPECT_LE(piece.bytes(), limit);
      EXPECT_FALSE(piece.is_ordered());
      add_bytes(actual, piece);
    });
    ASSERT_EQ(actual, expected) << "trial " << trial;
  }
}

TEST(Overlap, IsExactOnSmallLayouts) {
  RandomLayouts random(2);
  int overlapping = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const Layout a = random.arbitrary(random.shape(3), random.between(1, 3));
    const Layout b = random.arbitrary(random.shape(3), random.between(1, 3));
    std::set<std::int64_t> both = bytes_of(a);
    std::set<std::int64_t> shared = bytes_of(b);
    both.merge(shared);  // Leaves the duplicates behind.
    ASSERT_EQ(detail::may_overlap(a, b), !shared.empty()) << "trial " << trial;
    overlapping += shared.empty() ? 0 : 1;
  }
  EXPECT_GT(overlapping, 200);
  EXPECT_LT(overlapping, 1800);
}

TEST(Overlap, TellsHugeInterleavedViewsApart) {
  const Layout grid = Layout::compact({100'000, 100'000}, 4);
  const auto columns = [&](Slice slice) { return grid.index({Slice{}, slice}); };
  EXPECT_FALSE(detail::may_overlap(columns({.step = 2}), columns({.start = 1, .step = 2})));
  EXPECT_FALSE(detail::may_overlap(columns({.stop = 50'000}), columns({.start = 50'000})));
  EXPECT_TRUE(detail::may_overlap(columns({.stop = 50'001}), columns({.start = 50'000})));
}

}  // namespace
}  // namespace devferry
