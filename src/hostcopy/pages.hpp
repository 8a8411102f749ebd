#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace devferry::detail::hostcopy {

inline constexpr std::int64_t kHostAlignment = 64;

struct HostBlock {
  std::shared_ptr<std::byte> bytes;
  bool zeroed = false;  ///< It came straight from the kernel, so it needs no clearing.
};

/// `nbytes > 0` of host memory, aligned to `kHostAlignment`, and on huge pages when it is large.
/// Throws `OutOfMemoryError`.
HostBlock allocate_host(std::int64_t nbytes);

/// Asks the kernel to use huge pages for a large block that was allocated elsewhere and has not
/// been touched yet.
void prefer_huge_pages(std::byte* address, std::int64_t nbytes);

/// Maps whole pages for writing in one call, which is faster than a fault for each.
void prefault(std::byte* address, std::int64_t nbytes);

/// Whether the process may write to the page that holds `address`. This changes no value, but
/// counts as a write: it makes the page of a mapped file dirty.
bool is_writable(void* address);

}  // namespace devferry::detail::hostcopy
