#pragma once

#include "devferry/checkpoint.hpp"

namespace devferry::detail {

/// Like the public `save`, with the `Contents::notes` to record, if any.
void save_with_notes(Store& store, const std::filesystem::path& path, const Tree& tree,
                     const SaveOptions& options, const Tree* notes);

}  // namespace devferry::detail
