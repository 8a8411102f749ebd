#pragma once

// A shared segment that is opened both for writing and read-only lies at two addresses. Overlap,
// ordering and packing compare addresses, so they count those of the later mapping as the
// earlier's.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace devferry::detail {

/// What is special about a mapping.
struct Mirror {
  std::int64_t shift = 0;  ///< Turns an address into the one under which its byte is compared.
  bool readonly = false;
};

/// Lists a mapping until the result is released.
std::shared_ptr<const void> list_mirror(const std::byte* start, std::int64_t nbytes, Mirror mirror);

inline std::atomic<bool> is_any_mirror_listed = false;
Mirror find_mirror(const std::byte* address);

/// Costs one atomic load in a process that has opened nothing read-only.
inline Mirror mirror_at(const std::byte* address) {
  return is_any_mirror_listed.load() ? find_mirror(address) : Mirror{};
}

}  // namespace devferry::detail
