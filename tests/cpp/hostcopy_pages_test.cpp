#include <gtest/gtest.h>

#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "devferry/error.hpp"
#include "hostcopy/pages.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail::hostcopy {
namespace {

TEST(HostPages, BlocksAreAlignedAndWritableToTheEnd) {
  for (const std::int64_t nbytes : {std::int64_t{1}, 100 * kKiB, (5 * kMiB) + 1}) {
    const HostBlock block = allocate_host(nbytes);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block.bytes.get()) % kHostAlignment, 0U);
    std::memset(block.bytes.get(), 1, static_cast<std::size_t>(nbytes));
  }
}

TEST(HostPages, LargeBlocksComeZeroedAndStartOnAHugePage) {
  const std::vector<std::byte> zeros(5 * kMiB);
  const HostBlock block = allocate_host(std::ssize(zeros));
  EXPECT_TRUE(block.zeroed);
  EXPECT_EQ(std::memcmp(block.bytes.get(), zeros.data(), zeros.size()), 0);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block.bytes.get()) % (2 * kMiB), 0U);
}

TEST(HostPages, ImpossibleSizesThrow) {
  EXPECT_THROW(allocate_host(std::int64_t{1} << 60), OutOfMemoryError);
  EXPECT_THROW(allocate_host(std::numeric_limits<std::int64_t>::max()), OutOfMemoryError);
}

}  // namespace
}  // namespace devferry::detail::hostcopy
