#include <gmock/gmock.h>

#include <array>
#include <cstdlib>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernel/signature.hpp"
#include "support/crc32c.hpp"
#include "support/sha256.hpp"
#include "test_devices.hpp"

namespace devferry::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr const char* kReverseBlocks = R"(
DV_KERNEL void reverse(DV_ARRAY(int, 1, values), int add) {
  DV_SHARED int block[4];
  block[DV_THREAD_IDX(0)] = DV_AT1(values, DV_GRID(0));
  DV_BARRIER();
  DV_AT1(values, DV_GRID(0)) = block[3 - DV_THREAD_IDX(0)] + add;
})";

Kernel reverse_blocks(const std::string& add = "add") {
  return {
      kReverseBlocks, "reverse", "void(int32[:], int32)", {.compiler_options = {"-Dadd=" + add}}};
}

std::vector<int> reversed_on(const Kernel& kernel, const Device& device) {
  std::vector<int> values(8);
  std::iota(values.begin(), values.end(), 0);
  const Array host = Array::wrap(std::span(values));
  kernel.launch({.grid = {2}, .block = {4}, .device = device},
                {Kernel::Argument::from_host(host), 10});
  return values;
}

const std::vector<int> kReversed = {13, 12, 11, 10, 17, 16, 15, 14};

/// Runs without a disk cache, so that only what a kernel carries can be loaded.
class Kernels : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { setenv("DEVFERRY_CACHE_DIR", "/dev/null/none", 1); }
};

TEST_P(Kernels, RunOnViewsAndTravelWithTheirBinaries) {
  const Device device(GetParam());
  const Kernel kernel = reverse_blocks();
  EXPECT_EQ(reversed_on(kernel, device), kReversed);
  EXPECT_EQ(kernel.cache_info().compiled, 1);

  const Kernel received = Kernel::deserialize(kernel.serialize());
  std::vector<int> values = {0, 1, 2, 3, 4, 5, 6, 7};
  const Array host = Array::wrap(std::span(values));
  const Array array = to_device(host, {device});
  const Queue queue(device);
  received.launch({.block = {4}, .queue = queue}, {array.index({Slice{{}, {}, -2}}), 100});
  copy(host, array);
  EXPECT_THAT(values, ElementsAre(0, 107, 2, 105, 4, 103, 6, 101));
  EXPECT_EQ(received.cache_info().compiled, 0);
  EXPECT_EQ(received.cache_info().loaded, 1);
}

INSTANTIATE_TEST_SUITE_P(Devices, Kernels, ::testing::ValuesIn(kDeviceSpecs));

class HostKernels : public Kernels {};

TEST_F(HostKernels, TakeTheSpecializationThatFitsBest) {
  const Kernel kernel("DV_KERNEL void set(double* out, int x) { *out = x; }", "set",
                      "void(f8*, i4)");
  kernel.specialize("DV_KERNEL void set(double* out, double x) { *out = -x; }", "set",
                    "void(f8*, f8)");
  std::array<double, 1> out = {0};
  kernel.launch({}, {Array::wrap(std::span(out)), std::uint8_t{3}});
  EXPECT_EQ(out[0], 3);
  kernel.launch({}, {Array::wrap(std::span(out)), 3.0F});
  EXPECT_EQ(out[0], -3);
  EXPECT_THROW(kernel.launch({}, {Array::wrap(std::span(out)), std::complex<float>(1, 1)}),
               TypeError);
  EXPECT_THROW(kernel.launch({.block = {0}}, {Array::wrap(std::span(out)), 1}),
               std::invalid_argument);
}

TEST_F(HostKernels, PreferTheSpecializationThatHoldsTheNumber) {
  const Kernel kernel("DV_KERNEL void set(long* out, dv_i8 x) { *out = x; }", "set",
                      "void(i8*, i1)");
  std::array<std::int64_t, 1> out = {0};
  EXPECT_THROW(kernel.launch({}, {Array::wrap(std::span(out)), 300}), std::invalid_argument);
  kernel.specialize("DV_KERNEL void set(long* out, short x) { *out = x; }", "set", "void(i8*, i2)");
  kernel.launch({}, {Array::wrap(std::span(out)), 300});
  EXPECT_EQ(out[0], 300);
}

TEST_F(HostKernels, ThreadsMayEndWhileOthersWaitAtABarrier) {
  const Kernel kernel(R"(
    DV_KERNEL void count(int* counts) {
      for (int pass = 0; pass < DV_THREAD_IDX(0); ++pass) {
        dv_atomic_add_i32_global(counts + pass, 1);
        DV_BARRIER();
      }
    })",
                      "count", "void(i4*)");
  std::array<int, 3> counts = {};
  kernel.launch({.grid = {5}, .block = {4, 256}}, {Array::wrap(std::span(counts))});
  EXPECT_THAT(counts, ElementsAre(3 * 1280, 2 * 1280, 1280));
}

