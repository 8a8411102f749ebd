#include "serial/sharing/opening.hpp"

#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "runtime/memory.hpp"
#include "runtime/registry.hpp"
#include "runtime/shareable/regions.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

Device device_for_block(const SegmentFacts& segment, const std::string& spec) {
  if (!segment.is_on_device) {
    Device device(spec);
    if (device.state().info().shares_host_memory) return device;
    fail<DeviceError>(spec, " does not share the host's memory in this process, so it cannot open ",
                      "a Shared; send a copy with pack");
  }
  for (const Device& device : devices_of(spec.substr(0, spec.find(':')))) {
    ExportableMemory* memory = device.state().context().exportable_memory();
    if (memory != nullptr && memory->identity() == segment.device) return device;
  }
  fail<DeviceError>(
      "a Shared lies on the GPU that its sender calls ", spec,
      ", which this process cannot see; make that GPU visible, or send a copy with pack");
}

}  // namespace

std::vector<Buffer> open_buffers(const SharedContents& contents, bool readonly) {
  // Buffers that overlap start at the same byte. They use one mapping, so that other libraries see
  // the overlap.
  std::set<std::pair<std::optional<std::size_t>, std::int64_t>> written;
  for (const SharedBuffer& one : contents.buffers) {
    if (!one.readonly && !readonly) written.emplace(one.block, one.offset);
  }

  std::map<std::tuple<std::size_t, std::string_view, MemoryKind, bool>, Buffer> blocks;
  const auto whole_block = [&](std::size_t index, const SharedBuffer& one) -> const Buffer& {
    const bool is_written = written.contains({index, one.offset});
    const auto key = std::tuple(index, std::string_view(one.device), one.kind, is_written);
    if (const auto known = blocks.find(key); known != blocks.end()) return known->second;
    const Hold& hold = contents.blocks[index];
    const Device device = device_for_block(hold.segment().facts(), one.device);
    check_kind(device, one.kind);
    Region region = open_block(hold.again(), device, one.kind, !is_written);
    const Buffer block =
        own_region(device, std::move(region), usable_bytes(hold, device), one.kind);
    return blocks.emplace(key, block).first->second;
  };

  std::vector<Buffer> buffers;
  buffers.reserve(contents.buffers.size());
  for (const SharedBuffer& one : contents.buffers) {
    buffers.push_back(one.block ? sub_buffer(whole_block(*one.block, one), one.offset, one.nbytes)
                                : allocate_buffer(Device(one.device), 0, one.kind));
    buffers.back().memory()->alignment = one.alignment;
    if (one.readonly || readonly) make_read_only(buffers.back());
  }
  return buffers;
}

}  // namespace devferry::detail
