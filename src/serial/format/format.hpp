#pragma once

// What the writer and the reader of checkpoints agree on. docs/checkpoints.md specifies the format.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "devferry/dtype.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {

inline constexpr std::int64_t kLengthBytes = 8;
inline constexpr std::int64_t kMaxHeaderBytes = 100'000'000;
inline constexpr std::int64_t kMinBlockBytes = 64 * kKiB;
inline constexpr std::int64_t kMaxBlockBytes = 4 * kMiB;

inline constexpr std::string_view kMetadataKey = "__metadata__";
inline constexpr std::string_view kReservedPrefix = "devferry.";
inline constexpr std::string_view kBlocksKey = "devferry.blocks";
inline constexpr std::string_view kManifestKey = "devferry.manifest";
/// With an empty value. Says that the writer added the key "format", which readers then hide.
inline constexpr std::string_view kAddedFormatKey = "devferry.format";

/// A header starts with these three in turn, and then the digits of its checksum.
inline constexpr std::string_view kBeforeVersion = R"({"__metadata__":{"devferry.version":")";
inline constexpr std::string_view kVersion = "1";
inline constexpr std::string_view kBeforeChecksum = R"(","devferry.crc32c":")";
inline constexpr std::size_t kChecksumAt =
    kLengthBytes + kBeforeVersion.size() + kVersion.size() + kBeforeChecksum.size();
inline constexpr std::size_t kChecksumDigits = 8;

/// Writes `kChecksumDigits` characters.
void write_checksum(std::uint32_t checksum, char* digits);

/// Of the length and the header, which `head` holds, without the digits of this very checksum.
std::uint32_t header_checksum(std::string_view head);

std::string to_hex(std::string_view bytes);

/// Throws `FormatError` for anything that `to_hex` does not give.
std::string from_hex(std::string_view digits);

/// Whether Python's `hex` gives this for some integer outside 64 bits.
bool is_big_integer(std::string_view hex);

/// One of safetensors' element types.
struct TensorType {
  std::string_view code;
  std::int64_t bits = 0;
  /// Nothing where an element is less than a byte.
  std::optional<DType> dtype;
};

const TensorType* find_tensor_type(std::string_view code);
const TensorType* find_tensor_type(const DType& dtype);

/// The bits of precision in this machine's `long double`, if the type holds one. The same size
/// stands for different formats on different processors.
std::optional<int> long_double_precision(const DType& dtype);

}  // namespace devferry::detail
