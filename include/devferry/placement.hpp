#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "devferry/device.hpp"
#include "devferry/queue.hpp"

namespace devferry {

class Buffer;

/// A source of memory. Its result decides the device and kind.
class Allocator {
 public:
  virtual ~Allocator() = default;

  /// A writable buffer of at least `nbytes`.
  virtual Buffer allocate(std::int64_t nbytes) = 0;

  /// Where results will be, if that is known without allocating.
  virtual std::optional<Device> device() const { return std::nullopt; }
  virtual std::optional<MemoryKind> kind() const { return std::nullopt; }
};

/// Where new memory goes. What it leaves open is taken from `fallback`, then `set_default`, then
/// `DEVFERRY_DEVICE`, then the first GPU, then `cpu`. The first of those levels that implies a
/// device decides it, and later levels' allocators for other devices or kinds are ignored. A
/// conflict within one level throws `std::invalid_argument`.
struct Placement {
  std::optional<Device> device = std::nullopt;
  /// Implies its device. In the first level it also makes the call asynchronous.
  std::optional<Queue> queue = std::nullopt;
  std::shared_ptr<Allocator> allocator = nullptr;
  std::optional<MemoryKind> kind = std::nullopt;
  std::shared_ptr<const Placement> fallback = nullptr;
};

/// Replaces the process-wide default placement.
void set_default(Placement placement);

}  // namespace devferry
