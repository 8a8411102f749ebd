#include "runtime/shareable/arena.hpp"

#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <tuple>
#include <utility>

#include "devferry/error.hpp"
#include "hostcopy/pages.hpp"
#include "runtime/device_state.hpp"
#include "runtime/shareable/caretaker.hpp"
#include "runtime/shareable/regions.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// The kernel searches a file's locks one by one.
constexpr std::size_t kMostBlocksInSegment = 4096;

// Segments grow with the memory in use, so that a few descriptors serve any amount. The unused part
// of a host segment takes no memory. That of a device's does, so those grow more slowly.
constexpr std::int64_t kSmallestHostSegment = 64 * kMiB;
constexpr std::int64_t kDeviceGrowthDivisor = 4;

/// An allocation asks the kernel about this many returned blocks, and one more for each page that a
/// new block would need.
constexpr std::int64_t kLeastChecks = 8;
/// For each size. Allocations wait meanwhile.
constexpr std::size_t kChecksInBackground = 256;

struct DefaultArenas {
  Mutex mutex;
  std::map<const DeviceState*, std::shared_ptr<Arena>> by_device;
};

DefaultArenas& default_arenas() {
  static DefaultArenas& instance = *new DefaultArenas;
  return instance;
}

}  // namespace

Arena::Arena(Device device, MemoryKind kind, Limits limits)
    : device_(std::move(device)),
      kind_(kind),
      limits_(limits),
      on_device_(memory_for_sharing(device_, kind)),
      unit_(on_device_ != nullptr ? device_.state().info().alignment : sysconf(_SC_PAGESIZE)) {}

Arena::~Arena() {
  for (const Space& space : spaces_) space.segment->disown();
}

Arena& Arena::of(const Device& device) {
  const std::scoped_lock lock(default_arenas().mutex);
  auto& arenas = default_arenas().by_device;
  if (!arenas.contains(&device.state())) {
    auto made = std::make_shared<Arena>(device, MemoryKind::Device, Limits{.expires = true});
    arenas.emplace(&device.state(), std::move(made));
  }
  return *arenas.at(&device.state());
}

void Arena::trim_for(const DeviceState& device) {
  const std::scoped_lock lock(default_arenas().mutex);
  for (const auto& [state, arena] : default_arenas().by_device) {
    if (state == &device || state->is_cpu()) arena->trim();
  }
  Segment::close_unused();
}

Region Arena::lend(const Request& request) {
  std::int64_t size = request.exactly ? request.nbytes : size_class(request.nbytes);
  if (!has_room(size)) size = request.nbytes;
  std::unique_lock lock(mutex_);
  Block& block = take(size, request.exactly);
  Hold hold = block.space->segment->hold(block.range);
  const ByteRange missing{block.range.begin + block.committed,
                          block.range.begin + round_up(request.nbytes, unit_)};
  lock.unlock();

  if (on_device_ == nullptr && missing.size() > 0) {
    try {
      hold.segment().file().commit(missing);
    } catch (const Error&) {
      std::ignore = Hold(std::move(hold));
      trim();  // The block may have some of its pages.
      throw;
    }
    block.committed += missing.size();  // The hold makes the block ours alone.
    hostcopy::prefault(hold.segment().address(nullptr, false) + missing.begin, missing.size());
  }
  return open_block(std::move(hold), device_, kind_, false);
}

bool Arena::has_room(std::int64_t nbytes) {
  if (!limits_.active_and_held) return true;
  const auto fits = [&] { return nbytes <= *limits_.active_and_held - active_bytes_; };
  const std::scoped_lock lock(mutex_);
  note_released();
  if (!fits()) collect_all();
  return fits();
}

void Arena::trim() {
  const std::scoped_lock lock(mutex_);
  collect_all();
  free_held(Clock::time_point::max());
}

std::int64_t Arena::active_bytes() {
  const std::scoped_lock lock(mutex_);
  collect_all();
  return active_bytes_;
}

std::int64_t Arena::held_bytes() {
  const std::scoped_lock lock(mutex_);
  collect_all();
  return held_bytes_;
}

Arena::Block& Arena::take(std::int64_t size, bool exactly) {
  note_released();
  if (limits_.expires && !is_tended_) {
    repeat_in_background([this] {  // Such an arena is never destroyed.
      const std::scoped_lock lock(mutex_);
      collect_all(kChecksInBackground);
      free_held(Clock::now() - kKeepWarmFor);
      return is_tended_ = !spaces_.empty();
    });
    is_tended_ = true;
  }

  Block* block = reuse(size);
  if (block == nullptr) block = &carve(size, exactly);
  active_bytes_ += block->size;
  block->is_lent = true;
  return *block;
}

