#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace devferry::detail {

/// The CRC-32C (Castagnoli) of `bytes`, continuing from that of the bytes before them. Uses the
/// processor's instruction where there is one.
std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t previous = 0);

inline std::uint32_t crc32c(std::string_view bytes, std::uint32_t previous = 0) {
  return crc32c(std::as_bytes(std::span(bytes)), previous);
}

/// The same, by tables alone.
std::uint32_t crc32c_portable(std::span<const std::byte> bytes, std::uint32_t previous = 0);

}  // namespace devferry::detail
