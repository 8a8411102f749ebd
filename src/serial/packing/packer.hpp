#pragma once

// Decides which bytes stand for a set of arrays, and where each array lies in them.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "devferry/array.hpp"

namespace devferry::detail {

/// What becomes of an array that shares nothing with another.
enum class PackedForm : std::uint8_t {
  /// Keeps its byte order, its order of axes, and whatever its own elements share.
  Faithful,
  /// Each element in C order, and a standard type little-endian, as other programs expect.
  Portable,
};

/// One run of stored bytes.
struct Storage {
  /// Of type `uint8`. Its elements in C order are what is stored. It may reach beyond the buffer
  /// that it keeps alive, so the packed arrays must outlive it.
  Array bytes;
  /// The array, if there is one, whose elements in C order are exactly these bytes.
  std::optional<std::size_t> owner = std::nullopt;
};

struct PackedView {
  std::size_t storage = 0;
  DType dtype;
  Layout layout;  ///< Within the stored bytes.
};

struct Packing {
  std::vector<Storage> storages;  ///< In the order of their first arrays.
  std::vector<PackedView> views;  ///< One for each array.
};

/// Touches no memory.
Packing plan_packing(std::span<const Array> arrays, PackedForm form);

/// How many bytes to leave before a storage in its new buffer, so that its widest numbers are
/// aligned. It is not 0 only where a view of narrower ones starts first.
class Lead {
 public:
  void include(const DType& dtype, const Layout& layout);
  std::int64_t nbytes() const { return nbytes_; }

 private:
  std::int64_t word_ = 1;
  std::int64_t nbytes_ = 0;
};

/// The part of a new buffer that follows its lead, which this clears.
Buffer after_lead(const Buffer& buffer, std::int64_t lead);

}  // namespace devferry::detail
