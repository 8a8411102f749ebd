#include "runtime/shareable/segment.hpp"

#include <algorithm>
#include <exception>
#include <iterator>
#include <vector>

#include "runtime/mirrors.hpp"
#include "runtime/shareable/caretaker.hpp"
#include "support/random.hpp"

namespace devferry::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// Each unused segment that is kept warm costs a descriptor or two.
constexpr std::size_t kMostUnusedSegments = 32;

/// A sweep asks the kernel about every lock, so the next one waits this many times as long as it
/// took.
constexpr int kRestPerSweep = 200;

}  // namespace

/// What a closed segment had. It is destroyed without the lock, because that can take a while.
struct Segment::Remains {
  std::shared_ptr<Segment> segment = nullptr;
  MemoryFile file = MemoryFile();
  Descriptor on_device = Descriptor();
  std::array<Mapping, 2> mappings = {};
};

/// The open segments of this process.
class Segment::Registry {
 public:
  static Registry& instance() {
    static Registry& only = *new Registry;
    return only;
  }

  /// Closes the unused segments, except for the `kept` that were used last.
  void close_unused(std::size_t kept, std::vector<Remains>& remains) {
    std::vector<Segment*> unused;
    for (const auto& [id, segment] : by_id) {
      if (segment->is_unused()) unused.push_back(segment.get());
    }
    std::ranges::sort(unused, std::greater(), &Segment::unused_since_);
    for (std::size_t i = kept; i < unused.size(); ++i) remains.push_back(unused[i]->close());
  }

  Mutex mutex;
  std::map<std::uint64_t, std::shared_ptr<Segment>> by_id;
  std::map<const std::byte*, Segment*> by_address;

 private:
  Registry() {
    add_fork_hooks({.before = [] { instance().hold_for_child(); },
                    .in_parent = [] { instance().leave_to_child(); },
                    .in_child = [] { instance().become_child(); }});
  }

  /// The child inherits arrays, so it has to hold their blocks from its first instant.
  void hold_for_child() {
    for (const auto& [id, segment] : by_id) {
      if (segment->held_.empty()) continue;
      try {
        segment->for_child_ = segment->file_.reopen();
        segment->lock_held_blocks(segment->for_child_);
      } catch (const std::exception&) {
        segment->for_child_ = MemoryFile();
        segment->shares_locks_ = true;
        try {
          segment->lock_held_blocks(segment->file_);  // An owner has not locked them yet.
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `fork` will fail too.
        }
      }
    }
  }

  void leave_to_child() {
    for (const auto& [id, segment] : by_id) segment->for_child_ = MemoryFile();
  }

  void become_child() {
    for (const auto& [id, segment] : by_id) {
      segment->is_owned_ = false;
      if (!segment->for_child_) continue;
      segment->file_ = std::exchange(segment->for_child_, MemoryFile());
      segment->shares_locks_ = false;
    }
    std::vector<Remains> remains;
    close_unused(0, remains);
  }
};

Hold::~Hold() {
  if (segment_) segment_->release(block_);
}

Hold Hold::beside(ByteRange block) const { return segment_->hold(block); }

Segment::Segment(const SegmentFacts& facts, MemoryFile file, Descriptor on_device)
    : facts_(facts), file_(std::move(file)), on_device_(std::move(on_device)) {}

std::shared_ptr<Segment> Segment::create(std::int64_t nbytes, ExportableMemory* device) {
  const bool is_on_device = device != nullptr;
  const SegmentFacts facts{random_number(), nbytes, is_on_device,
                           is_on_device ? device->identity() : DeviceIdentity()};
  Descriptor on_device = is_on_device ? device->allocate(nbytes) : Descriptor();
  Registry& registry = Registry::instance();
  const std::scoped_lock lock(registry.mutex);
  std::shared_ptr<Segment> segment(
      new Segment(facts, MemoryFile::create(is_on_device ? 0 : nbytes), std::move(on_device)));
  segment->file_.lock(segment->owners_byte());
  segment->is_owned_ = true;
  return registry.by_id[facts.id] = segment;
}

Hold Segment::receive(const SegmentFacts& facts, const MemoryFile& file, Descriptor on_device,
                      ByteRange block) {
  Registry& registry = Registry::instance();
  const std::scoped_lock lock(registry.mutex);
  auto known = registry.by_id.find(facts.id);
  if (known == registry.by_id.end()) {
    // `file` is the sender's opening, and has the sender's locks.
    std::shared_ptr<Segment> segment(new Segment(facts, file.reopen(), std::move(on_device)));
    known = registry.by_id.emplace(facts.id, std::move(segment)).first;
  }
  return known->second->add_hold(block);
}

std::optional<HeldBytes> Segment::find(const std::byte* address, std::int64_t nbytes) {
  Registry& registry = Registry::instance();
  const std::scoped_lock lock(registry.mutex);
  const auto next_mapping = registry.by_address.upper_bound(address);
  if (next_mapping == registry.by_address.begin()) return std::nullopt;
  const auto& [start, segment] = *std::prev(next_mapping);
  const std::int64_t offset = address - start;
  const auto next_block = segment->held_.upper_bound(offset);
  if (next_block == segment->held_.begin()) return std::nullopt;
  const auto& [begin, held] = *std::prev(next_block);
  if (nbytes > held.end - offset) return std::nullopt;
  return HeldBytes{segment->add_hold({begin, held.end}), offset};
}

void Segment::close_unused() {
  std::vector<Remains> remains;
  const std::scoped_lock lock(Registry::instance().mutex);
  Registry::instance().close_unused(0, remains);
}

