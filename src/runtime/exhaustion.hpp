#pragma once

#include <optional>

#include "devferry/error.hpp"

namespace devferry::detail {

/// What `allocate` returns, or `nullopt` if it runs out of memory.
template <class Allocate>
auto unless_exhausted(const Allocate& allocate) -> std::optional<decltype(allocate())> {
  try {
    return allocate();
  } catch (const OutOfMemoryError&) {
    return std::nullopt;
  }
}

}  // namespace devferry::detail
