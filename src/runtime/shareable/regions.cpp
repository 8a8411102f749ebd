#include "runtime/shareable/regions.hpp"

#include <algorithm>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "runtime/mirrors.hpp"
#include "runtime/sharers.hpp"
#include "support/text.hpp"

namespace devferry::detail {

ExportableMemory* memory_for_sharing(const Device& device, MemoryKind kind) {
  if (device.state().info().shares_host_memory) return nullptr;
  ExportableMemory* memory = device.state().context().exportable_memory();
  if (memory == nullptr || kind != MemoryKind::Device) {
    fail<DeviceError>("'", to_string(kind), "' memory of ", device.spec(), " cannot be shared ",
                      "between processes in place; send a copy with pack, or move the data to ",
                      memory != nullptr ? "its 'device' memory" : "cpu", " first");
  }
  return memory;
}

std::int64_t usable_bytes(const Hold& hold, const Device& device) {
  return std::min(hold.block().size(), device.state().info().max_allocation);
}

Region open_block(Hold hold, const Device& device, MemoryKind kind, bool readonly) {
  Context& context = device.state().context();
  ExportableMemory* on_device = memory_for_sharing(device, kind);
  const std::int64_t nbytes = usable_bytes(hold, device);
  std::byte* start = hold.segment().address(on_device, readonly) + hold.block().begin;
  auto keeper = std::make_shared<const Hold>(std::move(hold));

  Region region =
      on_device != nullptr
          ? Region{.start = {.address = start, .residence = Residence::Device}, .keeper = keeper}
          : context.use_host_memory({start, nbytes, kind, readonly, keeper});
  region.mirror_shift = mirror_at(start).shift;
  if (device.state().is_cpu()) return region;

  region.sharers = std::make_shared<Sharers>(context.common_streams());
  region.keeper = std::shared_ptr<Region>(new Region(region), [](Region* inner) {
    release_after_sharers(*inner);
    delete inner;
  });
  return region;
}

}  // namespace devferry::detail
