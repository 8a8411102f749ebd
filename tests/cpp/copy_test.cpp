#include <gmock/gmock.h>

#include <cstring>
#include <optional>
#include <string>
#include <tuple>

#include "random_layouts.hpp"
#include "test_devices.hpp"

namespace devferry::testing {
namespace {

using ::testing::HasSubstr;

DType opaque(std::int64_t itemsize) { return DType::custom("opaque", itemsize, {{0, itemsize}}); }

Bytes assigned(Bytes dst, const Layout& to, const Bytes& src, const Layout& from) {
  const std::vector<std::int64_t> sources = element_offsets(from);
  std::size_t element = 0;
  for (const std::int64_t offset : element_offsets(to)) {
    std::memcpy(&dst[offset], &src[sources[element++]], to.itemsize());
  }
  return dst;
}

Placement any_kind(const Device& device, RandomLayouts& random) {
  const auto last = static_cast<std::int64_t>(device.kinds().size()) - 1;
  const bool plain = random.between(0, 1) == 0;
  return {.device = device, .kind = device.kinds()[plain ? 0 : random.between(0, last)]};
}

class CopyBetween : public ::testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void check(const Layout& to, const Layout& from, const std::optional<Queue>& queue) {
    const Bytes before = pattern(to.span().end + 3, 1);
    const Bytes source = pattern(from.span().end, 2);
    const DType type = opaque(to.itemsize());
    const Array dst(upload(before, any_kind(dst_device, random)), type, to);
    const Array src(upload(source, any_kind(src_device, random)), type, from);
    copy(dst, src, queue);
    ASSERT_TRUE(download(dst.buffer()) == assigned(before, to, source, from)) << explain(dst, src);
  }

  const Device dst_device{std::get<0>(GetParam())};
  const Device src_device{std::get<1>(GetParam())};
  RandomLayouts random{3};
};

TEST_P(CopyBetween, RandomLayouts) {
  const std::vector<std::optional<Queue>> queues{std::nullopt, Queue(dst_device),
                                                 Queue(src_device)};
  for (int trial = 0; trial < 36 && !HasFailure(); ++trial) {
    const Dims shape = trial % 2 == 0 ? random.shape(5) : random.shape(70, 2);
    const std::int64_t itemsize = std::array{1, 3, 4, 4, 16}[random.between(0, 4)];
    check(random.disjoint(shape, itemsize), random.arbitrary(shape, itemsize), queues[trial % 3]);
  }
}

TEST_P(CopyBetween, APlanOfRandomLayouts) {
  std::vector<Plan::Pair> pairs;
  std::vector<Bytes> expected;
  for (int i = 0; i < 12; ++i) {
    const Dims shape = random.shape(9, 3);
    const std::int64_t itemsize = std::array{1, 3, 4, 16}[i % 4];
    const Layout to = random.disjoint(shape, itemsize);
    const Layout from = random.arbitrary(shape, itemsize);
    const Bytes before = pattern(to.span().end + 3, i);
    const Bytes source = pattern(from.span().end, 50 + i);
    pairs.emplace_back(Array(upload(before, any_kind(dst_device, random)), opaque(itemsize), to),
                       Array(upload(source, any_kind(src_device, random)), opaque(itemsize), from));
    expected.push_back(assigned(before, to, source, from));
  }
  const Plan plan(pairs);
  const Queue queue(src_device);
  plan.run(queue);
  plan.run();
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    EXPECT_TRUE(download(pairs[i].first.buffer()) == expected[i]) << i << '\n' << plan.explain();
  }
}

TEST(Plans, ConvertInOrderAndNameABadPair) {
  std::vector<double> wide{1.5, -2.5};
  std::vector<float> narrow(2);
  std::vector<std::int16_t> whole(2);
  const std::vector<Plan::Pair> pairs{
      {Array::wrap(std::span(narrow)), Array::wrap(std::span(wide))},
      {Array::wrap(std::span(whole)), Array::wrap(std::span(narrow))}};
  EXPECT_THAT([&] { Plan(pairs, Casting::SameKind); },
              ::testing::ThrowsMessage<TypeError>(HasSubstr("pair 1")));
  EXPECT_THAT(narrow, ::testing::ElementsAre(0, 0));
  Plan(pairs, Casting::Unsafe).run();
  EXPECT_THAT(whole, ::testing::ElementsAre(1, -2));
}

