#include "hostcopy/convert/number_kernels.hpp"

#ifdef __AVX2__

#include <immintrin.h>

#include "hostcopy/convert/common_pairs.hpp"
#include "hostcopy/convert/step_loops.hpp"

namespace devferry::detail::hostcopy {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Bits = std::uint32_t __attribute__((vector_size(32)));
  using Words = std::uint16_t __attribute__((vector_size(16)));

  static Words sign_extend(const std::byte* src) {
    return reinterpret_cast<Words>(_mm_cvtepi8_epi16(_mm_loadu_si64(src)));
  }
  static Floats from_halves(Words words) {
    return _mm256_cvtph_ps(reinterpret_cast<__m128i>(words));
  }

  template <NumberType Type>
  static Floats decode(const std::byte* src) {
    using enum NumberType;
    const auto* const lane = reinterpret_cast<const __m128i_u*>(src);
    if constexpr (Type == Int8) {
      return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(src)));
    } else if constexpr (Type == UInt8) {
      return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(src)));
    } else if constexpr (Type == Int16) {
      return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128(lane)));
    } else if constexpr (Type == UInt16) {
      return _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(_mm_loadu_si128(lane)));
    } else if constexpr (Type == Float16) {
      return _mm256_cvtph_ps(_mm_loadu_si128(lane));
    } else if constexpr (Type == BFloat16) {
      return _mm256_castsi256_ps(
          _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(lane)), 16));
    } else if constexpr (Type == Float32) {
      return _mm256_loadu_ps(reinterpret_cast<const float*>(src));
    } else {
      const auto* const doubles = reinterpret_cast<const double*>(src);
      return _mm256_set_m128(_mm256_cvtpd_ps(_mm256_loadu_pd(doubles + 4)),
                             _mm256_cvtpd_ps(_mm256_loadu_pd(doubles)));
    }
  }

  static Bits to_halves(Floats low, Floats high) {
    return reinterpret_cast<Bits>(
        _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                         _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT)));
  }

  static Bits high_halves(Bits low, Bits high) {
    const __m256i by_lane = _mm256_packus_epi32(reinterpret_cast<__m256i>(low >> 16),
                                                reinterpret_cast<__m256i>(high >> 16));
    return reinterpret_cast<Bits>(_mm256_permute4x64_epi64(by_lane, _MM_SHUFFLE(3, 1, 2, 0)));
  }

  static void stream(std::byte* address, Bits bits) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(address), reinterpret_cast<__m256i>(bits));
  }
};

}  // namespace

constinit const NumberKernels kAvx2NumberKernels =
    numbers::with_common_pairs<Avx2>(numbers::generic_kernels());

}  // namespace devferry::detail::hostcopy

#endif
