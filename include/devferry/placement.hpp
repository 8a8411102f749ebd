#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "devferry/device.hpp"
#include "devferry/queue.hpp"

namespace devferry {

class Buffer;

/// A source of memory. The buffer that it returns determines the device and memory kind.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// A writable buffer of at least `nbytes`.
  virtual Buffer allocate(std::int64_t nbytes) = 0;

  /// The device and memory kind of the buffers that `allocate` returns, if known in advance.
  virtual std::optional<Device> device() const { return std::nullopt; }
  virtual std::optional<MemoryKind> kind() const { return std::nullopt; }
};

/// Says where to allocate new memory. Fields that are unset are looked up in these levels, in
/// order: `fallback`, `set_default`, `DEVFERRY_DEVICE`, the first GPU, and `cpu`. The first level
/// that implies a device decides the device. An allocator at a later level is ignored if it is for
/// a different device or kind. Conflicting fields within one level throw `std::invalid_argument`.
struct Placement {
  std::optional<Device> device = std::nullopt;
  /// Selects the queue's device. In the placement passed to a call, but not in a fallback or the
  /// default, it also makes the call asynchronous.
  std::optional<Queue> queue = std::nullopt;
  std::shared_ptr<Allocator> allocator = nullptr;
  std::optional<MemoryKind> kind = std::nullopt;
  std::shared_ptr<const Placement> fallback = nullptr;
};

/// Replaces the process-wide default placement.
void set_default(Placement placement);

}  // namespace devferry
