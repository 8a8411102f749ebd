#pragma once

// Drivers' waits cannot be interrupted. So where an embedder wants to hear of Ctrl-C, the main
// thread polls instead. Other threads wait as usual, since only that one handles Python's signals.

#include "support/function_ref.hpp"

namespace devferry::detail {

/// `check` is called now and then during a long wait, with no lock held, and ends it by throwing.
void set_interruption_check(void (*check)());

/// Returns once `has_ended` is true. Returns at once if this thread cannot be interrupted, so an
/// ordinary wait has to follow.
void poll_interruptibly(FunctionRef<bool()> has_ended);

}  // namespace devferry::detail
