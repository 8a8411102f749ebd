#include "serial/io/chunks.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <utility>

#include "threads/thread_pool.hpp"

namespace devferry::detail {
namespace {

/// Limits the total staging memory. Additional threads would only wait for the file system.
constexpr int kMaxThreads = 8;
constexpr std::int64_t kRoundBytes = 64 * kMiB;
constexpr std::size_t kRoundChunks = 1024;

}  // namespace

ChunkRunner::ChunkRunner(std::int64_t total, const Progress& progress)
    : progress_(progress), total_(total), scratches_(std::min(thread_count(), kMaxThreads)) {
  report();
}

void ChunkRunner::add(std::int64_t nbytes, std::function<void(Scratch&)> work) {
  if (waiting_bytes_ >= kRoundBytes || waiting_.size() >= kRoundChunks) {
    finish();
    report();
  }
  waiting_.push_back(std::move(work));
  waiting_bytes_ += nbytes;
}

void ChunkRunner::finish() {
  const std::size_t count = waiting_.size();
  std::vector<std::exception_ptr> failures(count);
  std::atomic<std::size_t> next = 0;
  parallel_for(std::min(std::ssize(scratches_), std::ssize(waiting_)), [&](std::int64_t thread) {
    std::size_t latest = 0;
    try {
      for (std::size_t i = next++; i < count; i = next++) {
        latest = i;
        waiting_[i](scratches_[thread]);
      }
      scratches_[thread].flush();
    } catch (...) {
      failures[latest] = std::current_exception();
      next = count;
    }
  });
  waiting_.clear();
  done_ += std::exchange(waiting_bytes_, 0);
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

void ChunkRunner::report() const {
  if (progress_) progress_(done_, total_);
}

void Chunker::add(std::size_t tensor, ByteRange bytes, bool is_on_host) {
  const std::int64_t chunk_bytes =
      is_on_host && bytes.size() <= kSmallChunk ? kSmallChunk : large_chunk_;
  for (std::int64_t done = 0; done < bytes.size(); done += chunk_bytes) {
    const std::int64_t nbytes = std::min(chunk_bytes, bytes.size() - done);
    const std::int64_t position = bytes.begin + done;
    if (open_.bytes.end != position || open_.bytes.size() + nbytes > chunk_bytes) flush();
    if (open_.segments.empty()) open_.bytes = {position, position};
    open_.bytes.end += nbytes;
    open_.segments.push_back({tensor, {done, done + nbytes}});
  }
}

void Chunker::flush() {
  if (open_.segments.empty()) return;
  const std::int64_t nbytes = open_.bytes.size();
  runner_.add(nbytes, [&work = work_, chunk = std::exchange(open_, {})](Scratch& scratch) {
    work(chunk, scratch);
  });
}

}  // namespace devferry::detail
