#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "devferry/buffer.hpp"
#include "devferry/placement.hpp"

namespace devferry {

struct PoolOptions {
  MemoryKind kind = MemoryKind::Device;
  /// The most that active and held bytes may add up to.
  std::optional<std::int64_t> limit = std::nullopt;
};

/// An allocator that keeps freed blocks for reuse. Thread-safe; its buffers may outlive it.
class Pool final : public Allocator {
 public:
  explicit Pool(const Device& device, const PoolOptions& options = {});

  /// On exhaustion it trims, then waits for pending work, and last throws `OutOfMemoryError`.
  Buffer allocate(std::int64_t nbytes) override;

  std::optional<Device> device() const override;
  std::optional<MemoryKind> kind() const override;

  /// The size of the blocks that buffers are using.
  std::int64_t active_bytes() const;

  /// The size of the blocks that wait for reuse.
  std::int64_t held_bytes() const;

  /// Returns the held blocks to the device.
  void trim();

 private:
  class Blocks;
  std::shared_ptr<Blocks> blocks_;
};

}  // namespace devferry
