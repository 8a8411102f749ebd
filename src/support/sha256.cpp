#include "support/sha256.hpp"

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace devferry::detail {
namespace {

using State = std::array<std::uint32_t, 8>;
constexpr std::size_t kBlockBytes = 64;

/// Computes the constants of SHA-256: the first 32 fractional bits of the square or cube root of
/// each of the first `Count` primes.
template <std::size_t Count>
constexpr std::array<std::uint32_t, Count> root_fractions(int degree) {
  __extension__ using Wide = unsigned __int128;
  std::array<std::uint32_t, Count> fractions{};
  std::uint32_t prime = 1;
  for (std::uint32_t& fraction : fractions) {
    ++prime;
    for (std::uint32_t divisor = 2; divisor < prime; ++divisor) {
      if (prime % divisor != 0) continue;
      ++prime;
      divisor = 1;
    }
    Wide root = 0;
    for (Wide bit = Wide{1} << 36; bit != 0; bit >>= 1) {
      const Wide trial = root | bit;
      if (trial * trial * (degree == 3 ? trial : 1) <= Wide{prime} << (32 * degree)) root = trial;
    }
    fraction = static_cast<std::uint32_t>(root);
  }
  return fractions;
}

void absorb(State& state, std::string_view block) {
  static constexpr auto kRounds = root_fractions<64>(3);
  using std::rotr;
  std::array<std::uint32_t, kRounds.size()> words{};
  for (std::size_t i = 0; i < kBlockBytes; ++i) {
    words[i / 4] = (words[i / 4] << 8) | static_cast<unsigned char>(block[i]);
  }
  for (std::size_t i = kBlockBytes / 4; i < words.size(); ++i) {
    const std::uint32_t far = words[i - 15];
    const std::uint32_t near = words[i - 2];
    words[i] = words[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ (far >> 3)) + words[i - 7] +
               (rotr(near, 17) ^ rotr(near, 19) ^ (near >> 10));
  }
  State working = state;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const std::uint32_t first =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRounds[i] + words[i];
    const std::uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    working = {first + second, a, b, c, d + first, e, f, g};
  }
  for (std::size_t i = 0; i < state.size(); ++i) state[i] += working[i];
}

}  // namespace

std::string sha256(std::string_view bytes) {
  static constexpr State kInitial = root_fractions<8>(2);
  std::string padded(bytes);
  padded += '\x80';
  padded.append((kBlockBytes - ((padded.size() + 8) % kBlockBytes)) % kBlockBytes, '\0');
  for (int shift = 56; shift >= 0; shift -= 8) {
    padded += static_cast<char>((std::uint64_t{8} * bytes.size()) >> shift);
  }

  State state = kInitial;
  for (std::size_t start = 0; start < padded.size(); start += kBlockBytes) {
    absorb(state, std::string_view(padded).substr(start, kBlockBytes));
  }
  std::string digits;
  for (const std::uint32_t word : state) {
    for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[(word >> shift) & 15];
  }
  return digits;
}

}  // namespace devferry::detail
