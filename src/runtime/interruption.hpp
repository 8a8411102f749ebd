#pragma once

// A wait inside a driver cannot be interrupted. So if the embedding program wants to handle Ctrl-C,
// the main thread polls instead. Other threads wait as usual, because only the main thread handles
// Python's signals.

#include "support/function_ref.hpp"

namespace devferry::detail {

/// Sets a function to call periodically during a long wait, with no lock held. It interrupts the
/// wait by throwing.
void set_interruption_check(void (*check)());

/// Polls until `has_ended` is true. Returns at once if this thread cannot be interrupted, so the
/// caller must follow it with an ordinary wait.
void poll_interruptibly(FunctionRef<bool()> has_ended);

}  // namespace devferry::detail
