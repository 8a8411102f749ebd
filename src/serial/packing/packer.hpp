#pragma once

// Decides which bytes to store for a set of arrays, and where each array lies within those bytes.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "devferry/array.hpp"

namespace devferry::detail {

/// How to store an array that shares no memory with another array.
enum class PackedForm : std::uint8_t {
  /// Keeps the array's byte order, its axis order, and any memory shared between its own elements.
  Faithful,
  /// Stores every element in C order, and standard types as little-endian, as other programs
  /// expect.
  Portable,
  /// Stores the array's whole span if that is no larger than its distinct elements, so that dense
  /// memory can be sent without a copy. Otherwise it stores those elements, in their axis order.
  Smallest,
};

/// One contiguous run of stored bytes.
struct Storage {
  /// A `uint8` array whose elements, in C order, are the bytes to store. It may extend beyond the
  /// buffer that it keeps alive, so the packed arrays must outlive it.
  Array bytes;
  /// The index of the array, if any, whose elements in C order are exactly these bytes.
  std::optional<std::size_t> owner = std::nullopt;
  /// Whether the bytes are one range of the original memory, taken as it is.
  bool is_span = false;
  /// The `axis_order_of` the owner, as it was in memory.
  Dims axis_order = {};
};

struct PackedView {
  std::size_t storage = 0;
  DType dtype;
  Layout layout;  ///< Relative to the stored bytes.
};

struct Packing {
  std::vector<Storage> storages;  ///< Ordered by the first array that uses each.
  std::vector<PackedView> views;  ///< One for each array.
};

/// Plans the packing without reading or writing the arrays' memory.
Packing plan_packing(std::span<const Array> arrays, PackedForm form);

/// Computes the padding to leave before a storage in its new buffer, so that the widest numbers in
/// the storage are aligned. The padding is nonzero only if a view of narrower numbers starts first.
class AlignmentPadding {
 public:
  void include(const DType& dtype, const Layout& layout);
  std::int64_t nbytes() const { return nbytes_; }

 private:
  std::int64_t word_ = 1;
  std::int64_t nbytes_ = 0;
};

/// Zeroes the alignment padding at the start of a new buffer, and returns the rest of the buffer.
Buffer after_padding(const Buffer& buffer, std::int64_t padding_before);

}  // namespace devferry::detail
