#include "hostcopy/convert/number_kernels.hpp"

#ifdef __AVX512F__

#include <immintrin.h>

#include "hostcopy/convert/step_loops.hpp"

namespace devferry::detail::hostcopy {
namespace {

// The unmasked conversions draw a false warning about uninitialized values from GCC 12.
constexpr __mmask16 kAll = 0xffff;

void decode_halves(std::byte* dst, const std::byte* src) {
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(src));
  _mm512_storeu_ps(dst, _mm512_maskz_cvtph_ps(kAll, halves));
}

void encode_halves(std::byte* dst, const std::byte* src) {
  _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(dst),
                      _mm512_maskz_cvtps_ph(kAll, _mm512_loadu_ps(src), _MM_FROUND_TO_NEAREST_INT));
}

void stream_lines(std::byte* dst, const std::byte* src, std::int64_t nbytes) {
  for (std::int64_t i = 0; i < nbytes; i += 64) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(dst + i), _mm512_load_si512(src + i));
  }
}

constexpr NumberKernels avx512_kernels() {
  using enum NumberType;
  NumberKernels kernels = numbers::generic_kernels();
  numbers::cast_in(kernels, Float32, Float16) =
      numbers::in_blocks<decode_halves, 16, 4, 2, numbers::small_float_decoder<Float16>()>;
  numbers::cast_in(kernels, Float16, Float32) =
      numbers::in_blocks<encode_halves, 16, 2, 4, numbers::small_float_encoder<Float16>()>;
  kernels.stream_lines = stream_lines;
  return kernels;
}

}  // namespace

constinit const NumberKernels kAvx512NumberKernels = avx512_kernels();

}  // namespace devferry::detail::hostcopy

#endif
