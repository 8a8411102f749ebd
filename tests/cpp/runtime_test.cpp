#include <gmock/gmock.h>

#include <array>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>

#include "array/host_shortcut.hpp"
#include "random_layouts.hpp"
#include "runtime/memory.hpp"
#include "runtime/running.hpp"
#include "test_devices.hpp"

namespace devferry::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Array part(const Buffer& buffer, std::int64_t first, std::int64_t count) {
  return Array(buffer).index({Slice{first, first + count}});
}

/// Pauses all work on the delayed devices while it exists.
struct Pause {
  Pause() { delayed_controls().paused = true; }
  ~Pause() { delayed_controls().paused = false; }
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
};

TEST(Ordering, RandomWorkOnManyQueuesEqualsProgramOrder) {
  constexpr std::int64_t kSize = 64;
  RandomLayouts random(5);
  std::vector<Bytes> expected;
  std::vector<Buffer> buffers;
  std::vector<std::optional<Queue>> queues{std::nullopt};
  for (const std::string& spec : kDeviceSpecs) {
    expected.push_back(pattern(kSize, buffers.size()));
    buffers.push_back(upload(expected.back(), {Device(spec)}));
    queues.emplace_back(Queue(Device(spec)));
    queues.emplace_back(Queue(Device(spec)));
  }
  for (int step = 0; step < 600; ++step) {
    const std::int64_t count = random.between(1, kSize / 2);
    const std::int64_t to = random.between(0, std::ssize(buffers) - 1);
    const std::int64_t from = random.between(0, std::ssize(buffers) - 1);
    const std::int64_t dst = random.between(0, kSize - count);
    const std::int64_t src = random.between(0, kSize - count);
    copy(part(buffers[to], dst, count), part(buffers[from], src, count),
         queues[random.between(0, std::ssize(queues) - 1)]);
    const Bytes moved(expected[from].begin() + src, expected[from].begin() + src + count);
    std::ranges::copy(moved, expected[to].begin() + dst);
    if (step % 20 == 0) {
      // Fresh values, or every byte would soon be the same.
      expected[to] = pattern(kSize, step);
      copy(buffers[to], wrap(expected[to]));
    }
    if (step % 20 == 19) {
      ASSERT_EQ(download(buffers[from]), expected[from]) << "step " << step;
    }
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) EXPECT_EQ(download(buffers[i]), expected[i]);
}

TEST(Ordering, OtherBytesOfABufferDoNotWait) {
  const Queue stalled(Device("delayed:0"));
  const Buffer source = upload(Bytes(4, 7), {stalled.device()});
  Bytes host(8, 1);
  Bytes seen(4);
  {
    const Pause pause;
    copy(part(wrap(host), 0, 4), Array(source), stalled);
    copy(Array(wrap(seen)), part(wrap(host), 4, 4));
    EXPECT_FALSE(stalled.record().done());
  }
  EXPECT_EQ(seen, Bytes(4, 1));
  // A second `Buffer` that wraps the same memory also waits for the copy.
  EXPECT_EQ(download(wrap(host)), (Bytes{7, 7, 7, 7, 1, 1, 1, 1}));
}

TEST(Ordering, OnlyWorkOnTheSameBytesStopsTheHostShortcut) {
  const DType byte("uint8");
  const std::array<std::int64_t, 1> shape{4};
  const std::array<std::int64_t, 1> strides{1};
  Bytes host(12);
  const auto may_copy = [&](std::size_t to, std::size_t from) {
    auto* start = reinterpret_cast<std::byte*>(host.data());
    return detail::plan_host_shortcut({start + to, shape, strides, &byte},
                                      {start + from, shape, strides, &byte})
        .has_value();
  };
  const Queue queue(Device("cpu"));
  copy(part(wrap(host), 0, 4), Array(upload(Bytes(4, 7), {queue.device()})), queue);
  EXPECT_TRUE(may_copy(4, 8));
  EXPECT_FALSE(may_copy(4, 0));
  EXPECT_FALSE(may_copy(0, 4));
  queue.synchronize();
  EXPECT_TRUE(may_copy(0, 4));
}

TEST(Ordering, AQueueKeepsItsOperandsUntilTheyAreDone) {
  const Queue queue(Device("delayed:0"));
  const Buffer target(16, {queue.device()});
  auto source = std::make_shared<Bytes>(16, 0x5A);
  const std::weak_ptr<Bytes> watch = source;
  {
    const Pause pause;
    copy(Array(target), Array::wrap(std::span(*source), source), queue);
    source.reset();
    EXPECT_FALSE(watch.expired());
  }
  queue.synchronize();
  EXPECT_TRUE(watch.expired());
  EXPECT_EQ(download(target), Bytes(16, 0x5A));
}

