#include "runtime/shared_ranges.hpp"

#include <atomic>
#include <map>
#include <set>
#include <utility>

#include "runtime/device_state.hpp"
#include "runtime/interval_tree.hpp"
#include "runtime/sharers.hpp"
#include "support/fork.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {
namespace {

/// Takes the place of a stream, for memory that has only a fence left of it.
constexpr const void* kFenced = nullptr;

/// Takes the place of a stream, for memory whose raw address is in use. It differs from the default
/// stream's identity, because such memory does not follow that stream.
const void* raw_use_of(const Sharers& sharers) { return sharers.default_stream().get(); }

/// Nothing tells the index when memory is freed or a stream is retired. Searches drop the stale
/// listings that they meet, and a sweep now and then drops the rest.
class Index {
 public:
  /// Keeps `is_any_listed` up to date.
  explicit Index(std::atomic<bool>& is_any_listed) : is_any_listed_(is_any_listed) {}

  void add(const std::shared_ptr<Memory>& memory, const void* stream) {
    const std::scoped_lock lock(mutex_);
    forget_parent();
    if (listings_.size() >= next_sweep_) {
      visit(kAllBytes, [](const Listing&) { return Verdict{}; });
      next_sweep_ = (2 * listings_.size()) + 16;
    }
    insert(memory, stream);
  }

  bool overlaps(ByteRange range) {
    if (!is_any_listed_.load()) return false;
    const std::scoped_lock lock(mutex_);
    forget_parent();
    for (;;) {
      const Listing* first = nullptr;
      all_.any_of(range, [&](const IntervalTree::Entry& entry) {
        first = &listing_of(entry);
        return true;
      });
      if (first == nullptr || !first->memory.expired()) return first != nullptr;
      erase(*first);
    }
  }

  void find(ByteRange range, Memories& found) {
    if (!is_any_listed_.load()) return;
    Memories fenced;  // No memory is released under the lock: `found` has these too.
    const std::scoped_lock lock(mutex_);
    forget_parent();
    visit(range, [&](const Listing& listing) -> Verdict {
      std::shared_ptr<Memory> memory = listing.memory.lock();
      if (!memory) return {.is_stale = true};
      const Sharers& sharers = *found.emplace_back(memory)->region.sharers;
      if (listing.stream == kFenced) return {.is_stale = !sharers.has_work()};
      if (listing.stream == raw_use_of(sharers)) return {.is_enough = true};
      // After the loan, the stream is about to be retired, and would not be held back for others.
      if (sharers.follows(listing.stream)) return {.is_enough = sharers.is_on_loan()};
      if (sharers.has_work()) fenced.push_back(std::move(memory));
      return {.is_stale = true};
    });
    for (const std::shared_ptr<Memory>& memory : fenced) insert(memory, kFenced);
  }

 private:
  struct Listing {
    std::weak_ptr<Memory> memory;
    const void* stream = nullptr;
    ByteRange range;
    const Memory* key = nullptr;
  };

  struct Verdict {
    bool is_stale = false;
    bool is_enough = false;  ///< The other listings of this stream need no visit.
  };

  static IntervalTree::Entry entry_of(const Listing& listing) {
    return {listing.range, reinterpret_cast<std::uintptr_t>(&listing)};
  }

  static const Listing& listing_of(const IntervalTree::Entry& entry) {
    return *reinterpret_cast<const Listing*>(entry.number);
  }

  void insert(const std::shared_ptr<Memory>& memory, const void* stream) {
    // The weak pointer keeps the key from being reused, because `Memory` is made by `make_shared`.
    const auto [place, is_new] = listings_.try_emplace(
        {memory.get(), stream}, Listing{memory, stream, range_of(*memory), memory.get()});
    if (!is_new) return;
    all_.insert(entry_of(place->second));
    by_stream_[stream].insert(entry_of(place->second));
    is_any_listed_ = true;
  }