TEST_P(CopyBetween, SeveralPieces) {
  const Layout matrix = Layout::compact({330, 501}, 16);
  check(Layout::compact({501, 165}, 16), matrix.index({Slice{.step = -2}}).transpose(), {});
  check(Layout::compact({2}, 1'500'000), Layout({2}, {-1'500'001}, 1'500'000, 1'500'001), {});
}

TEST_P(CopyBetween, DestinationThatOverlapsItself) {
  check(Layout({300, 3}, {8, 4}, 4), Layout::compact({3, 300}, 4).transpose(), {});
  check(Layout({5, 7}, {0, 4}, 4), Layout::compact({5, 7}, 4), {});
}

INSTANTIATE_TEST_SUITE_P(Devices, CopyBetween,
                         ::testing::Combine(::testing::ValuesIn(kDeviceSpecs),
                                            ::testing::ValuesIn(kDeviceSpecs)));

class CopyWithin : public ::testing::TestWithParam<std::string> {};

TEST_P(CopyWithin, OverlappingViewsReadTheOldValues) {
  const Device device(GetParam());
  const Queue queue(device);
  RandomLayouts random(4);
  for (int trial = 0; trial < 60; ++trial) {
    const Dims shape = random.shape(9, 3);
    const Layout to = random.disjoint(shape, 4);
    const Layout from = random.arbitrary(shape, 4);
    const Bytes before = pattern(std::max(to.span().end, from.span().end), trial);
    const Array dst(upload(before, any_kind(device, random)), opaque(4), to);
    copy(dst, dst.with(from), trial % 2 == 0 ? std::nullopt : std::optional(queue));
    ASSERT_EQ(download(dst.buffer()), assigned(before, to, before, from)) << "trial " << trial;
  }
}

TEST_P(CopyWithin, SwapsBytesAndSparesPadding) {
  const Placement place{Device(GetParam())};
  const Layout two = Layout::compact({2}, 4);
  const Array dst(upload(Bytes(8, 9), place), DType::custom("r", 4, {{0, 1}, {2, 2, 2}}), two);
  const Array src(upload({1, 2, 3, 4, 5, 6, 7, 8}, place),
                  DType::custom("r", 4, {{0, 1}, {2, 2, 2, true}}), two);
  copy(dst, src);
  EXPECT_EQ(download(dst.buffer()), (Bytes{1, 9, 4, 3, 5, 9, 8, 7}));
}

INSTANTIATE_TEST_SUITE_P(Devices, CopyWithin, ::testing::ValuesIn(kDeviceSpecs));

TEST(Routes, ADiscreteDeviceUsesEachOfThem) {
  const auto matrix = [](const char* spec) {
    return Array::empty({300, 300}, DType("float32"), {Device(spec)});
  };
  const Array a = matrix("opencl:1");
  const Array b = matrix("opencl:1");
  const Array host = matrix("cpu");
  const auto left = [](const Array& array, std::int64_t columns) {
    return array.index({Ellipsis{}, Slice{0, columns}});
  };
  EXPECT_THAT(explain(a, host), HasSubstr("route: transfer"));
  EXPECT_THAT(explain(left(host, 256), left(a, 256)), HasSubstr("route: pitched"));
  EXPECT_THAT(explain(left(host, 255), left(a, 255)), HasSubstr("route: staged"));
  EXPECT_THAT(explain(a, b.transpose()), HasSubstr("tiled transpose"));
  EXPECT_THAT(explain(host, a.transpose()), HasSubstr("route: staged"));
  EXPECT_THAT(explain(host, matrix("opencl:0").transpose()), HasSubstr("mapped"));
}

TEST(Routes, AThinSliceMovesOnlyItsOwnBytesInFewTransfers) {
  const Array cube = Array::zeros({200, 200, 200}, DType("float32"), {Device("delayed:0")});
  const Array face = cube.index({Slice{.step = -1}, Slice{}, 7}).transpose();
  delayed_controls().transfers = 0;
  delayed_controls().transferred_bytes = 0;
  face.copy(Order::C, {Device("cpu")});
  EXPECT_EQ(delayed_controls().transfers, 1);
  EXPECT_EQ(delayed_controls().transferred_bytes, face.layout().nbytes());
}

}  // namespace
}  // namespace devferry::testing
