#include "runtime/sharers.hpp"

#include <algorithm>
#include <exception>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/interruption.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// Bounds the cost of a call, in a program that makes a new stream for every step.
constexpr std::size_t kMaxStreams = 16;

/// A fence that cannot be queried counts as pending, so that whoever waits for it gets the error.
bool is_done(Fence& fence) {
  try {
    return fence.done();
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

void refuse_capture() {
  fail<DeviceError>("devferry's work cannot be part of a graph, and a stream that it would be ",
                    "ordered with is under graph capture; nothing was changed, so make this call ",
                    "before the capture or after it");
}

Sharers::Sharers(std::shared_ptr<Stream> default_stream, Fences inherited)
    : default_stream_(std::move(default_stream)),
      has_work_(!inherited.empty()),
      fences_(inherited),
      inherited_(std::move(inherited)) {}

void Sharers::expose(Exposure exposure) {
  Exposure known = exposure_.load();
  while (known < exposure && !exposure_.compare_exchange_weak(known, exposure)) {
  }
}

void Sharers::end_loan() noexcept {
  if (--loans_ > 0 || !is_usable()) return;
  // A borrower that was on another stream at the export may have moved to the default one since.
  expose(Exposure::Limited);
  if (default_stream_) follow(default_stream_);
  retire_streams(0);
  pending_fences();
}

void Sharers::follow(std::shared_ptr<Stream> stream) {
  const auto identity = [](const auto& one) { return one ? one->identity() : nullptr; };
  bool is_full = false;
  {
    const std::scoped_lock lock(mutex_);
    const auto known = std::ranges::find(streams_, identity(stream), identity);
    if (known != streams_.end()) {
      std::rotate(known, known + 1, streams_.end());
    } else {
      streams_.push_back(std::move(stream));
    }
    is_full = streams_.size() > kMaxStreams;
    has_work_ = true;
  }
  if (is_full) retire_streams(kMaxStreams);
}

void Sharers::add(std::shared_ptr<Fence> fence) {
  const std::scoped_lock lock(mutex_);
  fences_.push_back(std::move(fence));
  has_work_ = true;
}

Streams Sharers::streams() const {
  const std::scoped_lock lock(mutex_);
  return streams_;
}

Fences Sharers::pending_fences() {
  if (!has_work()) return {};
  Fences done;
  {
    const std::scoped_lock lock(mutex_);
    done = fences_;
  }
  std::erase_if(done, [](const auto& fence) { return !is_done(*fence); });
  const std::scoped_lock lock(mutex_);
  for (const std::shared_ptr<Fence>& fence : done) {
    std::erase(fences_, fence);
    std::erase(inherited_, fence);
  }
  has_work_ = !fences_.empty() || !streams_.empty();
  return fences_;
}

void Sharers::finish_inherited() {
  if (!has_work() || !is_usable()) return;
  Fences inherited;
  {
    const std::scoped_lock lock(mutex_);
    inherited = inherited_;
  }
  if (inherited.empty()) return;
  run_unlocked([&] {
    for (const std::shared_ptr<Fence>& fence : inherited) fence->wait();
  });
  pending_fences();
}

bool Sharers::close() noexcept {
  if (!is_usable()) return false;
  const bool was_exposed = exposure_.exchange(Exposure::Private) != Exposure::Private;
  const bool was_on_loan = loans_.exchange(0) > 0;
  if ((was_exposed || was_on_loan) && default_stream_) follow(default_stream_);
  if (!has_work()) return true;
  retire_streams(0);
  return streams().empty();
}

void Sharers::finish() noexcept {
  if (!is_usable()) return;
  for (const std::shared_ptr<Fence>& fence : pending_fences()) {
    try {
      fence->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the work has ended either way.
    }
  }
}

void Sharers::retire_streams(std::size_t kept) noexcept {
  Streams oldest = streams();
  oldest.resize(oldest.size() - std::min(kept, oldest.size()));
  for (const std::shared_ptr<Stream>& stream : oldest) {
    try {
      if (stream && stream->is_capturing()) continue;
      if (stream) add(stream->record());
    } catch (const std::exception&) {
      continue;
    }
    const std::scoped_lock lock(mutex_);
    // Another thread may have begun a loan meanwhile, which needs the stream.
    if (kept > 0 || !is_on_loan()) std::erase(streams_, stream);
  }
}

}  // namespace devferry::detail