TEST_F(HostKernels, AStaleBinaryIsRebuilt) {
  const Kernel kernel = reverse_blocks("one");
  ASSERT_EQ(reversed_on(kernel, Device("cpu")), kReversed);

  // Changes an option, as if another version had built the binary, and mends the checksum.
  std::string bytes = kernel.serialize();
  bytes.replace(bytes.find("-Dadd=one"), 9, "-Dadd=two");
  constexpr std::size_t kIndexStart = 24;
  std::uint64_t length = 0;
  bytes.copy(reinterpret_cast<char*>(&length), sizeof length, kIndexStart - sizeof length);
  const std::uint32_t checksum = detail::crc32c(bytes.substr(kIndexStart, length));
  bytes.replace(kIndexStart + length, 4, reinterpret_cast<const char*>(&checksum), 4);

  const Kernel received = Kernel::deserialize(bytes);
  EXPECT_EQ(reversed_on(received, Device("cpu")), kReversed);
  EXPECT_EQ(received.cache_info().compiled, 1);
}

TEST_F(HostKernels, ABackEndBringsItsOwnLanguage) {
  const auto written_in = [](const char* language) {
    return Kernel(kReverseBlocks, "reverse", "void(int32[:], int32)", {.language = language});
  };
  EXPECT_EQ(reversed_on(written_in("delayed"), Device("delayed:0")), kReversed);
  EXPECT_THAT([&] { reversed_on(written_in("delayed"), Device("cpu")); },
              ThrowsMessage<CompileError>(HasSubstr("the language 'delayed'")));
  EXPECT_THAT([&] { written_in("metal"); }, ThrowsMessage<std::invalid_argument>(
                                                HasSubstr("'opencl' or 'delayed', not 'metal'")));
}

TEST(StoredKernel, AnyDamageIsRefused) {
  const std::string bytes = reverse_blocks().serialize();
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    std::string flipped = bytes;
    flipped[i] ^= 0x40;
    EXPECT_THROW(Kernel::deserialize(flipped), FormatError) << i;
    EXPECT_THROW(Kernel::deserialize(bytes.substr(0, i)), FormatError) << i;
  }
  EXPECT_THROW(Kernel::deserialize(bytes + 'x'), FormatError);
}

TEST(Signature, ReadsNumbasNotation) {
  const auto canonical = [](const char* text) { return to_string(detail::Signature::parse(text)); };
  EXPECT_EQ(canonical("void(intp[:])"), "void(int64[:])");
  EXPECT_EQ(canonical(" f8 ( f4[::1,:], b1, c16[:,::1], )"),
            "float64(float32[::1, :], bool, complex128[:, ::1])");
  EXPECT_EQ(canonical("(const bfloat16*, out u1[()])"), "void(const bfloat16*, out uint8[()])");
  for (const char* text :
       {"tuple(float16, bfloat16)(none, tuple(), enum Color(value=int64))",
        "void(tuple Point(x=int8, y=tuple(const apart uint8[:])), unshifted bool[::1])",
        "void({'a': int16 at 0, 'b': U3[2] at 4} in 28 bytes[:, ::1])"}) {
    EXPECT_EQ(canonical(text), text);
  }
  EXPECT_EQ(detail::Signature::parse("(tuple(f4, f4), none, f4)").argument_number(2), 3);
  for (const char* text :
       {"(tuple(f4)", "(enum(f4))", "({'a': f4 at 0} in 4 bytes)", "({'a': int8 at 4} in 4 bytes)",
        "({'a': {'b': int8 at 0} in 1 bytes[9999999999] at 0} in 9999999999 bytes)", "", "void",
        "void(", "void(f4[])", "void(f4[::2])", "void(f4) x", "void(f4[::1, ::1])",
        "void(float8_e5m2)", "void(,)"}) {
    EXPECT_THAT([&] { canonical(text); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("expected")))
        << text;
  }
}

std::uint32_t crc32c_bit_by_bit(std::span<const std::uint8_t> bytes) {
  std::uint32_t state = ~0U;
  for (const std::uint8_t byte : bytes) {
    state ^= byte;
    for (int bit = 0; bit < 8; ++bit) state = (state >> 1) ^ ((state & 1) * 0x82F63B78);
  }
  return ~state;
}

TEST(Crc32c, MatchesItsDefinitionAtEveryLengthAndAlignment) {
  EXPECT_EQ(detail::crc32c("123456789"), 0xE3069283);
  const Bytes data = pattern(10000, 1);
  for (std::size_t size = 0; size < 9900; size += size < 20 ? 1 : 383) {
    const auto piece = std::span(data).subspan(size % 7, size);
    const auto bytes = std::as_bytes(piece);
    const std::uint32_t expected = crc32c_bit_by_bit(piece);
    EXPECT_EQ(detail::crc32c(bytes), expected) << size;
    EXPECT_EQ(detail::crc32c_portable(bytes), expected) << size;
    EXPECT_EQ(detail::crc32c(bytes.subspan(size / 3), detail::crc32c(bytes.first(size / 3))),
              expected);
  }
}

TEST(Sha256, MatchesThePublishedExamples) {
  EXPECT_EQ(detail::sha256("abc"),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(detail::sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
}

}  // namespace
}  // namespace devferry::testing
