#pragma once

// What the writer and the reader of checkpoints agree on. See docs/checkpoint-format.md.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "devferry/dtype.hpp"
#include "layout/standard_types.hpp"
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
/// Present, with an empty value, if the writer added the key "format". Readers then hide that key.
inline constexpr std::string_view kAddedFormatKey = "devferry.format";

/// In the metadata of an index that `save` wrote: the header checksum of each of its files.
inline constexpr std::string_view kShardsKey = "devferry.shards";

/// Ends the message for a file that another program may have rewritten.
inline constexpr std::string_view kIfRewritten =
    "; if another program rewrote it, pass verify=False to read it as a plain file";

/// A header starts with these three strings, followed by the digits of its checksum.
inline constexpr std::string_view kBeforeVersion = R"({"__metadata__":{"devferry.version":")";
inline constexpr std::string_view kVersion = "1";
inline constexpr std::string_view kBeforeChecksum = R"(","devferry.crc32c":")";
inline constexpr std::size_t kChecksumAt =
    kLengthBytes + kBeforeVersion.size() + kVersion.size() + kBeforeChecksum.size();
inline constexpr std::size_t kChecksumDigits = 8;

/// Writes `kChecksumDigits` characters.
void write_checksum(std::uint32_t checksum, char* digits);

/// The checksum of `head`, which holds the length and the header. It skips the checksum's own
/// digits.
std::uint32_t header_checksum(std::string_view head);

std::string to_hex(std::string_view bytes);

/// Throws `FormatError` unless `digits` are pairs of lowercase hexadecimal digits.
std::string from_hex(std::string_view digits);

/// Whether `hex` is an integer outside 64 bits, spelled exactly as Python's `hex` spells it.
bool is_big_integer(std::string_view hex);

/// The type that has this safetensors code, or null.
const StandardType* find_tensor_type(std::string_view code);

/// The type under which safetensors stores `dtype`, or null if it has no code for it.
const StandardType* find_tensor_type(const DType& dtype);

/// The bits of precision in this machine's `long double`, if the type holds one. Files record it,
/// because processors use different formats of the same size.
std::optional<int> long_double_precision(const DType& dtype);

}  // namespace devferry::detail
