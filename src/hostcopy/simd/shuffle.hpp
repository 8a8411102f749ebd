#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hostcopy/simd/kernels.hpp"
#include "hostcopy/simd/vector.hpp"

namespace devferry::detail::hostcopy::simd {

/// The vector that one set of windows builds: a lane, unless `lookup` works on a whole line.
template <class Isa>
using Shuffled =
    std::conditional_t<sizeof(typename Isa::Vector) == kLineBytes, typename Isa::Vector, Lane>;

/// Builds vectors from `Count` windows, whose indices and offsets stay in registers. A `Count` of
/// zero stands for any number, which stay in memory. A `Vector` that is wider than `Shuffled` holds
/// two lanes that are built alike.
template <class Isa, class Vector, int Count>
class Shuffler {
 public:
  Shuffler(const Window* windows, std::int64_t count) : windows_(windows), count_(count) {
#pragma GCC unroll 8
    for (int w = 0; w < Count; ++w) {
      indices_[w] = indices_of(windows[w]);
      offsets_[w] = windows[w].offset;
    }
  }

  /// `load_window` gives the bytes at an offset.
  template <class Load>
  [[gnu::always_inline]] Vector build(Load load_window) const {
    Vector vector = {};
    if constexpr (Count == 0) {
#pragma GCC unroll 2
      for (std::int64_t w = 0; w < count_; ++w) {
        vector |= Isa::lookup(load_window(windows_[w].offset), indices_of(windows_[w]));
      }
    }
#pragma GCC unroll 8
    for (int w = 0; w < Count; ++w) vector |= Isa::lookup(load_window(offsets_[w]), indices_[w]);
    return vector;
  }

 private:
  static Vector indices_of(const Window& window) {
    const auto indices = load<Shuffled<Isa>>(reinterpret_cast<const std::byte*>(window.indices));
    if constexpr (sizeof(Vector) == sizeof indices) {
      return indices;
    } else {
      return Isa::join(indices, indices);
    }
  }

  const Window* windows_;
  std::int64_t count_;
  Vector indices_[Count + 1];
  std::int64_t offsets_[Count + 1];
};

/// Builds two lanes at a time. Returns the number of lanes built.
template <class Isa, int Count>
[[gnu::always_inline]] inline std::int64_t shuffle_pairs(
    std::byte* dst, const std::byte* src,
    const Shuffler<Isa, typename Isa::Vector, Count>& shuffler, Offsets step, std::int64_t count) {
  using Vector = typename Isa::Vector;
  const std::int64_t pairs = count / 2;
  for (std::int64_t i = 0; i < pairs; ++i, dst += 2 * step.dst, src += 2 * step.src) {
    const Vector pair =
        step.src == kLaneBytes
            ? shuffler.build([&](std::int64_t offset) { return load<Vector>(src + offset); })
            : shuffler.build([&](std::int64_t offset) {
                return Isa::join(load<Lane>(src + offset), load<Lane>(src + step.src + offset));
              });
    if (step.dst == kLaneBytes) {
      store(dst, pair);
    } else {
      store(dst, lane_of<0>(pair));
      store(dst + step.dst, lane_of<1>(pair));
    }
  }
  return 2 * pairs;
}

template <class Isa, int Count>
[[gnu::noinline]] void shuffle_sweeps(std::byte* dst, const std::byte* src, const Window* windows,
                                      std::int64_t window_count, const Sweep* sweeps,
                                      std::int64_t sweep_count) {
  using Vector = typename Isa::Vector;
  const Shuffler<Isa, Shuffled<Isa>, Count> shuffler(windows, window_count);
  for (std::int64_t s = 0; s < sweep_count; ++s) {
    const auto [first, step, count] = sweeps[s];
    std::int64_t i = 0;
    if constexpr (sizeof(Vector) > sizeof(Shuffled<Isa>)) {
      i = shuffle_pairs<Isa, Count>(dst + first.dst, src + first.src, {windows, window_count}, step,
                                    count);
    }
    for (; i < count; ++i) {
      const std::byte* const from = src + first.src + (i * step.src);
      store(dst + first.dst + (i * step.dst), shuffler.build([&](std::int64_t offset) {
        return load<Shuffled<Isa>>(from + offset);
      }));
    }
  }
}

template <class Isa, int Count = kMaxHeldWindows>
void shuffle(std::byte* dst, const std::byte* src, const Window* windows, std::int64_t window_count,
             const Sweep* sweeps, std::int64_t sweep_count) {
  if (Count == 0 || window_count == Count) {
    shuffle_sweeps<Isa, Count>(dst, src, windows, window_count, sweeps, sweep_count);
  } else if constexpr (Count > 0) {
    shuffle<Isa, Count - 1>(dst, src, windows, window_count, sweeps, sweep_count);
  }
}

}  // namespace devferry::detail::hostcopy::simd