void Segment::tend_inherited() {
  const std::scoped_lock lock(Registry::instance().mutex);
  for (const auto& [id, segment] : Registry::instance().by_id) {
    if (!segment->is_owned_) segment->start_tending();
  }
}

std::byte* Segment::address(ExportableMemory* device, bool readonly) {
  const std::scoped_lock mapping_lock(mapping_mutex_);
  Mapping& wanted = mappings_.at(readonly ? 1 : 0);
  if (wanted.start) return wanted.start.get();

  Mapping made{device != nullptr ? device->map(device_descriptor(), facts_.nbytes, readonly)
                                 : file_.map(facts_.nbytes, readonly)};
  std::byte* const earlier = mappings_.at(readonly ? 0 : 1).start.get();
  if (readonly || earlier != nullptr) {
    const std::int64_t shift = earlier != nullptr ? earlier - made.start.get() : 0;
    made.listing = list_mirror(made.start.get(), facts_.nbytes, {shift, readonly});
  }
  const std::scoped_lock lock(Registry::instance().mutex);
  Registry::instance().by_address[made.start.get()] = this;
  wanted = std::move(made);
  return wanted.start.get();
}

Hold Segment::hold(ByteRange block) {
  const std::scoped_lock lock(Registry::instance().mutex);
  return add_hold(block);
}

std::set<std::int64_t> Segment::take_released() {
  const std::scoped_lock lock(Registry::instance().mutex);
  return std::exchange(released_, {});
}

bool Segment::is_held_anywhere(ByteRange block) {
  const std::scoped_lock lock(Registry::instance().mutex);
  try_separating_locks();
  return shares_locks_ || held_.contains(block.begin) || file_.is_locked_elsewhere(block);
}

void Segment::disown() noexcept {
  Remains remains;
  const std::scoped_lock lock(Registry::instance().mutex);
  if (!std::exchange(is_owned_, false)) return;
  if (held_.empty()) {
    remains = close();
    return;
  }
  try {
    lock_held_blocks(file_);
    file_.unlock(owners_byte());
    start_tending();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): all of it lasts until `close`.
  }
}

Hold Segment::add_hold(ByteRange block) {
  if (!is_owned_) {
    start_tending();
    if (!held_.contains(block.begin)) file_.lock(block);
  }
  ++held_.try_emplace(block.begin, Held{block.end}).first->second.count;
  return {shared_from_this(), block};
}

void Segment::release(ByteRange block) noexcept {
  std::vector<Remains> remains;
  const std::scoped_lock lock(Registry::instance().mutex);
  const auto held = held_.find(block.begin);
  if (--held->second.count > 0) return;
  held_.erase(held);
  if (is_owned_) {
    released_.insert(block.begin);
    return;
  }
  if (!shares_locks_) file_.unlock(block);
  if (!held_.empty()) return;
  unused_since_ = Clock::now();
  if (!is_tended() || shares_locks_ || has_no_owner()) remains.push_back(close());
  Registry::instance().close_unused(kMostUnusedSegments, remains);
}

void Segment::start_tending() {
  if (is_tended()) return;
  repeat_in_background([weak = weak_from_this()] {
    const std::shared_ptr<Segment> segment = weak.lock();
    return segment && segment->tend();
  });
  tended_in_ = fork_generation();
}

/// Closes the segment once it has been unused for long, and frees what a dead owner would have.
bool Segment::tend() {
  Remains remains;
  MemoryFile observer;
  {
    const std::scoped_lock lock(Registry::instance().mutex);
    if (!file_) return false;
    try_separating_locks();
    if (held_.empty() && (has_no_owner() || Clock::now() - unused_since_ > kKeepWarmFor)) {
      remains = close();
      return false;
    }
    // A new opening sees this process's locks as well, even one that is taken meanwhile.
    if (!facts_.is_on_device && Clock::now() >= next_sweep_ && has_no_owner())
      observer = file_.reopen();
  }
  if (!observer) return true;
  const Clock::time_point start = Clock::now();
  const bool has_freed = observer.discard_unlocked({0, facts_.nbytes});
  if (!has_freed) next_sweep_ = start + ((Clock::now() - start) * kRestPerSweep);
  return true;
}

bool Segment::has_no_owner() const {
  return !shares_locks_ && !file_.is_locked_elsewhere(owners_byte());
}

void Segment::lock_held_blocks(const MemoryFile& opening) const {
  for (auto next = held_.begin(); next != held_.end();) {
    ByteRange run{next->first, next->first};
    for (; next != held_.end() && next->first == run.end; ++next) run.end = next->second.end;
    opening.lock(run);
  }
}

/// The other process keeps the old opening, with locks on all that it has inherited.
void Segment::try_separating_locks() noexcept {
  if (!shares_locks_) return;
  try {
    const MemoryFile own = file_.reopen();
    if (is_owned_) {
      own.lock(owners_byte());
    } else {
      lock_held_blocks(own);
    }
    const MemoryFile old = file_.exchange(own);
    if (is_owned_) old.unlock(owners_byte());
    shares_locks_ = false;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it is tried again later.
  }
}

Segment::Remains Segment::close() {
  Registry& registry = Registry::instance();
  for (const Mapping& mapping : mappings_) registry.by_address.erase(mapping.start.get());
  return {std::move(registry.by_id.extract(facts_.id).mapped()), std::move(file_),
          std::move(on_device_), std::move(mappings_)};
}

}  // namespace devferry::detail
