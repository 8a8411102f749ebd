#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace devferry::detail {

/// The CRC-32C (Castagnoli) of `bytes`. `previous` is the CRC of the data that precedes them. Uses
/// the processor's CRC instruction if it has one.
std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t previous = 0);

inline std::uint32_t crc32c(std::string_view bytes, std::uint32_t previous = 0) {
  return crc32c(std::as_bytes(std::span(bytes)), previous);
}

/// What a part of a message adds to the whole's CRC, given its own `crc` and the number of bytes
/// that follow it. The CRC of the whole is the XOR of this over all its parts.
std::uint32_t crc32c_share(std::uint32_t crc, std::uint64_t bytes_after);

/// Computes the same CRC with lookup tables only.
std::uint32_t crc32c_portable(std::span<const std::byte> bytes, std::uint32_t previous = 0);

}  // namespace devferry::detail
