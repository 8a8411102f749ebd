#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "devferry/checkpoint.hpp"
#include "serial/format/format.hpp"

namespace devferry::detail {

struct PlannedTensor {
  std::string name;
  std::string_view code;  ///< The dtype, as safetensors spells it.
  Dims shape;
  ByteRange bytes;               ///< In the file.
  bool is_named_by_leaf = true;  ///< False for a span that several views share.
  std::size_t first_block = 0;
};

/// The memory that holds part of a file's data.
struct Extent {
  ByteRange in_file;
  Array bytes;  ///< See `Storage::bytes`.
};

/// The complete plan for a file, made before any data is read or written.
struct PlannedFile {
  /// The length prefix and the header, with space reserved for any checksums.
  std::string head;
  std::int64_t block_bytes = 0;  ///< 0 for a plain file, which has no checksums.
  std::size_t block_count = 0;
  std::size_t checksums_at = 0;  ///< The offset of the blocks' checksums in `head`.
  std::int64_t data_bytes = 0;
  std::vector<PlannedTensor> tensors = {};  ///< In file order.
  /// One for each tensor. They refer to the tree's memory, so the tree must outlive them.
  std::vector<Extent> extents = {};
  /// In place of `extents`, for a plain file whose data is not all in memory: gives a range of the
  /// file's data as `uint8`, valid until the next call.
  std::function<Array(ByteRange)> fetch = nullptr;

  std::int64_t size() const { return std::ssize(head) + data_bytes; }

  /// The `Header::seal` of a file with checksums, once it has been written.
  std::string seal() const { return head.substr(kChecksumAt, kChecksumDigits); }
};

/// The optional trees of a manifest. See `Contents::notes` and `Header::whole_tree`.
struct Extras {
  const Tree* notes = nullptr;
  const Tree* whole = nullptr;
};

/// Throws `std::invalid_argument` for a reserved key.
void check_metadata(const Metadata& metadata);

/// Throws `std::invalid_argument` for anything that the format cannot store.
PlannedFile plan_file(const Tree& tree, const Metadata& metadata, const Extras& extras = {});

/// Plans a safetensors file with nothing of devferry's in it. Only the size of each tensor's
/// `bytes` counts. The caller sets `fetch`.
PlannedFile plan_plain_file(std::vector<PlannedTensor> tensors, const Metadata& metadata);

/// Numbers the shard of each tensor, in order, so that none has more than `max_bytes` unless one
/// tensor is larger.
std::vector<std::size_t> assign_shards(std::span<const std::int64_t> sizes, std::int64_t max_bytes);

/// A dict of each shard's arrays and kernels by dotted name. Arrays that share memory stay
/// together.
std::vector<Tree> split_into_shards(const Tree& tree, std::int64_t max_bytes);

}  // namespace devferry::detail
