#pragma once

#include <vector>

#include "serial/sharing/contents.hpp"

namespace devferry::detail {

/// A `Buffer` for each of `contents.buffers`. Throws `DeviceError` if this process lacks a device
/// that can use one in place.
std::vector<Buffer> open_buffers(const SharedContents& contents, bool readonly);

}  // namespace devferry::detail
