// Many threads on the same objects. `make test-threads` runs this under ThreadSanitizer.

#include <gtest/gtest.h>

#include <array>
#include <optional>
#include <thread>
#include <vector>

#include "test_devices.hpp"

namespace devferry::testing {
namespace {

constexpr int kThreads = 6;
constexpr int kRounds = 12;
constexpr std::int64_t kLength = 64;

constexpr const char* kAddOne =
    "DV_KERNEL void add_one(DV_ARRAY(int, 1, values)) { DV_AT1(values, DV_GRID(0)) += 1; }";

class Threads : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { setenv("DEVFERRY_CACHE_DIR", "/dev/null/none", 1); }
};

TEST_P(Threads, ShareABufferQueuesAPoolAndAKernel) {
  const Device device(GetParam());
  const Kernel kernel(kAddOne, "add_one", "void(int32[:])");
  const auto pool = std::make_shared<Pool>(device);
  const std::array<std::optional<Queue>, 3> queues{std::nullopt, Queue(device), Queue(device)};
  const Array rows = Array::zeros({kThreads, kLength}, DType::of<int>(), {device});

  const auto work = [&](std::int64_t index) {
    const Array row = rows.index({index});
    for (int round = 0; round < kRounds; ++round) {
      const std::optional<Queue>& queue = queues.at((index + round) % queues.size());
      const Array scratch = row.copy(Order::C, {.queue = queue, .allocator = pool});
      kernel.launch({.block = {kLength}, .queue = queue}, {scratch});
      copy(row, scratch.index({Slice{{}, {}, -1}}), queue);
      if (queue && round % 4 == 0) queue->record().synchronize();
      if (round % 5 == 0) pool->trim();
      if (round == index) {
        EXPECT_FALSE(kernel.serialize().empty());
      }
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int index = 0; index < kThreads; ++index) threads.emplace_back(work, index);
  }

  std::vector<int> values(kThreads * kLength);
  copy(Array::wrap(std::span(values)).reshape(rows.shape()), rows);
  EXPECT_EQ(values, std::vector<int>(values.size(), kRounds));
  for (const std::optional<Queue>& queue : queues) {
    if (queue) queue->synchronize();
  }
  EXPECT_EQ(pool->active_bytes(), 0);
}

INSTANTIATE_TEST_SUITE_P(Devices, Threads, ::testing::ValuesIn(kDeviceSpecs));

}  // namespace
}  // namespace devferry::testing
