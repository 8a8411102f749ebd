#include "runtime/interruption.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "devferry/error.hpp"

namespace devferry::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// Poll by yielding for this long before sleeping. The shortest sleep takes about 60 microseconds,
/// which would be noticeable in a shorter wait.
constexpr std::chrono::microseconds kYieldFor{500};

/// After that, each sleep lasts the time waited so far divided by this, which bounds the delay that
/// polling adds.
constexpr int kSleepDivisor = 64;
constexpr std::chrono::milliseconds kLongestSleep{1};

std::atomic<void (*)()> interruption_check{nullptr};
std::atomic<void (*)(FunctionRef<void()>)> current_unlocker{nullptr};

/// glibc has `gettid` only from 2.30, and wheels are built for 2.28.
bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

}  // namespace

void set_interruption_check(void (*check)()) { interruption_check = check; }

void check_interruption() {
  const auto check = interruption_check.load();
  if (check != nullptr && is_main_thread()) check();
}

void poll_interruptibly(FunctionRef<bool()> has_ended) {
  const auto check = interruption_check.load();
  if (check == nullptr || has_ended() || !is_main_thread()) return;
  const Clock::time_point start = Clock::now();
  Clock::time_point checked = start;
  while (!has_ended()) {
    const Clock::time_point now = Clock::now();
    if (now - checked >= kCheckEvery) {
      check();
      checked = now;
    }
    if (now - start < kYieldFor) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(
          std::min<Clock::duration>((now - start) / kSleepDivisor, kLongestSleep));
    }
  }
}

void wait_interruptibly(Fence& fence) {
  poll_interruptibly([&] { return fence.done(); });
  fence.wait();
}

void wait_ignoring_failure(Fence& fence) {
  try {
    fence.wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the work has ended either way.
  }
}

void set_unlocker(void (*unlocker)(FunctionRef<void()>)) { current_unlocker = unlocker; }

void run_unlocked(FunctionRef<void()> work) {
  const auto unlocker = current_unlocker.load();
  unlocker != nullptr ? unlocker(work) : work();
}

}  // namespace devferry::detail
