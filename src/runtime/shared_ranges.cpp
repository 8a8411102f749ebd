#include "runtime/shared_ranges.hpp"

#include <atomic>
#include <map>
#include <utility>

#include "runtime/interval_tree.hpp"
#include "runtime/sharers.hpp"
#include "support/fork.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {
namespace {

/// Takes the place of a stream, for memory that has only a fence left of it.
constexpr const void* kFenced = nullptr;

std::atomic<bool> is_any_listed{false};

/// Nothing tells the index when memory is freed or a stream is retired. Searches drop the stale
/// listings that they meet, and a sweep now and then drops the rest.
class Index {
 public:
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

  void add(const std::shared_ptr<Memory>& memory, const void* stream) {
    forget_parent();
    if (listings_.size() >= next_sweep_) {
      visit(kAllBytes, [](const Listing&) { return Verdict{}; });
      next_sweep_ = (2 * listings_.size()) + 16;
    }
    const std::int64_t start = position_of(*memory).offset;
    // The weak pointer keeps the key from being reused, because `Memory` is made by `make_shared`.
    const auto [place, is_new] = listings_.try_emplace(
        {memory.get(), stream},
        Listing{memory, stream, {start, start + memory->nbytes}, memory.get()});
    if (is_new) trees_[stream].insert(entry_of(place->second));
    is_any_listed = true;
  }

  /// Calls `judge` for listings of live memory that overlap `range`.
  void visit(ByteRange range, FunctionRef<Verdict(const Listing&)> judge) {
    forget_parent();
    std::vector<const Listing*> stale;
    for (const auto& [stream, tree] : trees_) {
      tree.any_of(range, [&](const IntervalTree::Entry& entry) {
        const auto* listing = reinterpret_cast<const Listing*>(entry.number);
        const Verdict verdict =
            listing->memory.expired() ? Verdict{.is_stale = true} : judge(*listing);
        if (verdict.is_stale) stale.push_back(listing);
        return verdict.is_enough;
      });
    }
    for (const Listing* listing : stale) {
      const auto tree = trees_.find(listing->stream);
      tree->second.erase(entry_of(*listing));
      if (tree->second.empty()) trees_.erase(tree);
      listings_.erase({listing->key, listing->stream});
    }
    is_any_listed = !listings_.empty();
  }

  Mutex mutex;

 private:
  static IntervalTree::Entry entry_of(const Listing& listing) {
    return {listing.range, reinterpret_cast<std::uintptr_t>(&listing)};
  }

  /// A forked child cannot use the streams, and may have other memory at those addresses.
  void forget_parent() {
    if (std::exchange(generation_, fork_generation()) == fork_generation()) return;
    trees_.clear();
    listings_.clear();
  }

  std::map<std::pair<const Memory*, const void*>, Listing> listings_;
  std::map<const void*, IntervalTree> trees_;  ///< By stream.
  std::size_t next_sweep_ = 0;
  unsigned generation_ = fork_generation();
};

Index& shared_ranges() {
  static Index& instance = *new Index;
  return instance;
}

}  // namespace

void list_as_shared(const std::shared_ptr<Memory>& memory, const void* stream) {
  if (stream == nullptr || memory->region.start.address == nullptr) return;
  // The sharers outlive a sub-buffer, so list the block that they belong to.
  const std::shared_ptr<Memory> whole = memory->whole.lock();
  const auto& listed = whole && whole->region.sharers == memory->region.sharers ? whole : memory;
  if (listed->nbytes == 0) return;
  const std::scoped_lock lock(shared_ranges().mutex);
  shared_ranges().add(listed, stream);
}

bool may_be_shared(const Footprint& footprint) {
  if (!is_any_listed.load() || footprint.space != nullptr) return false;
  bool is_found = false;
  const std::scoped_lock lock(shared_ranges().mutex);
  shared_ranges().visit(footprint.range, [&](const Index::Listing&) {
    is_found = true;
    return Index::Verdict{.is_enough = true};
  });
  return is_found;
}

void find_shared(const Footprint& footprint, Memories& found) {
  if (!is_any_listed.load() || footprint.space != nullptr) return;
  Memories fenced;  // No memory is released under the lock: `found` has these too.
  const std::scoped_lock lock(shared_ranges().mutex);
  shared_ranges().visit(footprint.range, [&](const Index::Listing& listing) -> Index::Verdict {
    std::shared_ptr<Memory> memory = listing.memory.lock();
    if (!memory) return {.is_stale = true};
    const Sharers& sharers = *found.emplace_back(memory)->region.sharers;
    if (listing.stream == kFenced) return {.is_stale = !sharers.has_work()};
    if (sharers.follows(listing.stream)) return {.is_enough = true};
    if (sharers.has_work()) fenced.push_back(std::move(memory));
    return {.is_stale = true};
  });
  for (const std::shared_ptr<Memory>& memory : fenced) shared_ranges().add(memory, kFenced);
}

}  // namespace devferry::detail
