#include "hostcopy/simd/kernels.hpp"

#ifdef __aarch64__

#include <arm_neon.h>

#include <cstddef>
#include <cstdint>

#include "hostcopy/simd/lines.hpp"
#include "hostcopy/simd/shuffle.hpp"
#include "hostcopy/simd/transpose.hpp"

namespace devferry::detail::hostcopy {
namespace {

struct Neon {
  using Vector = Lane;

  static Lane lookup(Lane lane, Lane indices) { return vqtbl1q_u8(lane, indices); }

  /// The only non-temporal store writes a pair of registers, and has no intrinsic.
  static void stream(std::byte* address, Vector vector) {
    asm("stnp %d1, %d2, %0"
        : "=Q"(*reinterpret_cast<Vector*>(address))
        : "w"(vget_low_u8(vector)), "w"(vget_high_u8(vector)));
  }
  static void fence() { asm volatile("dmb ishst" ::: "memory"); }
};

}  // namespace

constinit const Kernels kNeonKernels = {
    .name = "neon",
    .narrower = nullptr,
    .shuffle_bytes = kLaneBytes,
    .transposer = simd::transposer<Neon>,
    .shuffle = simd::shuffle<Neon>,
    .copy = simd::copy<Neon>,
    .stream = simd::stream<Neon>,
    .stream_rows = simd::stream_rows<Neon>,
    .close_rows = simd::close_rows<Neon>,
    .fence = Neon::fence,
};

}  // namespace devferry::detail::hostcopy

#endif
