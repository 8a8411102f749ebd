#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "hostcopy/simd/kernels.hpp"
#include "hostcopy/simd/lines.hpp"
#include "hostcopy/simd/vector.hpp"

namespace devferry::detail::hostcopy::simd {

/// More windows than this do not fit in the registers, and gain nothing from wider vectors.
inline constexpr int kMaxWideWindows = 8;

/// With the number of windows fixed, their indices and offsets stay in registers.
template <class Isa, class Vector, int Count>
class Shuffler {
 public:
  explicit Shuffler(const Window* windows) {
#pragma GCC unroll 16
    for (int w = 0; w < Count; ++w) {
      if constexpr (sizeof(Vector) == kLaneBytes) {
        indices_[w] = windows[w].indices;
      } else {
        indices_[w] = Isa::join(windows[w].indices, windows[w].indices);
      }
      offsets_[w] = windows[w].offset;
    }
  }

  /// `load_window` gives the bytes at an offset.
  template <class Load>
  [[gnu::always_inline]] Vector build(Load load_window) const {
    Vector vector = {};
#pragma GCC unroll 16
    for (int w = 0; w < Count; ++w) vector |= Isa::lookup(load_window(offsets_[w]), indices_[w]);
    return vector;
  }

 private:
  Vector indices_[Count];
  std::int64_t offsets_[Count];
};

/// Builds two lanes at a time if they are adjacent in the source or the destination. Returns the
/// number of lanes built.
template <class Isa, int Count>
std::int64_t shuffle_pairs(std::byte* dst, const std::byte* src, const Window* windows,
                           Offsets step, std::int64_t count, std::int64_t prefetch_distance) {
  using Vector = typename Isa::Vector;
  constexpr std::make_index_sequence<kLaneBytes> kLane;
  const Shuffler<Isa, Vector, Count> shuffler(windows);
  const std::int64_t pairs = count / 2;
  if (step.src == kLaneBytes) {
#pragma GCC unroll 2
    for (std::int64_t i = 0; i < pairs; ++i, dst += 2 * step.dst, src += 2 * kLaneBytes) {
      const Vector pair =
          shuffler.build([&](std::int64_t offset) { return load<Vector>(src + offset); });
      store(dst, pick_lanes<0>(pair, pair, kLane));
      store(dst + step.dst, pick_lanes<1>(pair, pair, kLane));
    }
    return 2 * pairs;
  }
  if (step.dst != kLaneBytes) return 0;
#pragma GCC unroll 2
  for (std::int64_t i = 0; i < pairs; ++i, dst += 2 * kLaneBytes, src += 2 * step.src) {
    prefetch_source(src + prefetch_distance);
    // With more windows than this, the second lane is likely to lie in another line.
    if constexpr (Count > 2) prefetch_source(src + step.src + prefetch_distance);
    store(dst, shuffler.build([&](std::int64_t offset) {
      return Isa::join(load<Lane>(src + offset), load<Lane>(src + step.src + offset));
    }));
  }
  return 2 * pairs;
}

template <class Isa, int Count>
void shuffle_lanes(std::byte* dst, const std::byte* src, const Window* windows, const Sweep* sweeps,
                   std::int64_t sweep_count, std::int64_t prefetch_distance) {
  const Shuffler<Isa, Lane, Count> shuffler(windows);
  for (std::int64_t s = 0; s < sweep_count; ++s) {
    const auto [first, step, count] = sweeps[s];
    std::int64_t i = 0;
    if constexpr (sizeof(typename Isa::Vector) > kLaneBytes && Count <= kMaxWideWindows) {
      i = shuffle_pairs<Isa, Count>(dst + first.dst, src + first.src, windows, step, count,
                                    prefetch_distance);
    }
    for (; i < count; ++i) {
      const std::byte* const from = src + first.src + (i * step.src);
      store(dst + first.dst + (i * step.dst),
            shuffler.build([&](std::int64_t offset) { return load<Lane>(from + offset); }));
    }
  }
}

template <class Isa, int Count = 1>
void shuffle(std::byte* dst, const std::byte* src, const Window* windows, std::int64_t window_count,
             const Sweep* sweeps, std::int64_t sweep_count, std::int64_t prefetch_distance) {
  if (window_count == Count) {
    shuffle_lanes<Isa, Count>(dst, src, windows, sweeps, sweep_count, prefetch_distance);
  } else if constexpr (Count < kLaneBytes) {
    shuffle<Isa, Count + 1>(dst, src, windows, window_count, sweeps, sweep_count,
                            prefetch_distance);
  }
}

}  // namespace devferry::detail::hostcopy::simd
