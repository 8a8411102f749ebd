#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <limits>
#include <list>
#include <map>
#include <memory>
#include <optional>

#include "devferry/device.hpp"
#include "runtime/block_source.hpp"
#include "runtime/shareable/segment.hpp"
#include "support/fork.hpp"

namespace devferry::detail {

/// Allocates shareable blocks from segments that it owns. Fresh pages cost far more than a copy, so
/// it keeps a block for reuse once every process has let go of it. Such a block counts as held, and
/// until then as active. Thread-safe; its blocks may outlive it.
class Arena final : public BlockSource {
 public:
  struct Limits {
    std::optional<std::int64_t> active_and_held = std::nullopt;
    /// Held blocks are freed after `kKeepWarmFor`, and not only by `trim`.
    bool expires = false;
  };

  /// Throws `DeviceError` unless `kind` of `device` can be shared.
  Arena(Device device, MemoryKind kind, Limits limits);
  ~Arena() override;

  /// The arena that arrays are copied into, for `cpu` or a device with exportable memory.
  static Arena& of(const Device& device);

  /// Frees what the process keeps warm for sharing the memory of `device`.
  static void trim_for(const DeviceState& device);

  Region lend(const Request& request) override;
  bool has_room(std::int64_t nbytes) override;
  void trim() override;
  std::int64_t active_bytes() override;
  std::int64_t held_bytes() override;

 private:
  using Clock = std::chrono::steady_clock;
  struct Space;

  struct Block {
    Space* space = nullptr;
    ByteRange range = {};
    std::int64_t size = 0;       ///< Its size class. `range` is that, rounded up to whole pages.
    std::int64_t committed = 0;  ///< How many of its first bytes have pages.
    bool is_lent = false;        ///< Its first holder in this process has not let go.
    Clock::time_point free_since = {};
  };

  /// A segment, and how it is divided.
  struct Space {
    std::shared_ptr<Segment> segment;
    std::map<std::int64_t, Block> blocks = {};       ///< By their start.
    std::map<std::int64_t, std::int64_t> gaps = {};  ///< The start and end of each.
  };

  using BySize = std::map<std::int64_t, std::deque<Block*>>;

  // All of these need `mutex_`.
  Block& take(std::int64_t size, bool exactly);
  Block* reuse(std::int64_t size);
  Block& carve(std::int64_t size, bool exactly);
  Space& add_space(std::int64_t least_bytes, bool exactly);
  void note_released();
  void collect(std::deque<Block*>& returned, std::size_t most_checks);
  void collect_all(std::size_t most_checks = std::numeric_limits<std::size_t>::max());
  void free_held(Clock::time_point free_before);
  void free(Block& block);

  const Device device_;
  const MemoryKind kind_;
  const Limits limits_;
  ExportableMemory* const on_device_;  ///< Null for host memory.
  const std::int64_t unit_;            ///< Blocks start and end at multiples of this.

  Mutex mutex_;
  unsigned generation_ = fork_generation();
  bool is_tended_ = false;
  std::list<Space> spaces_;
  BySize returned_;  ///< Let go of here, but maybe not elsewhere.
  BySize held_;      ///< Oldest first.
  std::int64_t active_bytes_ = 0;
  std::int64_t held_bytes_ = 0;
};

}  // namespace devferry::detail
