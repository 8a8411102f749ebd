#include "hostcopy/pages.hpp"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <limits>

#include "devferry/error.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry::detail::hostcopy {
namespace {

constexpr std::int64_t kHugePage = 2 * kMiB;

/// Below two huge pages, memory that `malloc` reuses is faster than fresh pages of any size.
constexpr std::int64_t kMinHugeBytes = 2 * kHugePage;

/// A multiple of every base page size in use, so that a mapping can be trimmed to it.
constexpr std::int64_t kMappingUnit = 64 * kKiB;

[[noreturn]] void fail_allocation(std::int64_t nbytes) {
  fail<OutOfMemoryError>("cannot allocate ", nbytes, " bytes of host memory");
}

std::int64_t bytes_to_huge_page(const std::byte* address) {
  return static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(address) % kHugePage);
}

void unmap(std::byte* address, std::int64_t nbytes) {
  if (nbytes > 0) munmap(address, static_cast<std::size_t>(nbytes));
}

/// Maps one huge page more than needed, then trims the mapping so that it starts on a huge page
/// boundary.
HostBlock map_huge_pages(std::int64_t nbytes) {
  const std::int64_t length = round_up(nbytes, kMappingUnit);
  void* mapping = mmap(nullptr, static_cast<std::size_t>(length + kHugePage),
                       PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) fail_allocation(nbytes);

  auto* first = static_cast<std::byte*>(mapping);
  const std::int64_t padding_before = bytes_to_huge_page(first);
  std::byte* start = first + padding_before;
  unmap(first, padding_before);
  unmap(start + length, kHugePage - padding_before);
  prefer_huge_pages(start, length);
  return {{start, [length](std::byte* address) { unmap(address, length); }}, true};
}

}  // namespace

HostBlock allocate_host(std::int64_t nbytes) {
  if (nbytes > std::numeric_limits<std::int64_t>::max() - (2 * kHugePage)) fail_allocation(nbytes);
  if (nbytes >= kMinHugeBytes) return map_huge_pages(nbytes);

  void* block = std::aligned_alloc(kHostAlignment,
                                   static_cast<std::size_t>(round_up(nbytes, kHostAlignment)));
  if (block == nullptr) fail_allocation(nbytes);
  return {{static_cast<std::byte*>(block), [](std::byte* address) { std::free(address); }}, false};
}

void prefer_huge_pages(std::byte* address, std::int64_t nbytes) {
  if (nbytes < kMinHugeBytes) return;
  const std::int64_t padding_before = bytes_to_huge_page(address);
  const std::int64_t length = (nbytes - padding_before) / kHugePage * kHugePage;
  // This is only advice: a kernel without huge pages refuses it, and the memory works as before.
  madvise(address + padding_before, static_cast<std::size_t>(length), MADV_HUGEPAGE);
}

void prefault(std::byte* address, std::int64_t nbytes) {
  // MADV_POPULATE_WRITE, which older headers lack. Before Linux 5.14 the pages fault as usual.
  constexpr int kPopulateWrite = 23;
  madvise(address, static_cast<std::size_t>(nbytes), kPopulateWrite);
}

// The futex call makes the kernel do an atomic `word |= 0`. If the page is not writable, the call
// fails with `EFAULT`, where a direct write would raise a signal.
bool is_writable(void* address) {
  const std::uintptr_t word = reinterpret_cast<std::uintptr_t>(address) & ~std::uintptr_t{3};
  std::uint32_t unused = 0;
  return syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, nullptr, word,
                 FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0)) >= 0 ||
         errno != EFAULT;
}

}  // namespace devferry::detail::hostcopy
