#include "hostcopy/convert/number_kernels.hpp"

#ifdef __AVX512F__

// GCC 12 warns about the undefined vectors inside its own AVX-512 intrinsics.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

#include "hostcopy/convert/common_pairs.hpp"
#include "hostcopy/convert/step_loops.hpp"

namespace devferry::detail::hostcopy {
namespace {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Bits = std::uint32_t __attribute__((vector_size(64)));
  using Words = std::uint16_t __attribute__((vector_size(32)));

  static Words sign_extend(const std::byte* src) {
    return reinterpret_cast<Words>(
        _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(src))));
  }
  static Floats from_halves(Words words) {
    return _mm512_cvtph_ps(reinterpret_cast<__m256i>(words));
  }

  template <NumberType Type>
  static Floats decode(const std::byte* src) {
    using enum NumberType;
    const auto* const bytes = reinterpret_cast<const __m128i_u*>(src);
    const auto* const words = reinterpret_cast<const __m256i_u*>(src);
    if constexpr (Type == Int8) {
      return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes)));
    } else if constexpr (Type == UInt8) {
      return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(bytes)));
    } else if constexpr (Type == Int16) {
      return _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(_mm256_loadu_si256(words)));
    } else if constexpr (Type == UInt16) {
      return _mm512_cvtepi32_ps(_mm512_cvtepu16_epi32(_mm256_loadu_si256(words)));
    } else if constexpr (Type == Float16) {
      return _mm512_cvtph_ps(_mm256_loadu_si256(words));
    } else if constexpr (Type == BFloat16) {
      return _mm512_castsi512_ps(
          _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(words)), 16));
    } else if constexpr (Type == Float32) {
      return _mm512_loadu_ps(src);
    } else {
      return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(_mm512_loadu_pd(src))),
                                _mm512_cvtpd_ps(_mm512_loadu_pd(src + 64)), 1);
    }
  }

  static Bits to_halves(Floats low, Floats high) {
    const auto halves = [](Floats values) {
      return _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT);
    };
    return reinterpret_cast<Bits>(
        _mm512_inserti64x4(_mm512_castsi256_si512(halves(low)), halves(high), 1));
  }

  static Bits high_halves(Bits low, Bits high) {
    using Halves = std::uint16_t __attribute__((vector_size(64)));
    return reinterpret_cast<Bits>(
        __builtin_shufflevector(reinterpret_cast<Halves>(low), reinterpret_cast<Halves>(high), 1, 3,
                                5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31, 33, 35, 37, 39,
                                41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63));
  }

  static void stream(std::byte* address, Bits bits) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(address), reinterpret_cast<__m512i>(bits));
  }
};

}  // namespace

constinit const NumberKernels kAvx512NumberKernels =
    numbers::with_common_pairs<Avx512>(numbers::generic_kernels());

}  // namespace devferry::detail::hostcopy

#endif
