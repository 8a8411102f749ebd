#include "runtime/sharers.hpp"

#include <algorithm>
#include <exception>
#include <optional>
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

std::shared_ptr<Sharers> Sharers::successor() const {
  auto next = std::make_shared<Sharers>(common_);
  const std::scoped_lock lock(mutex_);
  next->fences_ = fences_;
  for (const Retired& retired : fences_) next->inherited_.push_back(retired.fence);
  next->has_work_ = !fences_.empty();
  return next;
}

void Sharers::expose(Exposure exposure) {
  Exposure known = exposure_.load();
  while (known < exposure && !exposure_.compare_exchange_weak(known, exposure)) {
  }
}

void Sharers::end_loan() noexcept {
  if (--loans_ > 0 || !is_usable()) return;
  // A borrower that was on another stream at the export may have moved to the default one since.
  expose(Exposure::Limited);
  if (default_stream()) follow(default_stream());
  retire_all_but_every_stream();
}

bool Sharers::follow(std::shared_ptr<Stream> stream) {
  bool is_new = false;
  std::optional<std::shared_ptr<Stream>> surplus;
  {
    const std::scoped_lock lock(mutex_);
    const auto known = std::ranges::find(streams_, identity_of(stream), identity_of);
    is_new = known == streams_.end();
    if (is_new) {
      streams_.push_back(std::move(stream));
    } else {
      std::rotate(known, known + 1, streams_.end());
    }
    if (streams_.size() > kMaxStreams) surplus = streams_.front();
    has_work_ = true;
  }
  if (surplus) retire(*surplus);
  return is_new;
}

bool Sharers::follows(const void* identity) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count(streams_, identity, identity_of) > 0;
}

void Sharers::add(std::shared_ptr<Fence> fence) {
  const std::scoped_lock lock(mutex_);
  fences_.push_back({nullptr, std::move(fence)});
  has_work_ = true;
}

Streams Sharers::followed() const {
  const std::scoped_lock lock(mutex_);
  return streams_;
}

Streams Sharers::streams() {
  if (!is_on_loan()) retire_streams();
  return followed();
}

Fences Sharers::pending_fences() {
  if (!has_work()) return {};
  const auto all = [this] {
    Fences fences;
    for (const Retired& retired : fences_) fences.push_back(retired.fence);
    return fences;
  };
  Fences done;
  {
    const std::scoped_lock lock(mutex_);
    done = all();
  }
  std::erase_if(done, [](const auto& fence) { return !is_done(*fence); });
  const std::scoped_lock lock(mutex_);
  std::erase_if(fences_,
                [&](const Retired& one) { return std::ranges::count(done, one.fence) > 0; });
  has_work_ = !fences_.empty() || !streams_.empty();
  return all();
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
  const std::scoped_lock lock(mutex_);
  inherited_.clear();
}

bool Sharers::close() noexcept {
  if (!is_usable()) return false;
  const bool was_exposed = exposure_.exchange(Exposure::Private) != Exposure::Private;
  const bool was_on_loan = loans_.exchange(0) > 0;
  if (!was_exposed && !was_on_loan && !has_work()) return true;
  retire_all_but_every_stream();
  if ((was_exposed || was_on_loan) && common_.every) follow(common_.every);
  return followed().empty();
}

bool Sharers::retire_streams() noexcept {
  if (!is_usable()) return false;
  for (const std::shared_ptr<Stream>& stream : followed()) retire(stream);
  return followed().empty();
}

void Sharers::finish() noexcept {
  if (!is_usable()) return;
  for (const std::shared_ptr<Fence>& fence : pending_fences()) wait_ignoring_failure(*fence);
}

void Sharers::retire_all_but_every_stream() noexcept {
  for (const std::shared_ptr<Stream>& stream : followed()) {
    if (!stream || identity_of(stream) != identity_of(common_.every)) retire(stream);
  }
}

// A stream that cannot take a fence now stays followed.
void Sharers::retire(const std::shared_ptr<Stream>& stream) noexcept {
  const void* identity = identity_of(stream);
  std::shared_ptr<Fence> older;
  std::shared_ptr<Fence> fence;
  try {
    if (stream && stream->is_capturing()) return;
    if (stream) {
      {
        const std::scoped_lock lock(mutex_);
        const auto found = std::ranges::find(fences_, identity, &Retired::stream);
        if (found != fences_.end()) older = found->fence;
      }
      // The older fence may be that of a destroyed stream which had the same handle.
      if (older && identity != identity_of(common_.every)) stream->wait(older);
      fence = stream->record();
    }
  } catch (const std::exception&) {
    return;
  }
  const std::scoped_lock lock(mutex_);
  std::erase_if(fences_, [&](const Retired& one) { return one.fence == older; });
  if (fence) fences_.push_back({identity, std::move(fence)});
  // Another thread may have begun a loan meanwhile, which needs the stream.
  if (!is_on_loan() || streams_.size() > kMaxStreams) std::erase(streams_, stream);
}

void release_after_sharers(Region& region) noexcept {
  if (!region.sharers) return;
  if (!region.sharers->close()) region.sharers->retire_streams();
  // A driver's free may wait for the whole device, but does not promise to.
  run_unlocked([&] {
    region.sharers->finish();
    region.keeper = nullptr;
  });
}

}  // namespace devferry::detail
