#include "runtime/worker.hpp"

#include <condition_variable>
#include <deque>
#include <system_error>
#include <thread>
#include <utility>

#include "devferry/error.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace devferry::detail {

class Worker::Thread {
 public:
  class Mark;

  bool is_inherited() const { return generation_ != fork_generation(); }

  void post(std::function<void()> job) {
    const std::scoped_lock lock(mutex_);
    if (!thread_.joinable()) start();
    jobs_.push_back(std::move(job));
    ++posted_;
    begin_background_job();
    job_posted_.notify_one();
  }

  std::uint64_t posted() const { return posted_; }

  // `fork` waits for every job, so a thread inherited from the parent has no jobs left.
  bool has_finished(std::uint64_t count) {
    if (is_inherited()) return true;
    const std::scoped_lock lock(mutex_);
    return finished_ >= count;
  }

  void wait_for(std::uint64_t count) {
    if (is_inherited()) return;
    std::unique_lock lock(mutex_);
    job_finished_.wait(lock, [&] { return finished_ >= count; });
  }

  void stop() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
      job_posted_.notify_one();
    }
    if (thread_.joinable()) thread_.join();
  }

 private:
  void start() {
    try {
      thread_ = std::thread([this] { serve(); });
    } catch (const std::system_error& error) {
      fail<DeviceError>("a queue cannot start its thread: ", error.code().message(),
                        "; the process is at its limit of threads or memory, so use fewer queues");
    }
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_posted_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
      if (jobs_.empty()) return;
      std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
      job = nullptr;
      lock.lock();
      ++finished_;
      end_background_job();
      job_finished_.notify_all();
    }
  }

  const unsigned generation_ = fork_generation();
  // A plain mutex is enough, because a forked child never locks the mutex of an inherited thread.
  std::mutex mutex_;
  std::condition_variable job_posted_;
  std::condition_variable job_finished_;
  std::deque<std::function<void()>> jobs_;
  std::uint64_t posted_ = 0;
  std::uint64_t finished_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

class Worker::Thread::Mark final : public Fence {
 public:
  explicit Mark(std::shared_ptr<Thread> thread)
      : thread_(std::move(thread)), count_(thread_->posted()) {}

  bool done() override { return thread_->has_finished(count_); }
  void wait() override { thread_->wait_for(count_); }

 private:
  std::shared_ptr<Thread> thread_;
  std::uint64_t count_;
};

Worker::Worker() : thread_(std::make_shared<Thread>()) {}

Worker::~Worker() {
  forget_parents_thread();
  thread_->stop();
}

void Worker::post(std::function<void()> job) {
  forget_parents_thread();
  thread_->post(std::move(job));
}

std::shared_ptr<Fence> Worker::fence() { return std::make_shared<Thread::Mark>(thread_); }

void Worker::forget_parents_thread() {
  if (!thread_->is_inherited()) return;
  // Leak the old object. Its thread does not exist in the child, so it cannot be joined or
  // destroyed.
  new std::shared_ptr(std::exchange(thread_, std::make_shared<Thread>()));
}

}  // namespace devferry::detail
