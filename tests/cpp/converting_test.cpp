// The C++ spellings of converting copies, and the bounds of the host's loops. The Python tests
// check the values against NumPy.

#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cfenv>
#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "hostcopy/convert/converter.hpp"
#include "hostcopy/machine.hpp"
#include "layout/casting.hpp"
#include "test_devices.hpp"

namespace devferry::testing {
namespace {

using detail::Conversion;
using detail::NumberFormat;
using detail::hostcopy::Converter;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

template <class T>
std::vector<T> values_of(const Array& array) {
  std::vector<T> values(array.layout().size());
  copy(Array::wrap(std::span(values)).reshape(array.shape()), array);
  return values;
}

class Converting : public ::testing::TestWithParam<std::string> {
 protected:
  std::vector<float> floats_ = {-1.5F, 2.75F, 300, 4};
  Device device_{GetParam()};
  Array matrix_ = to_device(Array::wrap(std::span(floats_)).reshape({2, 2}), {device_});
  DType bytes_{"uint8"};
};

TEST_P(Converting, CopyFollowsItsRule) {
  const Array dst = Array::zeros({2, 2}, bytes_, {device_});
  EXPECT_THAT([&] { copy(dst, matrix_); }, ThrowsMessage<TypeError>(HasSubstr("'equiv' refuses")));
  EXPECT_THAT([&] { copy(dst, matrix_, {}); }, ThrowsMessage<TypeError>(HasSubstr("'equiv'")));
  EXPECT_THROW(copy(dst, matrix_, Casting::SameKind), TypeError);
  EXPECT_THROW(explain(dst, matrix_), TypeError);
  EXPECT_THAT(explain(dst, matrix_, Casting::Unsafe), HasSubstr("route: "));
  EXPECT_THAT(values_of<std::uint8_t>(dst), ElementsAre(0, 0, 0, 0));

  copy(dst, matrix_.transpose(), Casting::Unsafe, Queue(device_));
  EXPECT_THAT(values_of<std::uint8_t>(dst), ElementsAre(0, 255, 2, 4));
}

TEST_P(Converting, NewArrays) {
  const Array kept = matrix_.transpose().astype(bytes_);
  EXPECT_EQ(kept.device(), device_);
  EXPECT_THAT(kept.layout().strides(), ElementsAre(1, 2));
  EXPECT_THAT(values_of<std::uint8_t>(kept), ElementsAre(0, 255, 2, 4));

  const Array doubles = to_device(kept, DType::of<double>(), Order::C, {Device("cpu")});
  EXPECT_THAT(doubles.layout().strides(), ElementsAre(16, 8));
  EXPECT_THAT(values_of<double>(doubles), ElementsAre(0, 255, 2, 4));
  EXPECT_THROW(matrix_.astype(DType("float8_e3m4")), TypeError);
}

TEST_P(Converting, CheckpointEntries) {
  const std::filesystem::path path =
      ::testing::TempDir() + "converting-" + std::to_string(getpid());
  save(path, Tree::Dict{{"w", matrix_}}, {.durable = false});
  const Checkpoint::Entry entry = open(path).at("w");
  std::filesystem::remove(path);
  EXPECT_THAT(values_of<std::uint8_t>(entry.read(bytes_)), ElementsAre(0, 2, 255, 4));

  const Array dst = Array::zeros({2, 2}, bytes_, {device_});
  EXPECT_THROW(entry.read_into(dst), TypeError);
  entry.read_into(dst, Casting::Unsafe);
  EXPECT_THAT(values_of<std::uint8_t>(dst), ElementsAre(0, 2, 255, 4));
}

INSTANTIATE_TEST_SUITE_P(Devices, Converting, ::testing::ValuesIn(kDeviceSpecs));

std::vector<Conversion> all_conversions() {
  std::vector<NumberFormat> formats;
  for (std::size_t type = 0; type < detail::kNumberTypeCount; ++type) {
    formats.push_back(
        {static_cast<detail::NumberType>(type), detail::kNumberTraits[type].size, false});
    if (formats.back().size > 1)
      formats.push_back({formats.back().type, formats.back().size, true});
  }
  std::vector<Conversion> conversions;
  for (const NumberFormat& dst : formats) {
    for (const NumberFormat& src : formats) {
      if (dst.type != src.type) conversions.push_back({dst, src});
    }
  }
  return conversions;
}

TEST(Conversions, HaveDifferentDescriptions) {
  std::set<std::string> descriptions;
  for (const Conversion& each : all_conversions()) descriptions.insert(describe(each));
  EXPECT_EQ(descriptions.size(), all_conversions().size());
  EXPECT_TRUE(descriptions.contains("uint8 to bfloat16"));
}

std::byte* start_of(Bytes& bytes) { return reinterpret_cast<std::byte*>(bytes.data()); }

/// Compares a run with its elements converted one at a time. The source ends where its allocation
/// does, so that a sanitizer sees a read past it.
void check_run(const Conversion& conversion, const detail::hostcopy::Kernels& kernels,
               std::int64_t count, std::int64_t offset) {
  const Converter converter(conversion, kernels);
  Bytes src = pattern(offset + (count * conversion.src.size), 1);
  // Without this bit, no wide float is a NaN, whose payload might depend on its position.
  for (std::uint8_t& byte : src) byte &= 0xbf;
  const Bytes before = pattern(offset + (count * conversion.dst.size) + 64, 2);
  Bytes expected = before;
  for (std::int64_t i = 0; i < count; ++i) {
    converter.convert(start_of(expected) + offset + (i * conversion.dst.size),
                      start_of(src) + offset + (i * conversion.src.size), 1);
  }
  ASSERT_TRUE(std::equal(before.begin(), before.begin() + offset, expected.begin()));
  ASSERT_TRUE(std::equal(before.end() - 64, before.end(), expected.end() - 64));
  for (const auto method : {&Converter::convert, &Converter::stream}) {
    Bytes dst = before;
    (converter.*method)(start_of(dst) + offset, start_of(src) + offset, count);
    ASSERT_TRUE(dst == expected) << describe(conversion) << ", " << kernels.name << ", " << count
                                 << " elements at " << offset;
  }
}

TEST(HostConverter, WritesOnlyItsElementsAtAnyLengthAndAlignment) {
  constexpr std::array kCounts{0, 1, 7, 16, 31, 33, 64, 255, 257, 600};
  std::size_t turn = 0;
  for (const detail::hostcopy::Kernels* kernels : detail::hostcopy::available_kernels()) {
    for (const Conversion& conversion : all_conversions()) {
      const bool is_swapped = conversion.dst.swapped || conversion.src.swapped;
      for (std::size_t i = 0; i < (is_swapped ? 1 : kCounts.size()); ++i, ++turn) {
        const auto step = static_cast<std::int64_t>(turn % 7);
        ASSERT_NO_FATAL_FAILURE(check_run(conversion, *kernels, kCounts.at(turn % kCounts.size()),
                                          turn % 3 == 0 ? step : step * conversion.dst.size));
      }
    }
    const auto pixels = detail::find_conversion(DType("float32"), DType("uint8"), Casting::Safe);
    check_run(pixels.value(), *kernels, 70'001, 4);  // Long enough to be read in several parts.
  }
}

TEST(HostConverter, IgnoresTheThreadsRoundingMode) {
  std::vector<double> source(100, 1 + 0x1p-40);
  std::vector<float> tiny(100, 0x1p-26F);
  std::fesetround(FE_UPWARD);
  const Placement cpu{Device("cpu")};
  const Array floats = to_device(Array::wrap(std::span(source)), DType("float32"), Order::C, cpu);
  const Array halves = to_device(Array::wrap(std::span(tiny)), DType("float16"), Order::C, cpu);
  const int mode = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(mode, FE_UPWARD);
  EXPECT_THAT(values_of<float>(floats), ::testing::Each(1));
  EXPECT_THAT(values_of<std::uint16_t>(halves.view(DType("uint16"))), ::testing::Each(0));
}

}  // namespace
}  // namespace devferry::testing
