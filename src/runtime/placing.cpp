#include "runtime/placing.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>
#include <stdexcept>
#include <utility>

#include "devferry/detail/small_vector.hpp"
#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "runtime/queue_state.hpp"
#include "runtime/registry.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace devferry {
namespace detail {
namespace {

using std::invalid_argument;

struct ProcessDefault {
  Mutex mutex;
  std::shared_ptr<const Placement> placement;
};

ProcessDefault& process_default() {
  static ProcessDefault& instance = *new ProcessDefault;
  return instance;
}

/// The placement levels that users set, from the highest precedence to the lowest.
class Levels {
 public:
  explicit Levels(const Placement& first) {
    for (const Placement* level = &first; level != nullptr; level = level->fallback.get()) {
      levels_.push_back(level);
    }
    const std::scoped_lock lock(process_default().mutex);
    default_ = process_default().placement;
    if (default_) levels_.push_back(default_.get());
  }

  const Placement* const* begin() const { return levels_.begin(); }
  const Placement* const* end() const { return levels_.end(); }

 private:
  SmallVector<const Placement*, 6> levels_;
  std::shared_ptr<const Placement> default_;
};

std::optional<Device> device_from_environment() {
  const char* spec = std::getenv("DEVFERRY_DEVICE");
  if (spec == nullptr || *spec == '\0') return std::nullopt;
  try {
    return Device(spec);
  } catch (const DeviceError& error) {
    fail<DeviceError>("DEVFERRY_DEVICE: ", error.what());
  } catch (const invalid_argument& error) {
    fail<invalid_argument>("DEVFERRY_DEVICE: ", error.what());
  }
}

Device default_device() {
  const std::optional<Device> named = device_from_environment();
  return named ? *named : first_gpu_or_cpu();
}

std::optional<Device> implied_device(const Placement& level) {
  // The queue takes precedence, because it may belong to a different context on the same device.
  if (level.queue) return level.queue->device();
  if (level.device) return level.device;
  return level.allocator ? level.allocator->device() : std::nullopt;
}

void check_allocator(const Placement& level, const std::optional<Device>& device,
                     std::optional<MemoryKind> kind) {
  const std::optional<Device> wanted = implied_device(level);
  if (device && wanted && *device != *wanted) {
    fail<invalid_argument>("the allocator gives memory on ", device->spec(),
                           ", which conflicts with ", level.queue ? "the queue on " : "device ",
                           wanted->spec());
  }
  if (kind && level.kind && *kind != *level.kind) {
    fail<invalid_argument>("the allocator gives memory of kind '", to_string(*kind),
                           "', which conflicts with kind '", to_string(*level.kind), "'");
  }
}

/// Marks an allocator as running on this thread. Without this, an allocator that allocates through
/// devferry would be called for its own request, and recurse forever.
class RunningAllocator {
 public:
  explicit RunningAllocator(const Allocator* allocator) : allocator_(allocator), outer_(innermost) {
    innermost = this;
  }
  ~RunningAllocator() { innermost = outer_; }
  RunningAllocator(const RunningAllocator&) = delete;
  RunningAllocator& operator=(const RunningAllocator&) = delete;

  static bool includes(const Allocator* allocator) {
    const RunningAllocator* entry = innermost;
    while (entry != nullptr && entry->allocator_ != allocator) entry = entry->outer_;
    return entry != nullptr;
  }

 private:
  static inline thread_local const RunningAllocator* innermost = nullptr;
  const Allocator* allocator_;
  const RunningAllocator* outer_;
};

/// The state of one allocation while the placement levels are applied in turn.
class Request {
 public:
  Request(std::int64_t nbytes, std::int64_t alignment)
      : nbytes_(nbytes), alignment_(std::max<std::int64_t>(alignment, 0)) {
    if (nbytes < 0) fail<invalid_argument>("a buffer cannot have ", nbytes, " bytes");
    if (alignment > 0 && !std::has_single_bit(static_cast<std::uint64_t>(alignment))) {
      fail<invalid_argument>("alignment ", alignment, " is not a power of two");
    }
    if (nbytes > std::numeric_limits<std::int64_t>::max() - alignment_) {
      fail<OutOfMemoryError>("cannot allocate ", nbytes, " bytes with alignment ", alignment);
    }
  }

  const std::optional<Device>& device() const { return device_; }
  bool has_kind() const { return kind_.has_value(); }

  /// Fills in the device and kind from `level`, if they are still unset. If the level's allocator
  /// applies, returns a buffer from it.
  std::optional<Buffer> take(const Placement& level) {
    check_level(level);
    // Reusing a block may record a fence that would spoil the capture.
    if (level.queue) level.queue->state().refuse_if_capturing();
    if (level.allocator && !RunningAllocator::includes(level.allocator.get()) &&
        suits(level.allocator->device(), level.allocator->kind())) {
      const RunningAllocator running(level.allocator.get());
      const Buffer block = level.allocator->allocate(padded_size(1));
      check_allocator(level, block.device(), block.kind());
      if (suits(block.device(), block.kind())) return carve(block);
    }
    if (!device_) device_ = implied_device(level);
    if (!kind_) kind_ = level.kind;
    return std::nullopt;
  }