TEST(Ordering, ALongChainSettlesWithoutRecursion) {
  const Queue queue(Device("delayed:0"));
  const Buffer buffer(1, {queue.device()});
  {
    const Pause pause;
    fill(buffer, 3, queue);
    for (int i = 0; i < 50'000; ++i) queue.record();
  }
  queue.synchronize();
  EXPECT_EQ(download(buffer), Bytes{3});
}

TEST(Ordering, ThreadsMayShareAQueue) {
  for (const std::string& spec : kDeviceSpecs) {
    const Queue queue{Device(spec)};
    const Buffer buffer(4, {queue.device()});
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (std::uint8_t index = 0; index < 4; ++index) {
      threads.emplace_back([&, index] {
        for (std::uint8_t round = 1; round <= 40; ++round) {
          copy(part(buffer, index, 1), Array(upload(Bytes(1, round + index), {Device("cpu")})),
               queue);
          if (round % 8 == 0) queue.synchronize();
        }
      });
    }
    threads.clear();
    EXPECT_EQ(download(buffer), (Bytes{40, 41, 42, 43})) << spec;
  }
}

TEST(Failures, AFailedWriteSpoilsReadsUntilOverwritten) {
  const Queue queue(Device("delayed:0"));
  const Buffer target = upload(Bytes(8, 1), {queue.device()});
  const Buffer downstream(4, {Device("cpu")});
  const Queue other(Device("cpu"));
  Bytes source(4, 2);
  delayed_controls().fail_next_transfer = true;
  copy(target, wrap(source), queue);
  copy(Array(downstream), part(target, 0, 4), other);

  const auto names_cause = ThrowsMessage<DeviceError>(HasSubstr("injected"));
  EXPECT_THAT([&] { download(target); }, names_cause);
  EXPECT_THAT([&] { download(downstream); }, names_cause);
  EXPECT_THROW(queue.record().synchronize(), DeviceError);
  EXPECT_THROW(queue.synchronize(), DeviceError);
  EXPECT_NO_THROW(queue.synchronize());
  EXPECT_THROW(other.synchronize(), DeviceError);
  EXPECT_EQ(download(part(target, 4, 4).copy().buffer()), Bytes(4, 1));

  copy(part(target, 0, 2), part(wrap(source), 0, 2));
  EXPECT_THROW(download(target), DeviceError);
  copy(target, wrap(source));
  EXPECT_EQ(download(target), (Bytes{2, 2, 2, 2, 1, 1, 1, 1}));
}

TEST(Failures, RepeatingAStridedWriteRepairsIt) {
  const Buffer target = upload(Bytes(4, 1), {Device("delayed:0")});
  const Array even = Array(target).index({Slice{.step = 2}});
  Bytes source(2, 5);
  delayed_controls().fail_next_transfer = true;
  EXPECT_THROW(copy(even, Array(wrap(source))), DeviceError);
  EXPECT_THROW(download(target), DeviceError);
  copy(even, Array(wrap(source)));
  EXPECT_EQ(download(target), (Bytes{5, 1, 5, 1}));
}

TEST(Failures, DamageOutlivesThePartThatWasWrittenThrough) {
  const Buffer whole = upload(Bytes(8, 1), {Device("delayed:0")});
  Bytes source(4, 2);
  delayed_controls().fail_next_transfer = true;
  EXPECT_THROW(copy(detail::sub_buffer(whole, 2, 4), wrap(source)), DeviceError);
  EXPECT_THROW(download(whole), DeviceError);
}

/// Runs a job on all of `target` that fails. If `writes` is set, it fails after it has begun to
/// write.
void run_failing_job(const Buffer& target, const std::optional<Queue>& queue, bool writes) {
  detail::run_job(queue, {detail::Access::whole(target, detail::Mode::Write)},
                  [writes](detail::Writing& writing) {
                    if (writes) writing.begin();
                    throw OutOfMemoryError("no staging");
                  });
}

TEST(Failures, OnlyWorkThatBeganToWriteSpoilsAnything) {
  const Buffer target = upload(Bytes(4, 1), {Device("cpu")});
  EXPECT_THROW(run_failing_job(target, std::nullopt, false), OutOfMemoryError);
  EXPECT_EQ(download(target), Bytes(4, 1));
  EXPECT_THROW(run_failing_job(target, std::nullopt, true), OutOfMemoryError);
  EXPECT_THROW(download(target), DeviceError);
}

TEST(Failures, ALateRefusalHidesTheOldValuesUntilItIsReported) {
  const Queue queue(Device("cpu"));
  const Queue other(Device("cpu"));
  const Buffer target = upload(Bytes(4, 1), {queue.device()});
  const Buffer downstream(4, {queue.device()});
  run_failing_job(target, queue, false);
  copy(downstream, target, other);
  EXPECT_THAT([&] { download(target); }, ThrowsMessage<DeviceError>(HasSubstr("no staging")));
  EXPECT_THROW(queue.synchronize(), OutOfMemoryError);
  EXPECT_EQ(download(target), Bytes(4, 1));
  EXPECT_THROW(download(downstream), DeviceError);
}

TEST(Failures, RowsRepairTheDamageOfColumns) {
  constexpr std::int64_t kSide = 4;
  const Buffer target = upload(Bytes(kSide * kSide, 1), {Device("delayed:0")});
  const Array matrix = Array(target).reshape({kSide, kSide});
  Bytes source(kSide, 2);
  for (std::int64_t column = 0; column < kSide; ++column) {
    delayed_controls().fail_next_transfer = true;
    EXPECT_THROW(copy(matrix.transpose().index({column}), Array(wrap(source))), DeviceError);
  }
  for (const std::int64_t row : {1, 0, 2, 3}) {
    EXPECT_THROW(matrix.index({row, kSide - 1}).copy(), DeviceError);
    EXPECT_THROW(matrix.index({row, 0}).copy(), DeviceError);
    copy(matrix.index({row}), Array(wrap(source)));
  }
  EXPECT_EQ(download(target), Bytes(kSide * kSide, 2));
}

TEST(Pool, TrimsBeforeItWaitsForQueues) {
  const Device device("delayed:0");
  const auto pool = std::make_shared<Pool>(device, PoolOptions{.limit = 2048});
  const Queue busy(device);
  const Buffer unrelated(8, {device});
  pool->allocate(1024);
  const Pause pause;
  fill(unrelated, 0, busy);
  EXPECT_EQ(pool->allocate(2048).nbytes(), 2048);
  EXPECT_FALSE(busy.record().done());
}

TEST(Pool, ReusesBlocksAndTrimsAtItsLimit) {
  const Device device("delayed:0");
  const std::int64_t before = delayed_controls().live_bytes;
  const auto pool = std::make_shared<Pool>(device, PoolOptions{.limit = 2048});
  const Queue queue(device);
  fill(Buffer(1000, {.allocator = pool}), 1, queue);
  {
    // Fits only once the pending fill has ended and its block has been trimmed.
    const Buffer large(2000, {.allocator = pool});
    EXPECT_EQ(pool->active_bytes(), 2048);
    EXPECT_THROW(pool->allocate(1), OutOfMemoryError);
  }
  EXPECT_EQ(pool->held_bytes(), 2048);
  EXPECT_EQ(pool->allocate(2001).nbytes(), 2001);
  EXPECT_EQ(delayed_controls().live_bytes, before + 2048);
  pool->trim();
  EXPECT_EQ(delayed_controls().live_bytes, before);
}

TEST(Placement, TheHighestLevelDecides) {
  const Device cpu("cpu");
  const Device delayed("delayed:1");
  const auto pool = std::make_shared<Pool>(delayed);
  const auto outer = std::make_shared<Placement>(Placement{.allocator = pool});
  EXPECT_EQ(Buffer(8, {.device = cpu, .fallback = outer}).device(), cpu);
  EXPECT_EQ(pool->held_bytes(), 0);
  EXPECT_EQ(Buffer(8, {.fallback = outer}).device(), delayed);
  EXPECT_GT(pool->held_bytes(), 0);
  EXPECT_THROW(Buffer(8, {.device = cpu, .allocator = pool}), std::invalid_argument);
  EXPECT_THROW(Buffer(8, {.device = delayed, .kind = MemoryKind::Shared}), std::invalid_argument);
  EXPECT_THAT([] { Device("opencl:99"); }, ThrowsMessage<DeviceError>(HasSubstr("Present: cpu")));
}

}  // namespace
}  // namespace devferry::testing
