#include "support/crc32c.hpp"

#include <array>
#include <bit>
#include <cstring>

#ifdef __aarch64__
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <immintrin.h>
#endif

namespace devferry::detail {
namespace {

static_assert(std::endian::native == std::endian::little);

/// Polynomials are bit-reversed: the highest bit is the coefficient of x^0.
constexpr std::uint32_t kPolynomial = 0x82F63B78;
constexpr std::uint32_t kOne = 0x80000000;

constexpr std::uint32_t times_x(std::uint32_t value) {
  return (value >> 1) ^ ((value & 1) != 0 ? kPolynomial : 0);
}

constexpr std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) product ^= (a & kOne) != 0 ? b : 0;
  return product;
}

constexpr std::uint32_t power_of_x(std::uint64_t exponent) {
  std::uint32_t power = kOne;
  for (std::uint32_t square = times_x(kOne); exponent != 0; exponent >>= 1) {
    if ((exponent & 1) != 0) power = multiply(power, square);
    square = multiply(square, square);
  }
  return power;
}

/// Advances a state over a fixed number of zero bytes.
class Advance {
 public:
  constexpr explicit Advance(std::size_t nbytes) {
    const std::uint32_t factor = power_of_x(8 * nbytes);
    for (std::size_t place = 0; place < tables_.size(); ++place) {
      std::array<std::uint32_t, 256>& table = tables_[place];
      for (std::uint32_t byte = 1; byte < table.size(); ++byte) {
        const std::uint32_t top = std::bit_floor(byte);
        table[byte] =
            byte == top ? multiply(byte << (8 * place), factor) : table[top] ^ table[byte - top];
      }
    }
  }

  std::uint32_t operator()(std::uint32_t state) const {
    return tables_[0][state & 0xFF] ^ tables_[1][(state >> 8) & 0xFF] ^
           tables_[2][(state >> 16) & 0xFF] ^ tables_[3][state >> 24];
  }

 private:
  std::array<std::array<std::uint32_t, 256>, 4> tables_{};
};

std::uint64_t word_at(const std::byte* address) {
  std::uint64_t word = 0;
  std::memcpy(&word, address, sizeof word);
  return word;
}

#if defined(__x86_64__) || defined(__aarch64__)

// The instruction is spelled in assembly so that no function needs a target attribute.
std::uint64_t hardware_step(std::uint64_t state, std::uint64_t word) {
#ifdef __x86_64__
  asm("crc32q %1, %0" : "+r"(state) : "rm"(word));
#else
  asm(".arch_extension crc\n\tcrc32cx %w0, %w0, %1" : "+r"(state) : "r"(word));
#endif
  return state;
}

bool has_instruction() {
#ifdef __x86_64__
  return __builtin_cpu_supports("sse4.2");
#else
  return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0;
#endif
}

/// Consumes every whole word of `bytes`, leaving only the tail there. Three independent CRCs are
/// computed at once, to hide the latency of the instruction.
std::uint32_t hardware_words(std::span<const std::byte>& bytes, std::uint32_t state) {
  constexpr std::size_t kStream = 1024;
  static constexpr Advance kOverStream(kStream);
  for (; bytes.size() >= 3 * kStream; bytes = bytes.subspan(3 * kStream)) {
    std::uint64_t first = state;
    std::uint64_t second = 0;
    std::uint64_t third = 0;
    for (const std::byte* next = bytes.data(); next < bytes.data() + kStream; next += 8) {
      first = hardware_step(first, word_at(next));
      second = hardware_step(second, word_at(next + kStream));
      third = hardware_step(third, word_at(next + (2 * kStream)));
    }
    state = kOverStream(kOverStream(first) ^ second) ^ third;
  }
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    state = hardware_step(state, word_at(bytes.data()));
  }
  return state;
}

#endif

#ifdef __x86_64__

constexpr std::size_t kFoldBytes = 256;

/// Consumes every whole `kFoldBytes` of `bytes`, several times as fast as the CRC instruction.
/// Carry-less multiplication moves each 16 bytes onto those `kFoldBytes` later without changing the
/// CRC, until only the last `kFoldBytes` remain.
[[gnu::target("avx512f,vpclmulqdq")]] std::uint32_t fold_vectors(std::span<const std::byte>& bytes,
                                                                 std::uint32_t state) {
  constexpr std::size_t kVector = sizeof(__m512i);
  constexpr std::size_t kVectors = kFoldBytes / kVector;
  constexpr int kXorOfThree = 0x96;
  constexpr std::int64_t kLow = power_of_x((8 * kFoldBytes) + 31);
  constexpr std::int64_t kHigh = power_of_x((8 * kFoldBytes) - 33);
  const __m512i factors = _mm512_set4_epi64(kHigh, kLow, kHigh, kLow);

  __m512i sums[kVectors];
  std::memcpy(sums, bytes.data(), kFoldBytes);
  sums[0] = _mm512_xor_si512(sums[0], _mm512_maskz_set1_epi32(1, static_cast<int>(state)));
  for (bytes = bytes.subspan(kFoldBytes); bytes.size() >= kFoldBytes;
       bytes = bytes.subspan(kFoldBytes)) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kVectors; ++i) {
      sums[i] = _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(sums[i], factors, 0x00),
                                          _mm512_clmulepi64_epi128(sums[i], factors, 0x11),
                                          _mm512_loadu_si512(&bytes[i * kVector]), kXorOfThree);
    }
  }
  std::array<std::byte, kFoldBytes> last{};
  std::memcpy(last.data(), sums, kFoldBytes);
  std::span<const std::byte> rest(last);
  return hardware_words(rest, 0);
}

#endif

}  // namespace

std::uint32_t crc32c_share(std::uint32_t crc, std::uint64_t bytes_after) {
  return multiply(power_of_x(8 * bytes_after), crc);
}

std::uint32_t crc32c_portable(std::span<const std::byte> bytes, std::uint32_t previous) {
  static constexpr Advance kOverOne(1);
  static constexpr Advance kOverFour(4);
  static constexpr Advance kOverEight(8);
  std::uint32_t state = ~previous;
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    const std::uint64_t word = word_at(bytes.data()) ^ state;
    state = kOverEight(static_cast<std::uint32_t>(word)) ^ kOverFour(word >> 32);
  }
  for (const std::byte byte : bytes) state = kOverOne(state ^ std::to_integer<std::uint32_t>(byte));
  return ~state;
}

std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t previous) {
#ifdef __x86_64__
  static const bool kFolds =
      __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq");
  if (kFolds && bytes.size() >= 4 * kFoldBytes) previous = ~fold_vectors(bytes, ~previous);
#endif
#if defined(__x86_64__) || defined(__aarch64__)
  static const bool kAccelerated = has_instruction();
  if (kAccelerated) previous = ~hardware_words(bytes, ~previous);
#endif
  return crc32c_portable(bytes, previous);
}

}  // namespace devferry::detail
