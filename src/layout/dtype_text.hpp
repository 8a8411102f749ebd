#pragma once

// The names of records and subarrays. Checkpoints store them, so the grammar is permanent:
//
//   type    (simple | record) axes*
//   simple  a name such as `int16`, `U3` or `datetime64[ns]`
//   axes    `[3]`, `[2, 3]`
//   record  `{` key `: ` type ` at ` offset, with `, ` between fields, then `} in ` size ` bytes`
//   key     the field's name as a Python string literal, or `('title', 'name')`

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "devferry/dtype.hpp"

namespace devferry::detail {

inline bool is_composite(const DType& dtype) {
  return dtype.kind() == DType::Kind::Record || dtype.kind() == DType::Kind::Subarray;
}

/// Writes the name of a record or subarray.
std::string composite_name(const DType& dtype, bool with_titles);

/// The record or subarray that has this name, size and parts, or nothing if there is none. The name
/// gives the structure, and the parts give the size and byte order of each simple type in it.
///
/// `parts` are in order of offset. Time and memory grow with the input alone, although a short name
/// can describe billions of parts. A name that is nested more than 1,000 deep gives nothing.
std::optional<DType> parse_composite(std::string_view name, std::int64_t itemsize,
                                     std::span<const DType::Part> parts);

/// Removes the name of a record from the start of `text`, and returns that record in the host's
/// byte order. Returns nothing if there is none, or if a simple type in it has a size that its name
/// does not tell, as `longdouble` has.
std::optional<DType> take_record(std::string_view& text);

}  // namespace devferry::detail
