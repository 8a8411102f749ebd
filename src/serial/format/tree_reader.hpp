#pragma once

// Reads what `TreeWriter` writes. Everything here throws `FormatError` or `std::invalid_argument`.

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "devferry/tree.hpp"
#include "serial/format/json.hpp"
#include "serial/format/leaves.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// The nesting of a document that holds trees. A container takes two levels of JSON: an object
/// around a list. The document and a view add a few.
inline constexpr std::size_t kMaxTreeJsonDepth = (2 * kMaxNesting) + 4;

class TreeReader {
 public:
  /// Receives the tag and body of a leaf that is no plain value, and its position among the leaves.
  using ReadStored = FunctionRef<void(std::string_view tag, Json body, std::size_t ordinal)>;

  explicit TreeReader(Json dtypes);

  /// The result has null for each leaf that went to `read_stored`.
  Tree read(Json json, ReadStored read_stored) const;

  /// Reads a tree that has only plain values, and checks its keys.
  Tree read_values(Json json) const;

  const DType& dtype(Json number) const { return dtypes_[number.index(dtypes_.size())]; }

 private:
  std::vector<DType> dtypes_;
};

Dims read_dims(Json list);

/// Reads an order of axes, which must be a permutation.
Dims read_axis_order(Json list);

/// Reads a device spec or a memory kind: a word, perhaps with a colon and a small number. Only the
/// form is checked, since a later version may know more words.
std::string read_spec(Json json);

}  // namespace devferry::detail
