#pragma once

// The background saves of this process: how many there may be, which waits for which, and who
// learns of a failure.

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "support/fork.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// What decides the earlier saves that a save has to follow.
struct Turn {
  std::string place;  ///< Equal for saves to one file or folder.
  /// Set for a collective save. Those keep their order, since they may share a communicator.
  std::optional<int> rank = std::nullopt;
  std::thread::id caller = std::this_thread::get_id();
};

/// Thread-safe.
class SaveJob {
 public:
  using Work = std::function<void()>;

  /// Waits until there is room for a snapshot, and calls `prepare` to take it. The work that this
  /// returns runs on a thread of its own, when its turn comes.
  static std::shared_ptr<SaveJob> start(Turn turn, FunctionRef<Work()> prepare);

  /// The same for work that has no snapshot, and whose failure the caller knows of already.
  static void start_unwatched(Turn turn, Work work);

  explicit SaveJob(Turn turn) : turn_(std::move(turn)) {}
  ~SaveJob() { report_if_unseen(); }
  SaveJob(const SaveJob&) = delete;
  SaveJob& operator=(const SaveJob&) = delete;

  const Turn& turn() const { return turn_; }
  bool is_done() const { return is_done_; }

  /// False in a child that was forked after the job had started. It does not run there.
  bool is_ours() const { return generation_ == fork_generation(); }

  /// Waits for the end, whether or not the job fails. Throws `Error` if it will never come.
  void wait() const;

  /// Null if the job succeeded. It must be done.
  const std::exception_ptr& failure() const { return failure_; }

  /// Records that the program has been given the failure. Returns whether it had been before.
  bool mark_seen() { return is_seen_.exchange(true); }

  /// Prints the failure, if there is one that nobody has seen.
  void report_if_unseen() noexcept;

 private:
  using Jobs = std::vector<std::shared_ptr<SaveJob>>;

  static void launch(std::shared_ptr<SaveJob> job, Jobs earlier, Work work);
  void finish();

  const Turn turn_;
  const unsigned generation_ = fork_generation();
  std::exception_ptr failure_;
  std::string message_;
  std::atomic<bool> is_seen_ = false;
  std::atomic<bool> is_done_ = false;
  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
};

/// Whether any may be in flight. It is quicker to ask than to make a `Turn`.
bool has_background_saves();

/// Waits for the background saves that a blocking one has to follow.
void wait_for_turn(const Turn& turn);

/// Waits for all background saves.
void wait_for_saves();

/// Waits for all background saves, and prints the failures that nobody has seen.
void finish_saves();

/// `finish_saves` runs at exit, unless the embedding program says here that it calls it itself.
void leave_exit_to_program();

}  // namespace devferry::detail
