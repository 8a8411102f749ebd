#pragma once

#include <memory>
#include <utility>

namespace devferry::detail {

/// Returns a pointer that keeps both objects alive, and releases `first` before `second`. Either
/// may be null.
inline std::shared_ptr<const void> keep_both(std::shared_ptr<const void> first,
                                             std::shared_ptr<const void> second) {
  if (!first) return second;
  if (!second) return first;
  using Both = std::pair<std::shared_ptr<const void>, std::shared_ptr<const void>>;
  return std::make_shared<Both>(std::move(second), std::move(first));
}

}  // namespace devferry::detail
