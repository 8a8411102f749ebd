#pragma once

// Memory that several processes can map, and who holds which part of it.
//
// A segment is a `MemoryFile`, or a GPU's exportable allocation with an empty file beside it. The
// process that created it is its owner, and alone cuts it into blocks. Any other process holds a
// block by locking that range of the file. The owner locks the byte after the end instead. So the
// kernel keeps the count of holders, and corrects it when one of them dies.
//
// A process can take hold of a block only while another holds it. Hence a block that nobody holds
// at one instant stays so: the owner may reuse it, and once there is no owner anyone may free it.

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "runtime/backend.hpp"
#include "runtime/shareable/memory_file.hpp"
#include "support/fork.hpp"

namespace devferry::detail {

class Segment;

/// Keeps one block from being reused or freed, by any process.
class Hold {
 public:
  Hold(Hold&& other) noexcept = default;
  Hold& operator=(Hold&&) = delete;
  ~Hold();

  Segment& segment() const { return *segment_; }
  ByteRange block() const { return block_; }

  /// Another hold on this block.
  Hold again() const { return beside(block_); }

  /// A hold on a block of the same segment. Unless this process owns the segment, some process must
  /// hold that block until this returns.
  Hold beside(ByteRange block) const;

 private:
  friend class Segment;
  Hold(std::shared_ptr<Segment> segment, ByteRange block)
      : segment_(std::move(segment)), block_(block) {}

  std::shared_ptr<Segment> segment_;
  ByteRange block_;
};

/// What is the same about a segment in every process.
struct SegmentFacts {
  std::uint64_t id = 0;
  std::int64_t nbytes = 0;
  bool is_on_device = false;
  DeviceIdentity device = {};
};

/// Bytes of this process's address space that lie in a block which it holds.
struct HeldBytes {
  Hold hold;
  std::int64_t offset = 0;  ///< From the start of the segment.
};

/// A process has one of these for each segment, however often it has received it. Thread-safe.
class Segment : public std::enable_shared_from_this<Segment> {
 public:
  /// A segment that this process owns: in host memory, or else in that of `device`.
  static std::shared_ptr<Segment> create(std::int64_t nbytes, ExportableMemory* device);

  /// Takes hold of `block` in a segment whose descriptors have come from a process that holds it.
  static Hold receive(const SegmentFacts& facts, const MemoryFile& file, Descriptor on_device,
                      ByteRange block);

  /// Nothing unless all of `nbytes` at `address` lie in one block that this process holds.
  static std::optional<HeldBytes> find(const std::byte* address, std::int64_t nbytes);

  /// Closes other processes' segments of which this one holds nothing.
  static void close_unused();

  /// Makes a forked child free what it does not hold of inherited segments, once their owner has
  /// died. It starts a thread, so `fork` itself must not do it.
  static void tend_inherited();

  const SegmentFacts& facts() const { return facts_; }

  // These three are for a caller that owns the segment, or holds a block of it.
  const MemoryFile& file() const { return file_; }
  int device_descriptor() const { return on_device_.number(); }
  /// The segment's start, which is mapped on first use. `device` is null for host memory.
  std::byte* address(ExportableMemory* device, bool readonly);

  // The rest is for the owner.
  Hold hold(ByteRange block);
  /// The starts of the blocks whose last hold in this process has gone since the previous call.
  std::set<std::int64_t> take_released();
  bool is_held_anywhere(ByteRange block);
  /// Leaves the segment to its holders, and closes it if this process is not one of them.
  void disown() noexcept;

 private:
  friend class Hold;
  class Registry;
  struct Remains;

  struct Held {
    std::int64_t end = 0;
    std::int64_t count = 0;
  };

  struct Mapping {
    std::shared_ptr<std::byte> start = nullptr;
    std::shared_ptr<const void> listing = nullptr;  ///< See `mirrors.hpp`.
  };

  Segment(const SegmentFacts& facts, MemoryFile file, Descriptor on_device);

  ByteRange owners_byte() const { return {facts_.nbytes, facts_.nbytes + 1}; }
  void release(ByteRange block) noexcept;
  bool tend();

  // These need the registry's lock.
  Hold add_hold(ByteRange block);
  void start_tending();
  bool is_tended() const { return tended_in_ == fork_generation(); }
  bool is_unused() const { return !is_owned_ && held_.empty(); }
  bool has_no_owner() const;
  void lock_held_blocks(const MemoryFile& opening) const;
  void try_separating_locks() noexcept;
  Remains close();

  const SegmentFacts facts_;
  MemoryFile file_;
  Descriptor on_device_;
  Mutex mapping_mutex_;

  // The registry's lock guards the rest.
  std::array<Mapping, 2> mappings_;    ///< The writable one, then the read-only one.
  std::map<std::int64_t, Held> held_;  ///< By the block's start.
  std::set<std::int64_t> released_;
  bool is_owned_ = false;
  /// A fork found no descriptor for the child, so both processes have the same locks. Until
  /// one gets an opening of its own, it may not remove a lock or reuse a block.
  bool shares_locks_ = false;
  MemoryFile for_child_;               ///< Open only during a fork.
  std::optional<unsigned> tended_in_;  ///< The `fork_generation` whose caretaker calls `tend`.
  std::chrono::steady_clock::time_point unused_since_;
  std::chrono::steady_clock::time_point next_sweep_;
};

}  // namespace devferry::detail
