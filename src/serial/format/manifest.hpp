#pragma once

// Reads what a checkpoint adds to safetensors: the tree, the views, and where the tensors were.

#include <cstddef>
#include <string_view>

#include "serial/format/header.hpp"
#include "serial/format/json.hpp"

namespace devferry::detail {

/// Completes a header that has its tensors and checksums. Throws `FormatError` or
/// `std::invalid_argument`.
void read_manifest(std::string_view text, Header& header);

/// The leaf that is all of a tensor, without its name.
StoredLeaf whole_tensor(const Header& header, std::size_t tensor, std::size_t ordinal);

Dims read_dims(Json list);

}  // namespace devferry::detail
