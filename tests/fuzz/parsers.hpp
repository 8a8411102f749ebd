#pragma once

// Feeds arbitrary bytes to each of the project's parsers. A function returns whether the bytes were
// accepted. It throws only if the parser broke a promise, such as by throwing the wrong exception.

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

#include "devferry/error.hpp"
#include "devferry/kernel.hpp"
#include "kernel/signature.hpp"
#include "serial/format/header.hpp"
#include "serial/format/shard_index.hpp"
#include "serial/format/sharded_manifest.hpp"
#include "support/crc32c.hpp"

namespace devferry::testing {

inline void require(bool promise_kept, const char* promise) {
  if (!promise_kept) throw std::logic_error(promise);
}

/// Replaces the 64-bit number at `offset`, and returns the old one.
inline std::uint64_t exchange_number(std::string& bytes, std::size_t offset, std::uint64_t number) {
  std::uint64_t old = 0;
  std::memcpy(&old, &bytes[offset], sizeof old);
  std::memcpy(&bytes[offset], &number, sizeof number);
  return old;
}

inline bool parse_signature(std::string_view input) {
  std::string printed;
  try {
    printed = to_string(detail::Signature::parse(input));
  } catch (const std::invalid_argument&) {
    return false;
  }
  require(to_string(detail::Signature::parse(printed)) == printed, "a signature reads back");
  return true;
}

/// The index's checksum is repaired first, or hardly any input would get past it.
inline bool parse_kernel(std::string_view input) {
  constexpr std::size_t kIndexAt = 24;
  std::string bytes(input);
  if (bytes.size() >= kIndexAt + 8) {
    std::uint64_t length = 0;
    std::memcpy(&length, &bytes[kIndexAt - 8], sizeof length);
    if (length <= bytes.size() - kIndexAt - 8) {
      exchange_number(bytes, kIndexAt + length, detail::crc32c(input.substr(kIndexAt, length)));
    }
  }
  try {
    bytes = Kernel::deserialize(bytes).serialize();
  } catch (const FormatError&) {
    return false;
  }
  require(Kernel::deserialize(bytes).serialize() == bytes, "a kernel reads back");
  return true;
}

/// The input is a header, behind the length of the data in place of its own length. That and the
/// checksum are then filled in.
inline bool parse_checkpoint(std::string_view input) {
  using namespace detail;
  try {
    if (is_json(input) && is_sharded_manifest(input)) {
      const ShardedManifest manifest = parse_sharded_manifest(input, false);
      for (const BoxSplit& split : manifest.splits) {
        std::int64_t covered = 0;
        for (std::size_t i = 0; i < split.size(); ++i) covered += split[i].size();
        require(covered == Layout::compact(split.shape(), 1).size(), "boxes make up their array");
      }
      return true;
    }
    if (is_json(input)) return !parse_shard_index(input).weight_map.empty();
    if (input.size() < kLengthBytes) return head_length(input, std::ssize(input)) > 0;

    std::string head(input);
    const auto data_bytes =
        static_cast<std::int64_t>(exchange_number(head, 0, head.size() - kLengthBytes) << 2 >> 2);
    if (head.size() >= kChecksumAt + kChecksumDigits &&
        input.substr(kLengthBytes).starts_with(kBeforeVersion)) {
      write_checksum(header_checksum(head), &head[kChecksumAt]);
    }
    const std::int64_t file_size = std::ssize(head) + data_bytes;
    const Header header = parse_header(head, file_size);
    for (const StoredLeaf& leaf : header.contents.leaves) {
      const ByteRange tensor = header.tensors.at(leaf.tensor).bytes;
      const ByteRange span = leaf.layout.span();
      require(tensor.begin >= std::ssize(head) && tensor.end <= file_size,
              "tensors are in the file");
      require(span.size() == 0 || (span.begin >= 0 && span.end <= tensor.size()),
              "a leaf stays inside its tensor");
    }
    return true;
  } catch (const FormatError&) {
    return false;
  }
}

}  // namespace devferry::testing
