#pragma once

// Runs file reads and writes on threads of their own. Those mostly wait, so the storage decides how
// many there are, and the threads that copy stay free for copies.

#include <cstddef>
#include <cstdint>

#include "devferry/checkpoint.hpp"
#include "serial/io/scratch.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// Reports the progress of one call: at its start, at each multiple of 64 MiB, and at its end.
class Meter {
 public:
  /// `progress` must outlive it.
  Meter(std::int64_t total, const Progress& progress);

  /// How many more bytes lead to the next report.
  std::int64_t until_report() const;

  void advance(std::int64_t nbytes);
  void finish() const;

 private:
  const Progress& progress_;
  std::int64_t total_;
  std::int64_t done_ = 0;
};

/// The depth for requests that wait for no storage, such as those that the page cache serves.
int depth_for_cores();

/// The pace's depth, lowered so that the staging memory of all threads stays within a fixed budget.
/// `is_staged_on_device` is whether any request goes through a device's pinned staging.
int affordable_depth(Pace pace, bool is_staged_on_device);

/// Carries out one request, and returns its share of the meter's total.
using Request = FunctionRef<std::int64_t(std::size_t index, Scratch& scratch)>;

/// Runs the requests below `count`, started in order and at most `depth` at a time. The calling
/// thread reports progress and checks for Ctrl-C. A failure stops new requests, and is rethrown
/// once the others have ended.
void run_requests(std::size_t count, int depth, Meter& meter, Request request);

}  // namespace devferry::detail