  /// Fills in the device and kind if they are still unset, but skips a kind that the device lacks.
  void prefer(const Device& device, MemoryKind kind) {
    if (!device_) device_ = device;
    if (!kind_ && device_->state().has_kind(kind)) kind_ = kind;
  }

  Buffer finish() const {
    const Device device = device_ ? *device_ : default_device();
    const MemoryKind kind = kind_.value_or(MemoryKind::Device);
    Region region = allocate_region(device, padded_size(device.state().info().alignment), kind);
    region.start = region.start + padding(region.start);
    return Buffer(
        std::make_shared<Memory>(Memory{device, std::move(region), nbytes_, kind, alignment_}));
  }

 private:
  bool suits(const std::optional<Device>& device, std::optional<MemoryKind> kind) const {
    return (!device || !device_ || *device == *device_) && (!kind || !kind_ || *kind == *kind_);
  }

  /// The size to request from a source of memory that guarantees the alignment `given`.
  std::int64_t padded_size(std::int64_t given) const {
    return nbytes_ > 0 && alignment_ > given ? nbytes_ + alignment_ - given : nbytes_;
  }

  std::int64_t padding(const Location& start) const {
    if (alignment_ == 0 || nbytes_ == 0) return 0;
    return -reinterpret_cast<std::intptr_t>(start.address) & (alignment_ - 1);
  }

  Buffer carve(const Buffer& block) const {
    if (block.readonly()) fail<invalid_argument>("the allocator returned read-only memory");
    if (block.nbytes() < padded_size(1)) {
      fail<invalid_argument>("the allocator returned ", block.nbytes(), " bytes when asked for ",
                             padded_size(1));
    }
    Buffer buffer = sub_buffer(block, padding(block.memory()->region.start), nbytes_);
    buffer.memory()->alignment = alignment_;
    buffer.memory()->displaced_from = nullptr;
    return buffer;
  }

  std::int64_t nbytes_;
  std::int64_t alignment_;
  std::optional<Device> device_;
  std::optional<MemoryKind> kind_;
};

std::optional<MemoryKind> find_kind(const Device& device, const std::string& name) {
  for (const MemoryKind kind : device.kinds()) {
    if (to_string(kind) == name) return kind;
  }
  return std::nullopt;
}

}  // namespace

void check_level(const Placement& level) {
  if (level.device && level.queue && *level.device != level.queue->device()) {
    fail<invalid_argument>("device ", level.device->spec(), " conflicts with the queue on ",
                           level.queue->device().spec());
  }
  if (level.allocator) check_allocator(level, level.allocator->device(), level.allocator->kind());
}

Device resolve_device(const Placement& placement) {
  for (const Placement* level : Levels(placement)) {
    if (const std::optional<Device> device = implied_device(*level)) return *device;
  }
  return default_device();
}

Buffer allocate(std::int64_t nbytes, std::int64_t alignment, const Placement& placement,
                const Buffer* source) {
  Request request(nbytes, alignment);
  for (const Placement* level : Levels(placement)) {
    if (std::optional<Buffer> buffer = request.take(*level)) return *std::move(buffer);
    if (level == &placement && source != nullptr) request.prefer(source->device(), source->kind());
  }
  return request.finish();
}

SavedPlacement saved_placement(const Buffer& buffer) {
  if (buffer.memory()->displaced_from) return *buffer.memory()->displaced_from;
  return {buffer.device().spec(), std::string(to_string(buffer.kind()))};
}

Restored allocate_saved(std::int64_t nbytes, std::int64_t alignment, const Placement& placement,
                        const SavedPlacement& saved) {
  Request request(nbytes, alignment);
  for (const Placement* level : Levels(placement)) {
    if (std::optional<Buffer> buffer = request.take(*level)) return {*std::move(buffer), {}};
  }

  std::string missing;
  std::optional<Device> device = request.device() ? request.device() : device_from_environment();
  if (!device) {
    try {
      device = Device(saved.device);
    } catch (const DeviceError& error) {
      missing = error.what();
      device = first_gpu_or_cpu();
    }
  }
  const std::optional<MemoryKind> kind = find_kind(*device, saved.kind);
  if (!kind && !request.has_kind() && missing.empty()) {
    missing = concat(device->spec(), " has no memory of kind '", saved.kind, "'");
  }
  request.prefer(*device, kind.value_or(MemoryKind::Device));

  Buffer buffer = request.finish();
  if (missing.empty()) return {std::move(buffer), {}};
  buffer.memory()->displaced_from = std::make_shared<SavedPlacement>(saved);
  return {buffer,
          concat("data saved in '", saved.kind, "' memory of ", saved.device, " was loaded into '",
                 to_string(buffer.kind()), "' memory of ", device->spec(), ", because ", missing)};
}

}  // namespace detail

void set_default(Placement placement) {
  detail::check_level(placement);
  auto replaced = std::make_shared<const Placement>(std::move(placement));
  const std::scoped_lock lock(detail::process_default().mutex);
  std::swap(detail::process_default().placement, replaced);
}

}  // namespace devferry
