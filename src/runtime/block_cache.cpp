#include "runtime/block_cache.hpp"

#include <algorithm>
#include <vector>

#include "runtime/sharers.hpp"

namespace devferry::detail {

/// An allocation, with the sharers of its present or last owner.
class BlockCache::Block {
 public:
  Block(Region region, std::int64_t size) : region(std::move(region)), size(size) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  ~Block() { release_after_sharers(region); }

  Region region;
  const std::int64_t size;
};

BlockCache::BlockCache(std::shared_ptr<Context> context, std::string spec, MemoryKind kind,
                       Limits limits)
    : context_(std::move(context)), spec_(std::move(spec)), kind_(kind), limits_(limits) {}

Region BlockCache::lend(const Request& request) {
  const std::int64_t size = request.exactly ? request.nbytes : block_size(request.nbytes);
  if (!request.is_temporary) fence_returned_blocks(size);
  std::shared_ptr<Block> block = reuse(size);
  if (!block) block = allocate(size);
  Region lent = block->region;
  block->region.zeroed = false;
  lent.keeper = std::shared_ptr<const void>(block.get(),
                                            [cache = weak_from_this(), block](const void*) mutable {
                                              std::shared_ptr<Block> returned = std::move(block);
                                              if (const auto alive = cache.lock())
                                                alive->take_back(std::move(returned));
                                            });
  return lent;
}

/// Rounding never makes a request exceed a limit that it would otherwise fit.
std::int64_t BlockCache::block_size(std::int64_t nbytes) {
  const std::int64_t cap = std::min(context_->info().max_allocation, limits_.held);
  if (nbytes >= cap) return nbytes;
  const std::int64_t size = std::min(size_class(nbytes), cap);
  return has_room(size) ? size : nbytes;
}

bool BlockCache::has_room(std::int64_t nbytes) {
  const std::optional<std::int64_t>& limit = limits_.active_and_held;
  return !limit || nbytes <= *limit - active_bytes();
}

void BlockCache::fence_returned_blocks(std::int64_t size) {
  std::vector<std::pair<Entry, std::shared_ptr<Sharers>>> returned;
  {
    const std::scoped_lock lock(mutex_);
    for (auto next = unfenced_.lower_bound({size, 0});
         next != unfenced_.end() && next->first == size; ++next) {
      returned.emplace_back(*next, held_.at(next->second)->region.sharers);
    }
  }
  for (const auto& [entry, sharers] : returned) {
    if (!sharers->retire_streams()) continue;
    const std::scoped_lock lock(mutex_);
    if (unfenced_.erase(entry) > 0) fenced_.insert(entry);
  }
}

std::shared_ptr<BlockCache::Block> BlockCache::reuse(std::int64_t size) {
  // The oldest block is the most likely to have no work left.
  std::uint64_t key = 0;
  std::shared_ptr<Sharers> sharers;
  bool may_pass_over = false;
  {
    const std::scoped_lock lock(mutex_);
    auto next = fenced_.lower_bound({size, 0});
    if (next == fenced_.end() || next->first != size) return nullptr;
    key = next->second;
    sharers = held_.at(key)->region.sharers;
    std::int64_t count = 0;
    for (; count <= limits_.spare_blocks && next != fenced_.end() && next->first == size; ++next) {
      ++count;
    }
    may_pass_over = count <= limits_.spare_blocks && size <= limits_.held - held_bytes_;
  }
  const bool has_work = sharers && !sharers->pending_fences().empty();
  if (has_work && may_pass_over) return nullptr;

  std::shared_ptr<Block> block;
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = held_.find(key); found != held_.end()) {
      block = remove(found);
      active_bytes_ += size;
    }
  }
  if (!block) return reuse(size);  // Another thread has taken it.
  if (sharers) block->region.sharers = sharers->successor();
  return block;
}

std::shared_ptr<BlockCache::Block> BlockCache::allocate(std::int64_t size) {
  {
    const std::scoped_lock lock(mutex_);
    const std::optional<std::int64_t>& limit = limits_.active_and_held;
    if (limit && size > *limit - active_bytes_ - held_bytes_) {
      fail_pool_limit(size, spec_, active_bytes_, *limit);
    }
    active_bytes_ += size;
  }
  try {
    Region region = context_->allocate(size, kind_);
    if (context_->info().backend != "cpu") {
      region.sharers = std::make_shared<Sharers>(context_->common_streams());
    }
    return std::make_shared<Block>(std::move(region), size);
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    active_bytes_ -= size;
    throw;
  }
}

void BlockCache::take_back(std::shared_ptr<Block> block) {
  const std::int64_t size = block->size;
  const bool is_fenced = !block->region.sharers || block->region.sharers->close();
  std::vector<std::shared_ptr<Block>> freed;  // Destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  active_bytes_ -= size;
  if (size > limits_.held) {
    freed.push_back(std::move(block));
    return;
  }
  while (size > limits_.held - held_bytes_) freed.push_back(remove(held_.begin()));
  (is_fenced ? fenced_ : unfenced_).emplace(size, next_key_);
  held_.emplace(next_key_++, std::move(block));
  held_bytes_ += size;
}

std::shared_ptr<BlockCache::Block> BlockCache::remove(Held::iterator position) {
  std::shared_ptr<Block> block = std::move(position->second);
  fenced_.erase({block->size, position->first});
  unfenced_.erase({block->size, position->first});
  held_.erase(position);
  held_bytes_ -= block->size;
  return block;
}

void BlockCache::trim() {
  Held freed;  // Destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  freed.swap(held_);
  fenced_.clear();
  unfenced_.clear();
  held_bytes_ = 0;
}

std::int64_t BlockCache::active_bytes() {
  const std::scoped_lock lock(mutex_);
  return active_bytes_;
}

std::int64_t BlockCache::held_bytes() {
  const std::scoped_lock lock(mutex_);
  return held_bytes_;
}

}  // namespace devferry::detail
