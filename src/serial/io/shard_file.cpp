#include "serial/io/shard_file.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/placing.hpp"
#include "serial/format/leaves.hpp"
#include "support/crc32c.hpp"

namespace devferry::detail {

ByteRange ShardFile::whole_blocks(std::size_t tensor, ByteRange wanted) const {
  const std::int64_t block = header.block_bytes;
  if (block == 0) return wanted;
  return {wanted.begin / block * block,
          std::min(round_up(wanted.end, block), header.tensors[tensor].bytes.size())};
}

void ShardFile::verify(std::size_t tensor, std::int64_t begin,
                       std::span<const std::byte> bytes) const {
  const std::int64_t block = header.block_bytes;
  if (block == 0) return;
  const StoredTensor& stored = header.tensors[tensor];
  for (; !bytes.empty(); begin += block) {
    const std::int64_t nbytes = std::min(block, std::ssize(bytes));
    std::array<char, kChecksumDigits> digits{};
    write_checksum(crc32c(bytes.first(nbytes)), digits.data());
    const std::size_t at = (stored.first_block + (begin / block)) * kChecksumDigits;
    if (!std::equal(digits.begin(), digits.end(), header.checksums.data() + at)) {
      file.refuse(concat("tensor ", in_quotes(stored.name), " is damaged: its bytes ", begin,
                         " to ", begin + nbytes, " do not match their checksum"));
    }
    bytes = bytes.subspan(nbytes);
  }
}

Buffer ShardFile::allocate(std::size_t tensor, std::int64_t nbytes, const Placement& placement,
                           const std::function<void(const std::string&)>& warn) const {
  if (header.places.empty()) return Buffer(nbytes, placement);
  Restored restored =
      allocate_saved(nbytes, 0, placement, header.places[header.tensors[tensor].place]);
  if (restored.warning && warn) warn(*restored.warning);
  return std::move(restored.buffer);
}

bool differ_by_checksums(const ShardFile& file_a, const StoredLeaf& a, const ShardFile& file_b,
                         const StoredLeaf& b) {
  const auto checksums_of = [](const Header& header, const StoredLeaf& leaf) -> std::string_view {
    const StoredTensor& tensor = header.tensors[leaf.tensor];
    if (header.block_bytes == 0 || !leaf.layout.is_contiguous() ||
        leaf.layout.nbytes() != tensor.bytes.size())
      return {};
    return std::string_view(header.checksums)
        .substr(tensor.first_block * kChecksumDigits,
                ceil_div(tensor.bytes.size(), header.block_bytes) * kChecksumDigits);
  };
  const std::string_view first = checksums_of(file_a.header, a);
  const std::string_view second = checksums_of(file_b.header, b);
  return a.dtype == b.dtype && first.size() == second.size() && first != second;
}

std::string sniff(const InputFile& file) {
  std::string start;
  file.read_start(start, file.local() != nullptr ? kSniffBytes : 256 * kKiB);
  return start;
}

ShardFile open_shard(InputFile file, bool verify, std::string start) {
  if (start.empty()) start = sniff(file);
  const std::int64_t length = file.parsing(
      [&] { return head_length(std::string_view(start).substr(0, kSniffBytes), file.size()); });
  file.read_start(start, length);
  start.resize(length);
  Header header = file.parsing([&] { return parse_header(start, file.size(), verify); });
  file.source().confirm();
  if (!verify) header.block_bytes = 0;
  return {std::move(file), std::move(header)};
}

}  // namespace devferry::detail
