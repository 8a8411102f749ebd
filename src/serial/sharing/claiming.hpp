#pragma once

#include <memory>

#include "serial/sharing/contents.hpp"
#include "serial/sharing/protocol.hpp"

namespace devferry::detail {

/// Takes hold of what `token` stands for, and uses up its ticket. Throws `DeviceError` if the offer
/// or its sender is gone, or if the sender does not answer.
std::shared_ptr<const SharedContents> claim(const Token& token);

}  // namespace devferry::detail
