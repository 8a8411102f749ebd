#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "devferry/device.hpp"
#include "devferry/placement.hpp"
#include "devferry/queue.hpp"

namespace devferry {

namespace detail {
struct Memory;
}

/// A contiguous block of bytes on a device. It is a cheap handle: copies share the memory, which is
/// freed once the last handle is gone and the last work on it has ended. The functions that copy
/// its contents are in `copy.hpp`.
class Buffer {
 public:
  /// Allocates `nbytes`, uninitialized. An `alignment` of 0 or less is ignored; any other must be a
  /// power of two. Throws `OutOfMemoryError` if the size exceeds the device's limit.
  explicit Buffer(std::int64_t nbytes, const Placement& placement = {}, std::int64_t alignment = 0);

  /// Wraps memory that `device` can address, without copying. The memory must stay valid until
  /// `owner` is released. Without an owner, it must stay valid while the buffer or any work on it
  /// exists.
  static Buffer from_pointer(void* pointer, std::int64_t nbytes, const Device& device,
                             std::shared_ptr<const void> owner = nullptr);

  /// Wraps host memory as a `cpu` buffer, with the lifetime rules of `from_pointer`. A span of
  /// const bytes gives a read-only buffer.
  static Buffer wrap(std::span<std::byte> bytes, std::shared_ptr<const void> owner = nullptr);
  static Buffer wrap(std::span<const std::byte> bytes, std::shared_ptr<const void> owner = nullptr);

  std::int64_t nbytes() const;
  const Device& device() const;
  MemoryKind kind() const;
  bool readonly() const;

  /// The alignment that was asked for, or 0.
  std::int64_t alignment() const;

  /// The address, or null where the memory has none, as with OpenCL's `Device` kind. On CUDA,
  /// blocking calls see the work that the caller puts on a default stream, and the block's next
  /// owner is ordered after work on any stream. Anything else is the caller's to synchronize.
  void* pointer() const;

  /// Whether the host may dereference `pointer()`.
  bool host_accessible() const;

  /// Blocks until no queue has work on this memory, after which the host may use `pointer()`.
  /// Throws `DeviceError` if a write to it failed.
  void synchronize() const;

  /// Hints that shared memory is about to be used on `device`, which defaults to the buffer's own
  /// device. Does nothing for other memory kinds.
  void prefetch(const std::optional<Device>& device = std::nullopt,
                const std::optional<Queue>& queue = std::nullopt) const;

  // For devferry's own use.
  explicit Buffer(std::shared_ptr<detail::Memory> memory) : memory_(std::move(memory)) {}
  const std::shared_ptr<detail::Memory>& memory() const { return memory_; }

 private:
  std::shared_ptr<detail::Memory> memory_;
};

}  // namespace devferry
