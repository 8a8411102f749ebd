#include "devferry/pool.hpp"

#include <stdexcept>
#include <utility>

#include "runtime/block_cache.hpp"
#include "runtime/device_state.hpp"
#include "runtime/memory.hpp"
#include "runtime/queue_state.hpp"
#include "runtime/shareable/arena.hpp"
#include "support/text.hpp"

namespace devferry {

class Pool::Blocks {
 public:
  Device device;
  MemoryKind kind;
  std::shared_ptr<detail::BlockSource> cache;
};

Pool::Pool(const Device& device, const PoolOptions& options) {
  detail::check_kind(device, options.kind);
  if (options.limit && *options.limit < 0) {
    detail::fail<std::invalid_argument>("Pool: limit ", *options.limit, " is negative");
  }
  std::shared_ptr<detail::BlockSource> cache;
  if (options.shareable) {
    cache = std::make_shared<detail::Arena>(
        device, options.kind, detail::Arena::Limits{.active_and_held = options.limit});
  } else {
    cache = device.state().make_cache(options.kind, {.active_and_held = options.limit});
  }
  blocks_ = std::make_shared<Blocks>(Blocks{device, options.kind, std::move(cache)});
}

Buffer Pool::allocate(std::int64_t nbytes) {
  const auto& [device, kind, cache] = *blocks_;
  if (nbytes < 0) detail::fail<std::invalid_argument>("a buffer cannot have ", nbytes, " bytes");
  return detail::own_region(device, detail::allocate_region(device, nbytes, kind, cache.get()),
                            nbytes, kind);
}

std::optional<Device> Pool::device() const { return blocks_->device; }
std::optional<MemoryKind> Pool::kind() const { return blocks_->kind; }
std::int64_t Pool::active_bytes() const { return blocks_->cache->active_bytes(); }
std::int64_t Pool::held_bytes() const { return blocks_->cache->held_bytes(); }

void Pool::trim() {
  detail::release_ended_work();
  blocks_->cache->trim();
}

}  // namespace devferry
