#pragma once

// What this process offers to others, and the thread that answers them. The thread needs no GIL, so
// a busy sender holds nobody up. A forked child starts without offers.

#include <cstdint>
#include <memory>
#include <optional>

#include "serial/sharing/contents.hpp"
#include "serial/sharing/protocol.hpp"

namespace devferry::detail {

/// A token for the offer `name`, which is created if need be. An offer lasts until it is cancelled
/// or its contents are gone, and its tickets keep those alive.
Token issue_token(std::uint64_t name, const std::shared_ptr<const SharedContents>& contents,
                  bool with_ticket);

void cancel_offer(std::uint64_t name);

/// How many tokens still hold their contents.
std::size_t count_tickets();

/// If `token` is this process's, cancels its ticket and returns the contents, which are null if the
/// offer is gone.
std::optional<std::shared_ptr<const SharedContents>> claim_locally(const Token& token);

}  // namespace devferry::detail
