#pragma once

// A back end for tests, which adds `delayed:0` and `delayed:1`. Its memory has no address, its work
// starts late, it offers no kernels for copies, and it aborts on any call that breaks the `Backend`
// contract. So a missing wait shows up as wrong data, and every copy must also work by transfers
// alone.

#include <atomic>
#include <cstdint>

namespace devferry::testing {

/// Counters and switches for tests, shared by both devices.
struct DelayedControls {
  std::atomic<std::int64_t> transfers{0};
  std::atomic<std::int64_t> transferred_bytes{0};
  std::atomic<std::int64_t> live_bytes{0};
  /// The next transfer is accepted, and then fails when its turn comes.
  std::atomic<bool> fail_next_transfer{false};
  /// No work starts while this is set.
  std::atomic<bool> paused{false};
};

DelayedControls& delayed_controls();

/// Registers the back end. Later calls do nothing.
void register_delayed_backend();

}  // namespace devferry::testing
