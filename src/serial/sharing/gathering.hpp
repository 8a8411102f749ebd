#pragma once

#include <span>
#include <string>

#include "serial/sharing/contents.hpp"

namespace devferry::detail {

/// Does the work of `share`. Whatever has to be copied goes into one block for the host, and one
/// for each GPU.
Contents gather(std::span<const Array> arrays, std::string metadata);

}  // namespace devferry::detail