  void erase(const Listing& listing) {
    all_.erase(entry_of(listing));
    const auto tree = by_stream_.find(listing.stream);
    tree->second.erase(entry_of(listing));
    if (tree->second.empty()) by_stream_.erase(tree);
    listings_.erase({listing.key, listing.stream});
    is_any_listed_ = !listings_.empty();
  }

  /// The streams that have a listing in `range`, or all streams if naming those is cheaper.
  std::set<const void*> streams_in(ByteRange range) const {
    std::set<const void*> streams;
    std::size_t count = 0;
    const bool is_crowded = all_.any_of(range, [&](const IntervalTree::Entry& entry) {
      streams.insert(listing_of(entry).stream);
      return ++count > by_stream_.size();
    });
    if (is_crowded) {
      for (const auto& [stream, tree] : by_stream_) streams.insert(stream);
    }
    return streams;
  }

  /// Calls `judge` for listings of live memory that overlap `range`.
  void visit(ByteRange range, FunctionRef<Verdict(const Listing&)> judge) {
    std::vector<const Listing*> stale;
    for (const void* stream : streams_in(range)) {
      by_stream_.at(stream).any_of(range, [&](const IntervalTree::Entry& entry) {
        const Listing& listing = listing_of(entry);
        const Verdict verdict =
            listing.memory.expired() ? Verdict{.is_stale = true} : judge(listing);
        if (verdict.is_stale) stale.push_back(&listing);
        return verdict.is_enough;
      });
    }
    for (const Listing* listing : stale) erase(*listing);
  }

  /// A forked child cannot use the streams, and may have other memory at those addresses.
  void forget_parent() {
    if (std::exchange(generation_, fork_generation()) == fork_generation()) return;
    while (!listings_.empty()) erase(listings_.begin()->second);
  }

  std::atomic<bool>& is_any_listed_;
  Mutex mutex_;
  std::map<std::pair<const Memory*, const void*>, Listing> listings_;
  IntervalTree all_;
  std::map<const void*, IntervalTree> by_stream_;
  std::size_t next_sweep_ = 0;
  unsigned generation_ = fork_generation();
};

/// There are two, so that sharing device memory costs work on the host nothing.
struct Indexes {
  std::atomic<bool> is_device_memory_listed = false;
  Index on_host{is_host_memory_listed};
  Index on_devices{is_device_memory_listed};
};

Indexes& indexes() {
  static Indexes& instance = *new Indexes;
  return instance;
}

}  // namespace

void list_as_shared(const std::shared_ptr<Memory>& memory, const void* stream) {
  if (stream == nullptr || memory->region.start.address == nullptr) return;
  // The sharers outlive a sub-buffer, so list the block that they belong to.
  const std::shared_ptr<Memory> whole = memory->whole.lock();
  const auto& listed = whole && whole->region.sharers == memory->region.sharers ? whole : memory;
  if (listed->nbytes == 0) return;
  (listed->region.host_accessible ? indexes().on_host : indexes().on_devices).add(listed, stream);
}

void list_as_raw(const std::shared_ptr<Memory>& memory) {
  // Every other import of a GPU's memory counts as raw by itself.
  if (memory->region.host_accessible) list_as_shared(memory, raw_use_of(*memory->region.sharers));
}

bool may_be_shared_on_host(ByteRange addresses) { return indexes().on_host.overlaps(addresses); }

bool may_be_shared(const Memory& memory, ByteRange range) {
  if (memory.region.start.address == nullptr) return false;
  return may_be_shared_on_host(range) ||
         (!memory.device.state().is_cpu() && indexes().on_devices.overlaps(range));
}

void find_shared(const Access& access, Memories& found) {
  if (access.space != nullptr) return;
  indexes().on_host.find(access.range, found);
  if (!access.memory->device.state().is_cpu()) indexes().on_devices.find(access.range, found);
}

}  // namespace devferry::detail
