#include "devferry/buffer.hpp"

#include <array>
#include <limits>
#include <stdexcept>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/block_cache.hpp"
#include "runtime/device_state.hpp"
#include "runtime/memory.hpp"
#include "runtime/mirrors.hpp"
#include "runtime/ordering.hpp"
#include "runtime/placing.hpp"
#include "runtime/registry.hpp"
#include "runtime/running.hpp"
#include "runtime/shared_ranges.hpp"
#include "runtime/sharers.hpp"
#include "support/keep.hpp"
#include "support/text.hpp"

namespace devferry {
namespace detail {

void check_kind(const Device& device, MemoryKind kind) {
  if (device.state().has_kind(kind)) return;
  std::string kinds;
  for (const MemoryKind offered : device.kinds()) kinds += concat(" '", to_string(offered), "'");
  fail<std::invalid_argument>(device.spec(), " has no memory of kind '", to_string(kind),
                              "'; it has", kinds);
}

namespace {

Region allocate_with_remedies(const Device& device, BlockSource::Request request, MemoryKind kind,
                              BlockSource* pool) {
  check_kind(device, kind);
  DeviceState& state = device.state();
  Context& context = state.context();
  const std::int64_t nbytes = request.nbytes;
  if (nbytes > context.info().max_allocation) {
    fail<OutOfMemoryError>("cannot allocate ", nbytes, " bytes: one buffer on ", device.spec(),
                           " holds at most ", context.info().max_allocation);
  }
  if (nbytes == 0) return {.host_accessible = state.is_cpu() || kind != MemoryKind::Device};

  const auto trim_pool = [&] {
    if (pool != nullptr) pool->trim();
  };
  const auto trim_device = [&] {
    if (pool == nullptr || pool->has_room(nbytes)) state.trim();
  };
  const auto finish_queues = [] { finish_all_queues(); };
  const auto stop_rounding = [&] { request.exactly = true; };
  // These come in order of cost. Waiting for the queues returns the blocks of dropped buffers that
  // pending work was holding. One of those may fit, so retry before trimming again.
  const std::array<FunctionRef<void()>, 6> remedies{trim_pool, trim_device, finish_queues,
                                                    trim_pool, trim_device, stop_rounding};
  BlockSource* cache = pool != nullptr ? pool : state.cache(kind);
  for (const auto* remedy = remedies.begin();; ++remedy) {
    try {
      return cache != nullptr ? cache->lend(request) : context.allocate(nbytes, kind);
    } catch (const OutOfMemoryError&) {
      if (remedy == remedies.end()) throw;
    }
    (*remedy)();
  }
}

}  // namespace

Region allocate_region(const Device& device, std::int64_t nbytes, MemoryKind kind,
                       BlockSource* pool) {
  return allocate_with_remedies(device, {nbytes}, kind, pool);
}

Buffer own_region(const Device& device, Region region, std::int64_t nbytes, MemoryKind kind) {
  return Buffer(std::make_shared<Memory>(Memory{device, std::move(region), nbytes, kind}));
}

Buffer allocate_buffer(const Device& device, std::int64_t nbytes, MemoryKind kind) {
  Region region =
      allocate_with_remedies(device, {.nbytes = nbytes, .is_temporary = true}, kind, nullptr);
  return own_region(device, std::move(region), nbytes, kind);
}

Buffer sub_buffer(const Buffer& parent, std::int64_t offset, std::int64_t nbytes,
                  std::shared_ptr<const void> keeper) {
  auto part = std::make_shared<Memory>(*parent.memory());
  part->region.start = part->region.start + offset;
  part->region.keeper = keeper ? std::move(keeper) : parent.memory();
  if (part->whole.expired()) part->whole = parent.memory();
  part->region.zeroed = false;
  part->nbytes = nbytes;
  part->alignment = 0;
  return Buffer(std::move(part));
}

void make_read_only(const Buffer& imported) { imported.memory()->readonly = true; }

Buffer without_readonly_mark(const Buffer& buffer) {
  Buffer twin = sub_buffer(buffer, 0, buffer.nbytes());
  twin.memory()->readonly = false;
  return twin;
}

void inherit_saved_placement(const Buffer& twin, const Buffer& original) {
  twin.memory()->displaced_from = original.memory()->displaced_from;
}

void check_pointer(const void* pointer, std::int64_t nbytes) {
  const auto address = reinterpret_cast<std::intptr_t>(pointer);
  if (nbytes < 0) fail<std::invalid_argument>("a buffer cannot have ", nbytes, " bytes");
  if (nbytes > 0 && address == 0) {
    fail<std::invalid_argument>("a null pointer cannot hold ", nbytes, " bytes");
  }
  if (address < 0 || nbytes > std::numeric_limits<std::intptr_t>::max() - address) {
    fail<std::invalid_argument>(nbytes, " bytes at address ", address, " cannot be memory");
  }
}

Buffer adopt_region(const Device& device, AdoptedRegion adopted, std::int64_t nbytes,
                    std::shared_ptr<const void> owner) {
  adopted.region.keeper = keep_both(std::move(adopted.region.keeper), std::move(owner));
  if (!device.state().is_cpu() && nbytes > 0) {
    adopted.region.sharers = std::make_shared<Sharers>(device.state().context().common_streams());
    adopted.region.sharers->expose(Exposure::Raw);
  }
  const Mirror mirror = mirror_at(adopted.region.start.address);
  adopted.region.mirror_shift = mirror.shift;
  Buffer buffer = own_region(device, std::move(adopted.region), nbytes, adopted.kind);
  buffer.memory()->readonly = mirror.readonly;
  buffer.memory()->is_imported = true;
  return buffer;
}

}  // namespace detail

Buffer::Buffer(std::int64_t nbytes, const Placement& placement, std::int64_t alignment)
    : Buffer(detail::allocate(nbytes, alignment, placement)) {}

Buffer Buffer::from_pointer(void* pointer, std::int64_t nbytes, const Device& device,
                            std::shared_ptr<const void> owner) {
  detail::check_pointer(pointer, nbytes);
  auto* address = static_cast<std::byte*>(pointer);
  detail::AdoptedRegion adopted{
      {.start = {.address = address}, .host_accessible = device.state().is_cpu()}};
  if (nbytes > 0) adopted = device.state().context().adopt(address, nbytes);
  return detail::adopt_region(device, std::move(adopted), nbytes, std::move(owner));
}

Buffer Buffer::wrap(std::span<std::byte> bytes, std::shared_ptr<const void> owner) {
  return from_pointer(bytes.data(), static_cast<std::int64_t>(bytes.size()), detail::cpu_device(),
                      std::move(owner));
}

Buffer Buffer::wrap(std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  Buffer buffer =
      wrap(std::span(const_cast<std::byte*>(bytes.data()), bytes.size()), std::move(owner));
  detail::make_read_only(buffer);
  return buffer;
}

std::int64_t Buffer::nbytes() const { return memory_->nbytes; }
const Device& Buffer::device() const { return memory_->device; }
MemoryKind Buffer::kind() const { return memory_->kind; }
bool Buffer::readonly() const { return memory_->readonly; }
std::int64_t Buffer::alignment() const { return memory_->alignment; }
bool Buffer::host_accessible() const { return memory_->region.host_accessible; }

void* Buffer::pointer() const {
  if (const std::shared_ptr<detail::Sharers>& sharers = memory_->region.sharers) {
    sharers->expose(detail::Exposure::Raw);
    detail::list_as_raw(memory_);
    sharers->finish_inherited();
  }
  return memory_->region.start.address;
}

void Buffer::synchronize() const {
  detail::prepare_export(detail::Access::whole(*this, detail::Mode::ReadWrite));
}

void Buffer::prefetch(const std::optional<Device>& device,
                      const std::optional<Queue>& queue) const {
  const Device& target = device ? *device : this->device();
  const bool to_host = target.state().is_cpu();
  if (!to_host && target.backend() != this->device().backend()) {
    detail::fail<std::invalid_argument>("prefetch: memory of ", this->device().spec(),
                                        " cannot move to ", target.spec());
  }
  if (kind() != MemoryKind::Shared || nbytes() == 0 || this->device().state().is_cpu()) return;

  const Device& mover = to_host || target == this->device() ? this->device() : target;
  detail::run_on_device(
      mover, queue, {detail::Access::whole(*this, detail::Mode::Read)},
      [start = memory_->region.start, size = nbytes(), to_host](
          detail::Stream& stream, detail::Writing&) { stream.prefetch(start, size, to_host); });
}

}  // namespace devferry
