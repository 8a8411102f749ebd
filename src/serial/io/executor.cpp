#include "serial/io/executor.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/device_state.hpp"
#include "runtime/interruption.hpp"
#include "support/arithmetic.hpp"
#include "threads/signals_blocked.hpp"
#include "threads/thread_pool.hpp"

namespace devferry::detail {
namespace {

constexpr std::int64_t kReportEvery = 64 * kMiB;
constexpr std::int64_t kStagingBudget = 96 * kMiB;
/// More threads than this would only wait for the file system's locks.
constexpr int kMaxBusyThreads = 8;

/// The threads of one `run_requests`. Starting them costs far less than a request, and leaves no
/// state behind for `fork` to break.
class Crew {
 public:
  Crew(std::size_t count, std::size_t depth, Request request) : count_(count), request_(request) {
    threads_.reserve(depth);
    const SignalsBlocked blocked;
    try {
      while (threads_.size() < depth) threads_.emplace_back([this] { serve(); });
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
    }
  }

  ~Crew() {
    next_ = count_;
    for (std::thread& thread : threads_) thread.join();
  }

  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  bool has_threads() const { return !threads_.empty(); }

  void wait(Meter& meter) {
    for (bool has_ended = false; !has_ended;) {
      std::unique_lock lock(mutex_);
      wanted_ = meter.until_report();
      const bool has_news = changed_.wait_for(
          lock, kCheckEvery, [&] { return ended_ == threads_.size() || unreported_ >= wanted_; });
      has_ended = ended_ == threads_.size();
      if (has_ended && failure_) std::rethrow_exception(failure_);
      const std::int64_t nbytes = std::exchange(unreported_, 0);
      lock.unlock();
      if (!has_news) check_interruption();
      meter.advance(nbytes);
    }
  }

 private:
  void serve() {
    pthread_setname_np(pthread_self(), "devferry-io");
    std::size_t index = 0;
    std::exception_ptr failure;
    try {
      Scratch scratch;
      while ((index = next_++) < count_) {
        const std::int64_t nbytes = request_(index, scratch);
        const std::scoped_lock lock(mutex_);
        unreported_ += nbytes;
        if (unreported_ >= wanted_) changed_.notify_one();
      }
      scratch.flush();
    } catch (...) {
      next_ = count_;
      failure = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    // The earliest request's failure wins, so that a damaged file always gives the same error.
    if (failure && (!failure_ || index < failed_index_)) {
      failure_.swap(failure);
      failed_index_ = index;
    }
    ++ended_;
    changed_.notify_one();
  }

  const std::size_t count_;
  const Request request_;
  std::atomic<std::size_t> next_ = 0;
  std::vector<std::thread> threads_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::int64_t unreported_ = 0;
  std::int64_t wanted_ = kReportEvery;  ///< The caller wakes once `unreported_` reaches this.
  std::size_t ended_ = 0;
  std::exception_ptr failure_;
  std::size_t failed_index_ = 0;
};

}  // namespace

Meter::Meter(std::int64_t total, const Progress& progress) : progress_(progress), total_(total) {
  if (progress_) progress_(0, total_);
}

std::int64_t Meter::until_report() const { return kReportEvery - (done_ % kReportEvery); }

void Meter::advance(std::int64_t nbytes) {
  while (nbytes >= until_report()) {
    nbytes -= until_report();
    done_ += until_report();
    if (progress_ && done_ < total_) progress_(done_, total_);
  }
  done_ += nbytes;
}

void Meter::finish() const {
  if (progress_) progress_(total_, total_);
}

int depth_for_cores() { return std::min(thread_count(), kMaxBusyThreads); }

int affordable_depth(Pace pace, bool is_staged_on_device) {
  const std::int64_t each = std::max<std::int64_t>(pace.request_bytes, 1) *
                            (is_staged_on_device ? BorrowedStream::kSlots : 1);
  return static_cast<int>(
      std::clamp<std::int64_t>(kStagingBudget / each, 1, std::max(pace.depth, 1)));
}

void run_requests(std::size_t count, int depth, Meter& meter, Request request) {
  if (count > 1 && depth > 1) {
    Crew crew(count, std::min<std::size_t>(count, depth), request);
    if (crew.has_threads()) {
      crew.wait(meter);
      return;
    }
  }
  Scratch scratch;
  for (std::size_t index = 0; index < count; ++index) meter.advance(request(index, scratch));
  scratch.flush();
}

}  // namespace devferry::detail
