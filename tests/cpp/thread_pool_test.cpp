#include <gtest/gtest.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <latch>
#include <stdexcept>
#include <thread>
#include <vector>

#include "threads/thread_pool.hpp"

namespace devferry::detail {
namespace {

#ifdef __SANITIZE_THREAD__
constexpr bool kThreadSanitizer = true;
#elif defined(__has_feature)
constexpr bool kThreadSanitizer = __has_feature(thread_sanitizer);
#else
constexpr bool kThreadSanitizer = false;
#endif

bool visits_each_index_once(std::size_t count) {
  std::vector<int> visits(count);
  parallel_for(std::ssize(visits),
               [&](std::int64_t index) { ++visits[static_cast<std::size_t>(index)]; });
  return std::ranges::all_of(visits, [](int times) { return times == 1; });
}

/// The child is killed if it hangs.
bool holds_in_forked_child(FunctionRef<bool()> check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST(ThreadPool, VisitsEachIndexOnce) {
  for (const std::size_t count : {0U, 1U, 2U, 1000U}) EXPECT_TRUE(visits_each_index_once(count));
}

TEST(ThreadPool, ServesConcurrentAndNestedCallers) {
  std::atomic<int> correct = 0;
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      parallel_for(200, [&](std::int64_t) { correct += visits_each_index_once(50) ? 1 : 0; });
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(correct, 800);
}

TEST(ThreadPool, AForkedChildGetsWorkersOfItsOwn) {
  if (kThreadSanitizer) GTEST_SKIP() << "ThreadSanitizer cannot start threads after a fork";
  ASSERT_TRUE(visits_each_index_once(100));
  EXPECT_TRUE(holds_in_forked_child([] {
    setenv("DEVFERRY_NUM_THREADS", "3", 1);
    std::latch all_running(3);
    parallel_for(3, [&](std::int64_t) { all_running.arrive_and_wait(); });
    return thread_count() == 3;
  }));
}

TEST(ThreadPool, CountFollowsAffinity) {
  EXPECT_TRUE(holds_in_forked_child([] {
    unsetenv("DEVFERRY_NUM_THREADS");
    cpu_set_t one_cpu;
    CPU_ZERO(&one_cpu);
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one_cpu);
    return sched_setaffinity(0, sizeof one_cpu, &one_cpu) == 0 && thread_count() == 1;
  }));
}

TEST(ThreadPool, RefusesASettingThatIsNoCount) {
  EXPECT_EQ(choose_thread_count("7"), 7);
  EXPECT_EQ(choose_thread_count(""), choose_thread_count(nullptr));
  for (const char* setting : {"0", "-2", "many", "4x", "1.5", "5000", "99999999999999999999"}) {
    EXPECT_THROW(choose_thread_count(setting), std::invalid_argument) << setting;
  }
}

}  // namespace
}  // namespace devferry::detail
