#include "hostcopy/convert/number_kernels.hpp"

#ifdef __AVX2__

#include <immintrin.h>

#include "hostcopy/convert/step_loops.hpp"

namespace devferry::detail::hostcopy {
namespace {

void decode_halves(std::byte* dst, const std::byte* src) {
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(src));
  _mm256_storeu_ps(reinterpret_cast<float*>(dst), _mm256_cvtph_ps(halves));
}

void encode_halves(std::byte* dst, const std::byte* src) {
  const __m256 floats = _mm256_loadu_ps(reinterpret_cast<const float*>(src));
  _mm_storeu_si128(reinterpret_cast<__m128i_u*>(dst),
                   _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}

void stream_lines(std::byte* dst, const std::byte* src, std::int64_t nbytes) {
  for (std::int64_t i = 0; i < nbytes; i += 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(dst + i),
                        _mm256_load_si256(reinterpret_cast<const __m256i*>(src + i)));
  }
}

constexpr NumberKernels avx2_kernels() {
  using enum NumberType;
  NumberKernels kernels = numbers::generic_kernels();
  numbers::cast_in(kernels, Float32, Float16) =
      numbers::in_blocks<decode_halves, 8, 4, 2, numbers::small_float_decoder<Float16>()>;
  numbers::cast_in(kernels, Float16, Float32) =
      numbers::in_blocks<encode_halves, 8, 2, 4, numbers::small_float_encoder<Float16>()>;
  kernels.stream_lines = stream_lines;
  return kernels;
}

}  // namespace

constinit const NumberKernels kAvx2NumberKernels = avx2_kernels();

}  // namespace devferry::detail::hostcopy

#endif
