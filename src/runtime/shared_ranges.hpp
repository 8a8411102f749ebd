#pragma once

// Finds, by address, the memory that other libraries have work on. The same bytes can be several
// buffers, each with its own `Sharers` or none: two imports of one array, or pinned memory and the
// NumPy array over it. Work on any of them must be ordered with the streams of all.

#include <memory>
#include <vector>

#include "runtime/access.hpp"

namespace devferry::detail {

using Memories = std::vector<std::shared_ptr<Memory>>;

/// Records that the sharers of `memory` have begun to follow the stream with that identity. This
/// does not keep the memory alive. Memory without an address is ignored.
void list_as_shared(const std::shared_ptr<Memory>& memory, const void* stream);

/// False if `find_shared` would find nothing. While nothing is shared, this is one atomic load.
bool may_be_shared(const Footprint& footprint);

/// Appends memory that overlaps `footprint`, enough of it to name every stream and fence on those
/// bytes. The cost is logarithmic in the number of buffers, and linear in the number of streams.
void find_shared(const Footprint& footprint, Memories& found);

}  // namespace devferry::detail
