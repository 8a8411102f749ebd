#pragma once

#include <span>
#include <string>

#include "serial/sharing/contents.hpp"

namespace devferry::detail {

/// Does the work of `share`. Whatever has to be copied goes into one block for each device, or more
/// if that is too large for one of its buffers.
SharedContents gather(std::span<const Array> arrays, std::string metadata);

}  // namespace devferry::detail
