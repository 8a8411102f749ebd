#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "test_devices.hpp"

namespace devferry::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Placement on_cpu() { return {.device = Device("cpu")}; }

TEST(Sharing, KeepsTypesLayoutsAliasingAndMetadata) {
  const DType pixel = DType::record({{"id", DType("int16"), 0}, {"level", DType("uint8"), 3}}, 4);
  const Array bytes(upload(pattern(48, 1), on_cpu()));
  const Array pixels = bytes.view(pixel).reshape({3, 4}).transpose();
  const Shared sent = share(std::vector{bytes, pixels}, std::string("a\0b", 3));

  const Shared received = Shared::deserialize(sent.serialize());
  const std::vector<Array> opened = received.open();
  EXPECT_EQ(received.metadata(), std::string("a\0b", 3));
  EXPECT_EQ(opened.at(1).dtype(), pixel);
  EXPECT_EQ(opened.at(1).dtype().fields().size(), 2);
  EXPECT_EQ(opened.at(1).layout(), pixels.layout());
  EXPECT_EQ(opened.at(0).buffer().pointer(), opened.at(1).buffer().pointer());
  EXPECT_NE(opened.at(0).buffer().pointer(), bytes.buffer().pointer());
  EXPECT_EQ(download(opened.at(0).buffer()), pattern(48, 1));
}

TEST(Sharing, APoolsArraysStayInPlaceOrTheErrorNamesPack) {
  for (const std::string& spec : kDeviceSpecs) {
    const Device device(spec);
    const auto make_pool = [&] {
      return std::make_shared<Pool>(device, PoolOptions{.shareable = true});
    };
    if (spec != "cpu" && spec != "opencl:0") {
      EXPECT_THAT(make_pool, ThrowsMessage<DeviceError>(HasSubstr("pack"))) << spec;
      continue;
    }
    const Array array(upload(pattern(5000, 2), {.allocator = make_pool()}));
    const Shared shared = share({&array, 1});
    const Array reader = shared.open(Shared::Access::ReadOnly).front();
    fill(array.buffer(), 7);
    EXPECT_EQ(reader.device(), device);
    EXPECT_EQ(download(reader.buffer()), Bytes(5000, 7));
    EXPECT_THROW(fill(reader.buffer(), 1), std::invalid_argument);
  }
}

TEST(Sharing, StaleAndDamagedTokensThrowWhenOpened) {
  const Shared shared = share({});
  const std::string token = shared.serialize();
  EXPECT_THROW(Shared::deserialize(token.substr(1)).open(), FormatError);
  shared.close();
  EXPECT_THROW(shared.open(), DeviceError);
  EXPECT_THAT([&] { Shared::deserialize(token).open(); },
              ThrowsMessage<DeviceError>(HasSubstr("is gone")));
}

TEST(Sharing, ThreadsShareOpenAndTrimAtOnce) {
  std::atomic<int> wrong = 0;
  const auto work = [&](std::uint32_t seed) {
    for (std::uint32_t round = 0; round < 200; ++round) {
      const Bytes bytes = pattern(1 + (round * 97 % 9000), seed + round);
      const Array array(upload(bytes, on_cpu()));
      const Shared shared = Shared::deserialize(share({&array, 1}).serialize());
      if (round % 16 == 0) Device("cpu").trim();
      const auto access = round % 2 == 0 ? Shared::Access::ReadOnly : Shared::Access::ReadWrite;
      if (download(shared.open(access).front().buffer()) != bytes) ++wrong;
    }
  };
  {
    const std::jthread first(work, 1000);
    const std::jthread second(work, 2000);
    work(3000);
  }
  EXPECT_EQ(wrong, 0);
}

// ThreadSanitizer allows no new threads in the child of a process that has several.
#ifndef __SANITIZE_THREAD__
/// The exit status of a forked child that returns whether `work` succeeded.
int in_child(const std::function<bool()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    try {
      _exit(work() ? 0 : 1);
    } catch (const std::exception&) {
      _exit(2);
    }
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

TEST(Sharing, ForkedWorkersWriteWhatTheParentSees) {
  const auto pool = std::make_shared<Pool>(Device("cpu"), PoolOptions{.shareable = true});
  const Shared kept = share(std::vector{Array::zeros({4096}, DType("uint8"), {.allocator = pool})});
  const std::string for_child = kept.serialize();
  EXPECT_EQ(in_child([&] {
              fill(Shared::deserialize(for_child).open().front().buffer(), 9);
              return true;
            }),
            0);
  EXPECT_EQ(download(kept.open().front().buffer()), Bytes(4096, 9));
  EXPECT_EQ(pool->active_bytes(), 4096);
  kept.close();
  EXPECT_EQ(pool->active_bytes(), 0);
}
#endif

}  // namespace
}  // namespace devferry::testing
