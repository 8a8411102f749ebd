#include "hostcopy/simd/kernels.hpp"

#ifdef __AVX512VBMI__

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "hostcopy/simd/lines.hpp"
#include "hostcopy/simd/shuffle.hpp"
#include "hostcopy/simd/transpose.hpp"

namespace devferry::detail::hostcopy {
namespace {

struct Avx512 {
  using Vector = std::uint8_t __attribute__((vector_size(64)));

  static Vector lookup(Vector bytes, Vector indices) {
    const auto wanted = reinterpret_cast<__m512i>(indices);
    return reinterpret_cast<Vector>(_mm512_maskz_permutexvar_epi8(
        ~_mm512_movepi8_mask(wanted), wanted, reinterpret_cast<__m512i>(bytes)));
  }
  static void stream(std::byte* address, Vector vector) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(address), reinterpret_cast<__m512i>(vector));
  }
  static void fence() { _mm_sfence(); }
};

}  // namespace

constinit const Kernels kAvx512Kernels = {
    .name = "avx512",
    .narrower = &kAvx2Kernels,
    .shuffle_bytes = sizeof(Avx512::Vector),
    .transposer = simd::transposer<Avx512>,
    .shuffle = simd::shuffle<Avx512>,
    .copy = simd::copy<Avx512>,
    .stream = simd::stream<Avx512>,
    .stream_rows = simd::stream_rows<Avx512>,
    .close_rows = simd::close_rows<Avx512>,
    .fence = Avx512::fence,
};

}  // namespace devferry::detail::hostcopy

#endif
