#include "hostcopy/loops.hpp"

#include <algorithm>
#include <cstring>

namespace devferry::detail::hostcopy {
namespace {

/// A run of exactly `Size` bytes.
template <std::int64_t Size>
struct OneMove {
  static void copy(std::byte* dst, const std::byte* src, std::int64_t /*run*/) {
    std::memcpy(dst, src, Size);
  }
};

/// A run of `Size` to `2 * Size` bytes, as two moves that overlap.
template <std::int64_t Size>
struct TwoMoves {
  static void copy(std::byte* dst, const std::byte* src, std::int64_t run) {
    std::memcpy(dst, src, Size);
    std::memcpy(dst + run - Size, src + run - Size, Size);
  }
};

struct LibraryCall {
  static void copy(std::byte* dst, const std::byte* src, std::int64_t run) {
    std::memcpy(dst, src, static_cast<std::size_t>(run));
  }
};

/// Filling by doubling costs one library call per step, which is worthwhile from about this many
/// repeats.
constexpr std::int64_t kMinRepeats = 64;

bool repeats_one_run(const Axis& axis, std::int64_t run) {
  return axis.src_stride == 0 && axis.dst_stride == run && axis.extent >= kMinRepeats;
}

/// Fills `nbytes` with copies of one run, by repeatedly doubling the part that is already filled.
void repeat(std::byte* dst, const std::byte* src, std::int64_t run, std::int64_t nbytes) {
  if (run == 1) {
    std::memset(dst, std::to_integer<int>(*src), static_cast<std::size_t>(nbytes));
    return;
  }
  LibraryCall::copy(dst, src, run);
  for (std::int64_t done = run; done < nbytes; done *= 2) {
    LibraryCall::copy(dst + done, dst, std::min(done, nbytes - done));
  }
}

/// The axes are passed by value, so that the compiler knows that the stores cannot change them.
template <class Move>
void copy_plane(std::byte* dst, const std::byte* src, std::int64_t run, Axis outer, Axis inner) {
  for (std::int64_t i = 0; i < outer.extent; ++i) {
    std::byte* const to = dst + (i * outer.dst_stride);
    const std::byte* const from = src + (i * outer.src_stride);
    if (repeats_one_run(inner, run)) {
      repeat(to, from, run, inner.extent * run);
      continue;
    }
#pragma GCC unroll 4
    for (std::int64_t j = 0; j < inner.extent; ++j) {
      Move::copy(to + (j * inner.dst_stride), from + (j * inner.src_stride), run);
    }
  }
}

auto plane_copier(std::int64_t run) {
  if (run == 1) return copy_plane<OneMove<1>>;
  if (run == 2) return copy_plane<OneMove<2>>;
  if (run == 4) return copy_plane<OneMove<4>>;
  if (run == 8) return copy_plane<OneMove<8>>;
  if (run == 16) return copy_plane<OneMove<16>>;
  if (run < 4) return copy_plane<TwoMoves<2>>;
  if (run < 8) return copy_plane<TwoMoves<4>>;
  if (run < 16) return copy_plane<TwoMoves<8>>;
  if (run <= 32) return copy_plane<TwoMoves<16>>;
  if (run <= 64) return copy_plane<TwoMoves<32>>;
  if (run <= 128) return copy_plane<TwoMoves<64>>;
  return copy_plane<LibraryCall>;
}

}  // namespace

void copy_loops(std::byte* dst, const std::byte* src, std::int64_t run,
                std::span<const Axis> axes) {
  if (axes.empty()) {
    LibraryCall::copy(dst, src, run);
    return;
  }
  if (axes.size() <= 2) {
    plane_copier(run)(dst, src, run, axes.size() == 2 ? axes.front() : Axis{}, axes.back());
    return;
  }
  const Axis axis = axes.front();
  for (std::int64_t i = 0; i < axis.extent; ++i) {
    copy_loops(dst + (i * axis.dst_stride), src + (i * axis.src_stride), run, axes.subspan(1));
  }
}

}  // namespace devferry::detail::hostcopy
