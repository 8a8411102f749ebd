#include "hostcopy/simd/kernels.hpp"

#ifdef __AVX2__

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "hostcopy/simd/lines.hpp"
#include "hostcopy/simd/shuffle.hpp"
#include "hostcopy/simd/transpose.hpp"

namespace devferry::detail::hostcopy {
namespace {

struct Avx2 {
  using Vector = std::uint8_t __attribute__((vector_size(32)));

  static Lane lookup(Lane lane, Lane indices) {
    return reinterpret_cast<Lane>(
        _mm_shuffle_epi8(reinterpret_cast<__m128i>(lane), reinterpret_cast<__m128i>(indices)));
  }
  static Vector lookup(Vector lanes, Vector indices) {
    return reinterpret_cast<Vector>(
        _mm256_shuffle_epi8(reinterpret_cast<__m256i>(lanes), reinterpret_cast<__m256i>(indices)));
  }
  static Vector join(Lane low, Lane high) {
    return reinterpret_cast<Vector>(
        _mm256_set_m128i(reinterpret_cast<__m128i>(high), reinterpret_cast<__m128i>(low)));
  }
  static void stream(std::byte* address, Vector vector) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(address), reinterpret_cast<__m256i>(vector));
  }
  static void fence() { _mm_sfence(); }
};

}  // namespace

constinit const Kernels kAvx2Kernels = {
    .name = "avx2",
    .narrower = nullptr,
    .shuffle_bytes = kLaneBytes,
    .transposer = simd::transposer<Avx2>,
    .shuffle = simd::shuffle<Avx2>,
    .copy = simd::copy<Avx2>,
    .stream = simd::stream<Avx2>,
    .stream_rows = simd::stream_rows<Avx2>,
    .close_rows = simd::close_rows<Avx2>,
    .fence = Avx2::fence,
};

}  // namespace devferry::detail::hostcopy

#endif
