#include "runtime/interval_tree.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "random_layouts.hpp"

namespace devferry::testing {
namespace {

using detail::IntervalTree;

TEST(IntervalTree, AnswersAsAPlainListDoes) {
  RandomLayouts random(3);
  const auto draw_range = [&] {
    const std::int64_t begin = random.between(0, 300);
    return ByteRange{begin, begin + random.between(1, random.between(1, 80))};
  };
  IntervalTree tree;
  std::vector<IntervalTree::Entry> list;
  for (std::uint64_t step = 1; step <= 3000; ++step) {
    if (random.between(0, 200) < std::ssize(list)) {
      const auto doomed = list.begin() + random.between(0, std::ssize(list) - 1);
      tree.erase(*doomed);
      list.erase(doomed);
    } else {
      tree.insert(list.emplace_back(IntervalTree::Entry{draw_range(), step}));
    }

    const ByteRange asked = draw_range();
    std::vector<std::uint64_t> expected;
    for (const auto& [range, number] : list) {
      if (range.begin < asked.end && asked.begin < range.end) expected.push_back(number);
    }
    std::vector<std::uint64_t> found;
    for (const IntervalTree::Entry& entry : tree.overlapping(asked)) found.push_back(entry.number);
    std::ranges::sort(found);
    ASSERT_EQ(found, expected);
    ASSERT_EQ(tree.highest_number(asked), expected.empty() ? 0 : expected.back());
    ASSERT_EQ(tree.size(), list.size());
  }
}

}  // namespace
}  // namespace devferry::testing
