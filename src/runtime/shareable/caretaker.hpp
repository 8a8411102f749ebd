#pragma once

// Nothing tells a process that another one has let go of shared memory, or has died. So one thread
// looks a few times a second, for as long as there is anything to look after.

#include <chrono>
#include <functional>

namespace devferry::detail {

/// How long unused shareable memory stays ready for the next hand-off.
inline constexpr std::chrono::seconds kKeepWarmFor{3};

/// Runs `chore` again and again, until it returns false or the process exits. It must not need
/// Python's GIL. A forked child has no chores.
void repeat_in_background(std::function<bool()> chore);

}  // namespace devferry::detail
