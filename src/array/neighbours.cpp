#include "array/neighbours.hpp"

#include <algorithm>
#include <utility>

#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

/// The cost of starting a transfer, as roughly the bytes that a device could move in that time.
constexpr std::int64_t kTransferCost = 32 * kKiB;

std::uintptr_t allocation_of(const PreparedCopy* copy) {
  const Access& read = copy->read();
  if (read.space != nullptr) return reinterpret_cast<std::uintptr_t>(read.space);
  const std::shared_ptr<Memory> whole = read.memory->whole.lock();
  return reinterpret_cast<std::uintptr_t>(whole ? whole.get() : read.memory.get());
}

}  // namespace

bool Neighbours::is_worth_one_transfer() const {
  std::int64_t separate_cost = 0;
  for (const PreparedCopy* copy : copies) {
    separate_cost += copy->only_plan()->src_bytes() + kTransferCost;
  }
  return nbytes <= separate_cost;
}

std::vector<Neighbours> find_neighbours(const std::vector<const PreparedCopy*>& downloads,
                                        std::int64_t max_bytes) {
  std::vector<std::pair<std::uintptr_t, const PreparedCopy*>> located;
  located.reserve(downloads.size());
  for (const PreparedCopy* copy : downloads) located.emplace_back(allocation_of(copy), copy);
  std::ranges::sort(located, {}, [](const auto& one) {
    return std::pair(one.first, one.second->read().range.begin);
  });

  std::vector<Neighbours> groups;
  std::uintptr_t last_allocation = 0;
  ByteRange span;
  for (const auto& [allocation, copy] : located) {
    const ByteRange next = copy->read().range;
    if (std::exchange(last_allocation, allocation) != allocation ||
        next.begin - span.end > kTransferCost ||
        std::max(span.end, next.end) - span.begin > max_bytes) {
      groups.emplace_back();
      span = next;
    }
    span.end = std::max(span.end, next.end);
    groups.back().copies.push_back(copy);
    groups.back().nbytes = span.size();
  }
  return groups;
}

}  // namespace devferry::detail
