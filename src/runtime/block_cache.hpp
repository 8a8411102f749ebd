#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "runtime/block_source.hpp"
#include "support/fork.hpp"

namespace devferry::detail {

/// Allocates blocks of one kind from a context, and keeps freed ones for reuse. It is behind a
/// `Pool` that is not shareable, and behind each device's own allocations. Thread-safe; its blocks
/// may outlive it.
///
/// A block comes back only after devferry's last work on it has ended. Other libraries may still
/// have work on it then, so its next owner inherits fences for that work, and freeing it waits. A
/// block that was ever exposed needs a fence in every stream. That is recorded not when the block
/// comes back, but by the next request for its size.
class BlockCache final : public BlockSource, public std::enable_shared_from_this<BlockCache> {
 public:
  struct Limits {
    /// The most bytes to keep for reuse. Beyond it, the blocks that came back first are freed.
    std::int64_t held = std::numeric_limits<std::int64_t>::max();
    std::optional<std::int64_t> active_and_held = std::nullopt;
    /// How many blocks of one size may be passed over because they still have work. Allocating
    /// another instead lets that work overlap with the next owner's.
    std::int64_t spare_blocks = 0;
  };

  BlockCache(std::shared_ptr<Context> context, std::string spec, MemoryKind kind, Limits limits);

  Region lend(const Request& request) override;
  bool has_room(std::int64_t nbytes) override;
  void trim() override;
  std::int64_t active_bytes() override;
  std::int64_t held_bytes() override;

 private:
  class Block;
  using Held = std::map<std::uint64_t, std::shared_ptr<Block>>;

  std::int64_t block_size(std::int64_t nbytes);
  void fence_returned_blocks(std::int64_t size);
  std::shared_ptr<Block> reuse(std::int64_t size);
  std::shared_ptr<Block> allocate(std::int64_t size);
  void take_back(std::shared_ptr<Block> block);
  std::shared_ptr<Block> remove(Held::iterator position);

  const std::shared_ptr<Context> context_;
  const std::string spec_;
  const MemoryKind kind_;
  const Limits limits_;

  Mutex mutex_;  // No block is freed under it.
  Held held_;    ///< By the order in which they came back.
  // Each held block's size and key is in one of these, by whether all its streams have fences.
  using Entry = std::pair<std::int64_t, std::uint64_t>;
  std::set<Entry> fenced_;
  std::set<Entry> unfenced_;
  std::uint64_t next_key_ = 0;
  std::int64_t active_bytes_ = 0;
  std::int64_t held_bytes_ = 0;
};

}  // namespace devferry::detail
