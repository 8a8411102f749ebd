#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "runtime/backend.hpp"
#include "support/fork.hpp"

namespace devferry::detail {

/// Allocates blocks of one kind from a context, and keeps freed ones for reuse. It is behind every
/// `Pool`, and behind each device's own allocations. Thread-safe; its blocks may outlive it.
///
/// A block comes back only after devferry's last work on it has ended. Other libraries may still
/// have work on it then, so its next owner inherits fences for that work, and freeing it waits. A
/// block that was ever exposed needs a fence in every stream. That is recorded not when the block
/// comes back, but by the next request for its size.
class BlockCache : public std::enable_shared_from_this<BlockCache> {
 public:
  struct Limits {
    /// The most bytes to keep for reuse. Beyond it, the blocks that came back first are freed.
    std::int64_t held = std::numeric_limits<std::int64_t>::max();
    std::optional<std::int64_t> active_and_held = std::nullopt;
    /// How many blocks of one size may be passed over because they still have work. Allocating
    /// another instead lets that work overlap with the next owner's.
    std::int64_t spare_blocks = 0;
  };

  struct Request {
    std::int64_t nbytes = 0;
    bool exactly = false;  ///< The size is not rounded up.
    /// A temporary is allocated before its work can be refused for a graph capture. So it records
    /// no fence in every stream, and does without the blocks that need one.
    bool is_temporary = false;
  };

  BlockCache(std::shared_ptr<Context> context, std::string spec, MemoryKind kind, Limits limits);

  /// A block that comes back when its keeper is released. Throws `OutOfMemoryError` without trying
  /// to make room.
  Region lend(const Request& request);

  /// Whether the limit leaves room for `nbytes` beside the active blocks.
  bool has_room(std::int64_t nbytes) const;

  /// Frees the held blocks.
  void trim();

  std::int64_t active_bytes() const;
  std::int64_t held_bytes() const;

 private:
  class Block;
  using Held = std::map<std::uint64_t, std::shared_ptr<Block>>;

  std::int64_t block_size(std::int64_t nbytes) const;
  void fence_returned_blocks(std::int64_t size);
  std::shared_ptr<Block> reuse(std::int64_t size);
  std::shared_ptr<Block> allocate(std::int64_t size);
  void take_back(std::shared_ptr<Block> block);
  std::shared_ptr<Block> remove(Held::iterator position);

  const std::shared_ptr<Context> context_;
  const std::string spec_;
  const MemoryKind kind_;
  const Limits limits_;

  mutable Mutex mutex_;  // No block is freed under it.
  Held held_;            ///< By the order in which they came back.
  // Each held block's size and key is in one of these, by whether all its streams have fences.
  using Entry = std::pair<std::int64_t, std::uint64_t>;
  std::set<Entry> fenced_;
  std::set<Entry> unfenced_;
  std::uint64_t next_key_ = 0;
  std::int64_t active_bytes_ = 0;
  std::int64_t held_bytes_ = 0;
};

}  // namespace devferry::detail
