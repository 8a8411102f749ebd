#pragma once

// How each device gets at shareable blocks.

#include "devferry/device.hpp"
#include "runtime/backend.hpp"
#include "runtime/shareable/segment.hpp"

namespace devferry::detail {

/// What the segments are made of that `device` uses as memory of `kind`. Null stands for host
/// memory. Throws `DeviceError` if the device can use neither.
ExportableMemory* memory_for_sharing(const Device& device, MemoryKind kind);

/// The bytes of a block that `device` can use. Rounding may take a block past what one buffer
/// holds.
std::int64_t usable_bytes(const Hold& hold, const Device& device);

/// The held block as memory of `device`. Releasing the region waits for other libraries' work on
/// it, because the block's next user may be in a process that cannot be made to wait for that.
Region open_block(Hold hold, const Device& device, MemoryKind kind, bool readonly);

}  // namespace devferry::detail
