#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "devferry/buffer.hpp"
#include "devferry/placement.hpp"

namespace devferry {

struct PoolOptions {
  MemoryKind kind = MemoryKind::Device;
  /// An upper limit on `active_bytes()` plus `held_bytes()`.
  std::optional<std::int64_t> limit = std::nullopt;
  /// `share` leaves its buffers where they are. A block stays active until every process has let go
  /// of it. The constructor throws `DeviceError` if the device cannot share memory of `kind`.
  bool shareable = false;
};

/// An allocator that keeps freed blocks for reuse. Thread-safe; its buffers may outlive it.
class Pool final : public Allocator {
 public:
  explicit Pool(const Device& device, const PoolOptions& options = {});

  /// If memory runs out, this calls `trim` and retries, then waits for pending work and retries. If
  /// that fails too, it throws `OutOfMemoryError`.
  Buffer allocate(std::int64_t nbytes) override;

  std::optional<Device> device() const override;
  std::optional<MemoryKind> kind() const override;

  /// The total size of the blocks that buffers are using.
  std::int64_t active_bytes() const;

  /// The total size of the free blocks that are kept for reuse.
  std::int64_t held_bytes() const;

  /// Returns the held blocks to the device.
  void trim();

 private:
  class Blocks;
  std::shared_ptr<Blocks> blocks_;
};

}  // namespace devferry
