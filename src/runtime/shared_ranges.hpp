#pragma once

// Finds, by address, the memory that other libraries have work on. The same bytes can be several
// buffers, each with its own `Sharers` or none: two imports of one array, or pinned memory and the
// NumPy array over it. Work on any of them must be ordered with the streams of all.

#include <atomic>
#include <memory>
#include <vector>

#include "runtime/access.hpp"

namespace devferry::detail {

using Memories = std::vector<std::shared_ptr<Memory>>;

/// Whether any memory that the host can reach is listed. Calls on small host arrays test this
/// first, because even a function call is a measurable part of their time.
inline std::atomic<bool> is_host_memory_listed = false;

/// Records that the sharers of `memory` have begun to follow the stream with that identity. This
/// does not keep the memory alive. Memory without an address is ignored.
void list_as_shared(const std::shared_ptr<Memory>& memory, const void* stream);

/// Records that `memory`, which has sharers, has become `Exposure::Raw`.
void list_as_raw(const std::shared_ptr<Memory>& memory);

/// False if `find_shared` would find nothing for the addresses `range` of `memory`. It takes no
/// lock while nothing is shared.
bool may_be_shared(const Memory& memory, ByteRange range);

/// The same, for any memory that the host can reach.
bool may_be_shared_on_host(ByteRange addresses);

/// Appends memory that overlaps `access`, enough of it to name every stream and fence on those
/// bytes. Many buffers on one stream cost only a logarithm, and so do buffers elsewhere.
void find_shared(const Access& access, Memories& found);

}  // namespace devferry::detail
