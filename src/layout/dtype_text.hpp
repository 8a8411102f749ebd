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

/// Writes a record's name, one field at a time.
class RecordText {
 public:
  void add(const std::optional<std::string>& title, std::string_view name, std::string_view type,
           std::int64_t offset);
  std::string finish(std::int64_t itemsize) &&;

 private:
  std::string text_ = "{";
};

std::string subarray_text(std::string_view base, std::span<const std::int64_t> shape);

/// The record or subarray that has this name, size and parts, or nothing if there is none. The name
/// gives the structure, and the parts give the size and byte order of each simple type in it.
///
/// A short name can describe billions of parts, so this also gives up once the result would be far
/// larger than the input, or nested more than 1,000 deep. `parts` are in order of offset.
std::optional<DType> parse_composite(std::string_view name, std::int64_t itemsize,
                                     std::span<const DType::Part> parts);

}  // namespace devferry::detail
