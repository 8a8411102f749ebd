#include <gmock/gmock.h>
#include <unistd.h>

#include <barrier>
#include <filesystem>
#include <future>
#include <random>

#include "devferry/devferry.hpp"
#include "serial/format/split.hpp"
#include "test_devices.hpp"

namespace devferry::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// Runs `work` on ranks that are threads.
void on_ranks(int size, const std::function<void(const Group&)>& work) {
  std::vector<std::string> board(size);
  std::barrier barrier(size);
  std::vector<std::future<void>> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    const auto all_gather = [&, rank](const std::string& own) {
      board[rank] = own;
      barrier.arrive_and_wait();
      std::vector<std::string> all = board;
      barrier.arrive_and_wait();
      return all;
    };
    ranks.push_back(std::async(std::launch::async, work, Group{rank, size, all_gather}));
  }
  for (std::future<void>& rank : ranks) rank.get();
}

Bytes values_of(const Array& array) { return download(array.copy(Order::C).buffer()); }

Array grid(int seed, const std::string& spec = "cpu") {
  return Array(upload(pattern(3'000'000, seed), {.device = Device(spec)})).reshape({1000, -1});
}

Shard columns(const Array& whole, std::int64_t first, std::int64_t end) {
  return {whole.index({Slice{}, Slice{first, end}}), whole.shape(), {0, first}};
}

class RanksTest : public ::testing::Test {
 protected:
  RanksTest() { fs::create_directories(folder); }
  ~RanksTest() override { fs::remove_all(folder); }

  const fs::path folder =
      fs::temp_directory_path() / ("devferry-ranks-" + std::to_string(getpid()));
};

TEST_F(RanksTest, ShardsOfEachDeviceLoadInAnotherSplit) {
  for (const std::string& spec : kDeviceSpecs) {
    const Array whole = grid(1, spec);
    on_ranks(3, [&](const Group& group) {
      const std::int64_t first = std::int64_t{group.rank} * 1000;
      const Tree::Shards boxes{columns(whole, first, first + 1),
                               columns(whole, first + 1, first + 1000)};
      save(folder, Tree::Dict{{"w", boxes}, {"copy", whole}, {"step", 3}},
           {.durable = false, .group = group});
    });
    const Tree loaded = load(folder);
    EXPECT_EQ(values_of(loaded.at("w").get<Array>()), values_of(whole));
    EXPECT_EQ(loaded.at("step").get<std::int64_t>(), 3);

    const Shard expected = columns(whole, 999, 2002);
    const Tree target = Tree::Dict{{"w", columns(grid(2, spec), 999, 2002)}};
    const Tree made = load(folder, {.select = {{"w"}}, .like = target});
    EXPECT_EQ(values_of(made.at("w").get<Tree::Shards>().at(0).local), values_of(expected.local));
    load_into(folder, target, {.strict = false});
    EXPECT_EQ(values_of(target.at("w").get<Tree::Shards>().at(0).local), values_of(expected.local));
  }
}

TEST_F(RanksTest, AFailureOnOneRankThrowsOnAll) {
  const Array whole = grid(1);
  on_ranks(2, [&](const Group& group) {
    Shard shard = columns(whole, 0, 3000);
    shard.offset[0] = group.rank;
    EXPECT_THAT([&] { save(folder, shard, {.group = group}); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("does not lie within")));
    const Progress fail = [&](std::int64_t, std::int64_t) {
      if (group.rank == 1) throw std::logic_error("stop");
    };
    EXPECT_THAT([&] { save_async(folder, whole, {.progress = fail, .group = group}).wait(); },
                ThrowsMessage<std::exception>(HasSubstr("stop")));
  });
  EXPECT_TRUE(fs::is_empty(folder));
  EXPECT_THROW(save(folder, 1, {.group = Group{2, 2}}), std::invalid_argument);
  EXPECT_THROW(save(folder, 1, {.group = Group{0, 2}}), std::invalid_argument);
  const auto forgetful = [](const std::string& own) { return std::vector{own}; };
  EXPECT_THROW(save(folder, 1, {.group = Group{0, 2, forgetful}}), Error);
}

TEST_F(RanksTest, ABackgroundSaveHasItsOwnCopyAndKeepsItsOrder) {
  for (const std::string& spec : kDeviceSpecs) {
    const Array array = grid(0, spec);
    std::vector<PendingSave> saves;
    for (int seed = 1; seed <= 4; ++seed) {
      copy(array, grid(seed));
      saves.push_back(save_async(folder / "file", array.transpose(), {.durable = false}));
    }
    fill(array.buffer(), 0);
    saves.back().wait();
    EXPECT_TRUE(saves.front().done());
    const Array loaded = load(folder / "file").get<Array>();
    EXPECT_EQ(loaded.device(), array.device());
    EXPECT_EQ(values_of(loaded), values_of(grid(4).transpose()));
  }
  EXPECT_THROW(save_async(folder / "no" / "file", 1).wait(), fs::filesystem_error);
}

TEST_F(RanksTest, AManagerKeepsTheLastSteps) {
  on_ranks(3, [&](const Group& group) {
    CheckpointManager manager(folder / "run", {.keep = 2, .group = group});
    for (int step = 1; step <= 3; ++step) {
      const std::int64_t first = std::int64_t{group.rank} * 1000;
      manager.save(step, columns(grid(step), first, first + 1000));
    }
    manager.wait();
    EXPECT_THAT(manager.steps(), ElementsAre(2, 3));
  });
  const CheckpointManager manager(folder / "run");
  EXPECT_EQ(manager.latest(), 3);
  EXPECT_EQ(values_of(load(manager.path(2)).get<Array>()), values_of(grid(2)));
  EXPECT_EQ(CheckpointManager(folder / "none").latest(), std::nullopt);
}

TEST(BoxSplit, FindsExactlyTheBoxesThatCountingFinds) {
  std::mt19937 random(1);
  int whole = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    detail::BoxSplit split(Dims{2, 3});
    std::array<int, 6> counts{};
    for (auto left = random() % 5; left > 0; --left) {
      const auto below = [&](std::int64_t limit) {
        return static_cast<std::int64_t>(random() % limit);
      };
      const Dims offset{below(2), below(3)};
      const Dims extents{1 + below(2 - offset[0]), 1 + below(3 - offset[1])};
      split.add({0, offset, extents});
      for (std::int64_t i = 0; i < extents[0] * extents[1]; ++i)
        ++counts.at(((offset[0] + (i / extents[1])) * 3) + offset[1] + (i % extents[1]));
    }
    const auto fault = find_hole_or_overlap(split, [](std::size_t) { return "a"; });
    const auto wrong =
        std::ranges::find_if(counts, [](int count) { return count != 1; }) - counts.begin();
    ASSERT_EQ(fault.has_value(), wrong < 6);
    whole += fault ? 0 : 1;
    if (!fault) continue;
    EXPECT_THAT(*fault, HasSubstr(counts.at(wrong) == 0 ? "hole" : "overlap"));
    EXPECT_THAT(*fault, HasSubstr("element (" + std::to_string(wrong / 3) + ", " +
                                  std::to_string(wrong % 3)));
  }
  EXPECT_GT(whole, 100);
}

}  // namespace
}  // namespace devferry::testing
