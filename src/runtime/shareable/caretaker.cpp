#include "runtime/shareable/caretaker.hpp"

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <iterator>
#include <thread>
#include <utility>
#include <vector>

#include "support/fork.hpp"
#include "threads/signals_blocked.hpp"

namespace devferry::detail {
namespace {

using Chores = std::vector<std::function<bool()>>;

constexpr std::chrono::milliseconds kRest{250};

class Caretaker {
 public:
  Caretaker() {
    // Chores call drivers, which must not happen while those shut down.
    std::atexit([] { instance().stop(); });
  }

  static Caretaker& instance() {
    static Caretaker& only = *new Caretaker;
    return only;
  }

  void add(std::function<bool()> chore) {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(generation_, fork_generation()) != fork_generation()) {
      new_chores_.clear();
      is_running_ = false;
    }
    if (!is_running_) {
      const SignalsBlocked blocked;
      std::thread([this] { run(); }).detach();
      is_running_ = true;
    }
    new_chores_.push_back(std::move(chore));
  }

 private:
  void stop() {
    const std::scoped_lock lock(working_);
    is_stopped_ = true;
  }

  /// Adds the new chores to `chores`. If there are none at all, the thread has to end.
  bool gather(Chores& chores) {
    const std::scoped_lock lock(mutex_);
    std::ranges::move(new_chores_, std::back_inserter(chores));
    new_chores_.clear();
    is_running_ = !chores.empty();
    return is_running_;
  }

  static bool is_finished(const std::function<bool()>& chore) {
    try {
      return !chore();
    } catch (const std::exception&) {
      return false;  // It lacked memory or a descriptor, and may have them next time.
    }
  }

  void run() {
    for (Chores chores;;) {
      std::this_thread::sleep_for(kRest);
      const std::scoped_lock lock(working_);
      if (is_stopped_ || !gather(chores)) return;
      std::erase_if(chores, is_finished);
    }
  }

  Mutex mutex_;
  Chores new_chores_;
  bool is_running_ = false;
  unsigned generation_ = fork_generation();

  Mutex working_;  // Also keeps `fork` from copying the descriptors that a chore has open.
  bool is_stopped_ = false;
};

}  // namespace

void repeat_in_background(std::function<bool()> chore) {
  Caretaker::instance().add(std::move(chore));
}

}  // namespace devferry::detail
