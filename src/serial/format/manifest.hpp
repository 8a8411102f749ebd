#pragma once

// Parses the manifest, which holds what a checkpoint adds to safetensors: the tree, the views, and
// the device and memory kind that each tensor was saved from.

#include <cstddef>
#include <string_view>

#include "serial/format/header.hpp"

namespace devferry::detail {

/// Fills in the rest of `header`, whose tensors and checksums must already be set. Throws
/// `FormatError` or `std::invalid_argument`.
void read_manifest(std::string_view text, Header& header);

/// A leaf that covers the whole of a tensor. Its name is left empty.
StoredLeaf whole_tensor(const Header& header, std::size_t tensor, std::size_t ordinal);

}  // namespace devferry::detail
