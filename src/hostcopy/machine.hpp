#pragma once

#include <cstdint>
#include <vector>

#include "hostcopy/simd/kernels.hpp"

namespace devferry::detail::hostcopy {

/// The properties of the host that affect how a copy is done. Tests shrink the sizes to reach every
/// code path with little data.
struct Machine {
  const Kernels* kernels = nullptr;
  std::int64_t tile_bytes = 0;        ///< The target size of one tile.
  std::int64_t block_bytes = 0;       ///< The most tiles that are prefetched together, in bytes.
  std::int64_t min_stream_bytes = 0;  ///< Smaller tiled copies leave their result in the cache.
  std::int64_t max_stream_piece = 0;  ///< The most of a long run that a kernel streams at once.
  std::int64_t task_bytes = 0;        ///< The smallest amount of tiled work that is worth a thread.
};

/// Detected on first use. Throws `std::invalid_argument` for a bad `DEVFERRY_SIMD`.
const Machine& this_machine();

/// The kernels that this CPU can run, best first.
std::vector<const Kernels*> available_kernels();

/// The kernels for a given value of `DEVFERRY_SIMD`, which may be null.
const Kernels& choose_kernels(const char* setting);

}  // namespace devferry::detail::hostcopy