/// Without a limit, a block of up to twice the size will do. Batches whose sizes vary would
/// otherwise leave a block in every class.
Arena::Block* Arena::reuse(std::int64_t size) {
  const std::int64_t largest = limits_.active_and_held ? size : 2 * size;
  const std::size_t most_checks = kLeastChecks + (size / sysconf(_SC_PAGESIZE));
  if (held_[size].empty()) {
    for (auto next = returned_.lower_bound(size); next != returned_.upper_bound(largest); ++next) {
      collect(next->second, most_checks);
    }
  }
  for (auto next = held_.lower_bound(size); next != held_.upper_bound(largest); ++next) {
    std::deque<Block*>& ready = next->second;
    if (ready.empty()) continue;
    Block* block = ready.back();  // The newest, so that a surplus grows old.
    ready.pop_back();
    held_bytes_ -= block->size;
    return block;
  }
  return nullptr;
}

Arena::Block& Arena::carve(std::int64_t size, bool exactly) {
  const std::optional<std::int64_t>& limit = limits_.active_and_held;
  if (limit && size > *limit - active_bytes_ - held_bytes_) {
    fail_pool_limit(size, device_.spec(), active_bytes_, *limit);
  }
  const std::int64_t length = round_up(size, unit_);
  const auto cut = [&](Space& space) -> Block* {
    if (space.blocks.size() >= kMostBlocksInSegment) return nullptr;
    const auto gap = std::ranges::find_if(
        space.gaps, [&](const auto& each) { return each.second - each.first >= length; });
    if (gap == space.gaps.end()) return nullptr;
    const auto [begin, end] = *gap;
    space.gaps.erase(gap);
    if (begin + length < end) space.gaps.emplace(begin + length, end);
    return &(space.blocks[begin] = {&space, {begin, begin + length}, size});
  };
  for (Space& space : spaces_) {
    if (Block* block = cut(space)) return *block;
  }
  return *cut(add_space(length, exactly));
}

Arena::Space& Arena::add_space(std::int64_t least_bytes, bool exactly) {
  const std::int64_t in_use = active_bytes_ + held_bytes_;
  const std::int64_t roomy = on_device_ != nullptr ? in_use / kDeviceGrowthDivisor
                                                   : std::max(in_use, kSmallestHostSegment);
  const std::int64_t nbytes = round_up(exactly ? least_bytes : std::max(least_bytes, roomy),
                                       on_device_ != nullptr ? on_device_->granularity() : unit_);
  Space space{Segment::create(nbytes, on_device_)};
  try {
    space.segment->address(on_device_, false);
  } catch (...) {
    space.segment->disown();
    throw;
  }
  space.gaps.emplace(0, nbytes);
  return spaces_.emplace_back(std::move(space));
}

void Arena::note_released() {
  // The segments are the parent's, which goes on allocating from them.
  if (std::exchange(generation_, fork_generation()) != fork_generation()) {
    returned_.clear();
    held_.clear();
    spaces_.clear();
    active_bytes_ = held_bytes_ = 0;
    is_tended_ = false;
  }
  for (Space& space : spaces_) {
    for (const std::int64_t start : space.segment->take_released()) {
      // A block is released again if it has come back from another process meanwhile.
      const auto found = space.blocks.find(start);
      if (found == space.blocks.end() || !std::exchange(found->second.is_lent, false)) continue;
      returned_[found->second.size].push_back(&found->second);
    }
  }
}

/// Blocks that are still held go to the back, so that each gets its turn.
void Arena::collect(std::deque<Block*>& returned, std::size_t most_checks) {
  for (std::size_t left = std::min(most_checks, returned.size()); left > 0; --left) {
    Block* block = returned.front();
    returned.pop_front();
    if (block->space->segment->is_held_anywhere(block->range)) {
      returned.push_back(block);
      continue;
    }
    block->free_since = Clock::now();
    held_[block->size].push_back(block);
    active_bytes_ -= block->size;
    held_bytes_ += block->size;
  }
}

void Arena::collect_all(std::size_t most_checks) {
  note_released();
  for (auto& [size, returned] : returned_) collect(returned, most_checks);
  std::erase_if(returned_, [](const auto& entry) { return entry.second.empty(); });
}

void Arena::free_held(Clock::time_point free_before) {
  for (auto& [size, held] : held_) {
    for (; !held.empty() && held.front()->free_since < free_before; held.pop_front()) {
      free(*held.front());
    }
  }
  std::erase_if(held_, [](const auto& entry) { return entry.second.empty(); });
  std::erase_if(spaces_, [](const Space& space) {
    if (space.blocks.empty()) space.segment->disown();
    return space.blocks.empty();
  });
}

void Arena::free(Block& block) {
  Space& space = *block.space;
  ByteRange gap = block.range;
  held_bytes_ -= block.size;
  if (on_device_ == nullptr) space.segment->file().discard(gap);
  space.blocks.erase(gap.begin);

  if (const auto after = space.gaps.extract(gap.end)) gap.end = after.mapped();
  const auto next = space.gaps.lower_bound(gap.begin);
  if (next != space.gaps.begin() && std::prev(next)->second == gap.begin) {
    gap.begin = std::prev(next)->first;
  }
  space.gaps[gap.begin] = gap.end;
}

}  // namespace devferry::detail
