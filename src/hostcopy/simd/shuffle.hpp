#pragma once

#include <cstddef>
#include <cstdint>

#include "hostcopy/simd/kernels.hpp"
#include "hostcopy/simd/vector.hpp"

namespace devferry::detail::hostcopy::simd {

/// With the number of windows fixed, their indices and offsets stay in registers. Wider vectors
/// would not help: the loop is bound by its loads, which are one lane each either way.
template <class Isa, int Count>
void shuffle_lanes(std::byte* dst, const std::byte* src, const Window* windows, const Sweep* sweeps,
                   std::int64_t sweep_count) {
  Lane indices[Count];
  std::int64_t offsets[Count];
#pragma GCC unroll 16
  for (int w = 0; w < Count; ++w) {
    indices[w] = windows[w].indices;
    offsets[w] = windows[w].offset;
  }
  for (std::int64_t s = 0; s < sweep_count; ++s) {
    const Sweep sweep = sweeps[s];
#pragma GCC unroll 2
    for (std::int64_t i = 0; i < sweep.count; ++i) {
      const std::byte* const from = src + sweep.first.src + (i * sweep.step.src);
      Lane lane = {};
#pragma GCC unroll 16
      for (int w = 0; w < Count; ++w)
        lane |= Isa::lookup(load<Lane>(from + offsets[w]), indices[w]);
      store(dst + sweep.first.dst + (i * sweep.step.dst), lane);
    }
  }
}

template <class Isa, int Count = 1>
void shuffle(std::byte* dst, const std::byte* src, const Window* windows, std::int64_t window_count,
             const Sweep* sweeps, std::int64_t sweep_count) {
  if (window_count == Count) {
    shuffle_lanes<Isa, Count>(dst, src, windows, sweeps, sweep_count);
  } else if constexpr (Count < kLaneBytes) {
    shuffle<Isa, Count + 1>(dst, src, windows, window_count, sweeps, sweep_count);
  }
}

}  // namespace devferry::detail::hostcopy::simd
