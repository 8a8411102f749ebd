#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "driver.hpp"

namespace cuda_double {

/// A block between two guard pages. Device memory is inaccessible, except while work on it runs.
class Allocation {
 public:
  enum class Kind : std::uint8_t { Device, Managed, Pinned };
  enum class Origin : std::uint8_t { Allocated, StreamOrdered, Registered, Mapped };
  /// Stream-ordered memory is only promised until its stream reaches the allocation.
  enum class State : std::uint8_t { Promised, Live, Freed };

  Allocation(Context& owner, Kind kind, std::size_t size, Origin origin);
  /// Registered or mapped memory, whose pages are not its own and have no guard pages. A mapping
  /// starts without access.
  Allocation(Context& owner, Origin origin, std::byte* start, std::size_t size);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  Context& owner() const { return *owner_; }
  Kind kind() const { return kind_; }
  Origin origin() const { return origin_; }
  std::byte* start() const { return start_; }
  std::size_t size() const { return size_; }

  /// Pending work keeps the pages mapped after a free, so that it can detect the use after free.
  State state() const { return state_; }
  void set_state(State state) { state_ = state; }

  /// What its device may do with it, as `PROT_` flags.
  int access() const { return access_; }
  void set_access(int access) { access_ = access; }

  /// Whether kernels of `context` may touch it.
  bool is_reachable_from(const Context& context) const;

  /// Makes the pages of `count` bytes at `first` accessible, or hides them from the host again.
  void expose(const std::byte* first, std::size_t count, bool exposed) const;

  /// Whether the bytes between the block and its guard pages are unchanged. The block must be
  /// exposed.
  bool has_intact_margins() const;

 private:
  Context* owner_;
  Kind kind_;
  Origin origin_;
  std::size_t size_;
  std::size_t page_bytes_;
  std::byte* pages_ = nullptr;
  std::byte* start_ = nullptr;
  bool hidden_;
  int access_ = PROT_READ | PROT_WRITE;
  State state_ = State::Live;
};

/// The live allocation that holds `address`, or null for pageable memory. Does not allocate.
std::shared_ptr<Allocation> find_allocation(const void* address);

/// Lists a new allocation, and returns its start.
std::byte* admit(const std::shared_ptr<Allocation>& allocation);
void forget(const std::shared_ptr<Allocation>& allocation);

/// The bytes of memory that each device has.
std::size_t device_capacity();

void free_memory_of(const Context& context);

inline std::byte* to_pointer(CUdeviceptr address) { return reinterpret_cast<std::byte*>(address); }

}  // namespace cuda_double
