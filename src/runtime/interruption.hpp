#pragma once

// What an embedding program such as Python needs from a thread that waits.
//
// A wait inside a driver cannot be interrupted. So if the program wants to handle Ctrl-C, the main
// thread polls instead. Other threads wait as usual, because only the main thread handles Python's
// signals.

#include <chrono>

#include "runtime/backend.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// The interval between interruption checks: too short for a person to notice, and long enough that
/// the cost of taking the GIL is negligible.
inline constexpr std::chrono::milliseconds kCheckEvery{50};

/// Sets a function to call periodically during a long wait, with no lock held. It interrupts the
/// wait by throwing.
void set_interruption_check(void (*check)());

/// Runs that check, if this thread can be interrupted.
void check_interruption();

/// Polls until `has_ended` is true. Returns at once if this thread cannot be interrupted, so the
/// caller must follow it with an ordinary wait.
void poll_interruptibly(FunctionRef<bool()> has_ended);

/// Like `fence.wait()`, but an exception from the interruption check ends the wait.
void wait_interruptibly(Fence& fence);

/// Like `fence.wait()`, where a failure of the work is someone else's to report.
void wait_ignoring_failure(Fence& fence);

/// Sets a function that runs its argument without the program's global lock, whether or not the
/// calling thread holds that lock.
void set_unlocker(void (*unlocker)(FunctionRef<void()>));

/// Runs `work`, which may wait for a device, through the unlocker. It is for code that callers
/// reach without expecting a wait, such as destructors. No lock of devferry's may be held.
void run_unlocked(FunctionRef<void()> work);

}  // namespace devferry::detail
