#include "devferry/pool.hpp"

#include <array>
#include <bit>
#include <map>
#include <stdexcept>
#include <utility>
#include <vector>

#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "runtime/memory.hpp"
#include "runtime/queue_state.hpp"
#include "support/arithmetic.hpp"
#include "support/fork.hpp"

namespace devferry {

using detail::Region;

/// The pool's blocks. A block is returned only after the last work on its buffer has ended, so any
/// queue may reuse it at once.
class Pool::Blocks {
 public:
  Blocks(Device device, const PoolOptions& options) : device(std::move(device)), options(options) {}

  /// Rounds `nbytes` up to a size class. There are eight classes per power of two, so at most an
  /// eighth is wasted. Rounding never makes a request exceed a limit that it would otherwise fit.
  std::int64_t block_size(std::int64_t nbytes) {
    constexpr std::int64_t kSmallestStep = 256;
    const std::int64_t cap = device.state().info().max_allocation;
    if (nbytes >= cap) return nbytes;
    const auto eighth =
        static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(nbytes)) / 8);
    const std::int64_t size =
        std::min(detail::round_up(nbytes, std::max(eighth, kSmallestStep)), cap);
    const std::scoped_lock lock(mutex_);
    return options.limit && size > *options.limit - active_ ? nbytes : size;
  }

  Region acquire(std::int64_t size) {
    {
      const std::scoped_lock lock(mutex_);
      if (const auto found = held_blocks_.find(size); found != held_blocks_.end()) {
        held_ -= size;
        active_ += size;
        return std::move(held_blocks_.extract(found).mapped());
      }
      if (options.limit && size > *options.limit - active_ - held_) {
        detail::fail<OutOfMemoryError>("cannot allocate ", size, " bytes: the pool on ",
                                       device.spec(), " has ", active_, " in use and a limit of ",
                                       *options.limit);
      }
      active_ += size;
    }
    try {
      return detail::allocate_region_now(device, size, options.kind);
    } catch (...) {
      const std::scoped_lock lock(mutex_);
      active_ -= size;
      throw;
    }
  }

  void release(std::int64_t size, Region region) {
    const std::scoped_lock lock(mutex_);
    held_blocks_.emplace(size, std::move(region));
    active_ -= size;
    held_ += size;
  }

  void trim() {
    std::multimap<std::int64_t, Region> freed;
    const std::scoped_lock lock(mutex_);
    freed.swap(held_blocks_);
    held_ = 0;
  }

  std::int64_t active() {
    const std::scoped_lock lock(mutex_);
    return active_;
  }

  std::int64_t held() {
    const std::scoped_lock lock(mutex_);
    return held_;
  }

  const Device device;
  const PoolOptions options;

 private:
  detail::Mutex mutex_;
  std::multimap<std::int64_t, Region> held_blocks_;
  std::int64_t active_ = 0;
  std::int64_t held_ = 0;
};

Pool::Pool(const Device& device, const PoolOptions& options)
    : blocks_(std::make_shared<Blocks>(device, options)) {
  detail::check_kind(device, options.kind);
  if (options.limit && *options.limit < 0) {
    detail::fail<std::invalid_argument>("Pool: limit ", *options.limit, " is negative");
  }
}

Buffer Pool::allocate(std::int64_t nbytes) {
  const Device& device = blocks_->device;
  const MemoryKind kind = blocks_->options.kind;
  device.state().check_usable();
  if (nbytes < 0) detail::fail<std::invalid_argument>("a buffer cannot have ", nbytes, " bytes");
  if (nbytes == 0) return detail::allocate_buffer(device, 0, kind);

  // When memory runs out, try these in order of increasing cost. Waiting for the queues returns the
  // blocks of dropped buffers that pending work was holding. One of those may fit, so retry before
  // trimming again.
  const std::array<void (*)(Pool&), 3> remedies{[](Pool& pool) { pool.trim(); },
                                                [](Pool&) { detail::finish_all_queues(); },
                                                [](Pool& pool) { pool.trim(); }};
  std::int64_t size = 0;
  Region block;
  for (const auto* remedy = remedies.begin();; ++remedy) {
    try {
      size = blocks_->block_size(nbytes);
      block = blocks_->acquire(size);
      break;
    } catch (const OutOfMemoryError&) {
      if (remedy == remedies.end()) throw;
    }
    (*remedy)(*this);
  }

  Region lent = block;
  lent.zeroed = false;
  lent.keeper = std::shared_ptr<const void>(
      blocks_.get(), [pool = std::weak_ptr(blocks_), size, block](const void*) mutable {
        if (const auto blocks = pool.lock()) blocks->release(size, std::move(block));
      });
  return detail::adopt_region(device, {std::move(lent), kind}, nbytes, {});
}

std::optional<Device> Pool::device() const { return blocks_->device; }
std::optional<MemoryKind> Pool::kind() const { return blocks_->options.kind; }
std::int64_t Pool::active_bytes() const { return blocks_->active(); }
std::int64_t Pool::held_bytes() const { return blocks_->held(); }
void Pool::trim() { blocks_->trim(); }

}  // namespace devferry
