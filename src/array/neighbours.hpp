#pragma once

#include <cstdint>
#include <vector>

#include "array/prepared_copy.hpp"

namespace devferry::detail {

/// Downloads whose sources lie close together in one allocation, in order of their first byte. One
/// transfer can take them and the gaps between them, which are safe to read.
struct Neighbours {
  std::vector<const PreparedCopy*> copies;
  std::int64_t nbytes = 0;

  /// Whether that transfer is cheaper than running the copies one by one.
  bool is_worth_one_transfer() const;
};

/// Divides downloads from one device into groups. Only a single copy may exceed `max_bytes`.
std::vector<Neighbours> find_neighbours(const std::vector<const PreparedCopy*>& downloads,
                                        std::int64_t max_bytes);

}  // namespace devferry::detail
