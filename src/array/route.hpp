#pragma once

#include <cstdint>

#include "layout/plan.hpp"
#include "runtime/device_state.hpp"
#include "runtime/memory.hpp"

namespace devferry::detail {

enum class Route : std::uint8_t {
  Host,      ///< The host copies, after mapping any side that is not host memory.
  Transfer,  ///< One linear transfer.
  Pitched,   ///< A few rectangular transfers.
  Kernel,    ///< A copy kernel, within one context.
  Fill,      ///< A memset or a kernel that repeats one value from the host.
  Relay,     ///< A transfer and a kernel, with scratch memory on the device between them.
  Peer,      ///< Directly between two devices, which pack and unpack the data if needed.
  Staged,    ///< In pieces, through bounded staging memory.
};

/// Whether the host should copy this memory itself. For example, CUDA managed memory is left to its
/// device, because accessing it from the host would migrate it.
inline bool is_on_host(const Memory& memory) {
  const Residence residence = memory.region.start.residence;
  return memory.region.host_accessible &&
         (residence != Residence::Shared || memory.device.state().info().shares_host_memory);
}

/// The device whose stream runs any route but `Host`, `Peer` and `Staged`.
inline const Device& moving_device(const Memory& dst, const Memory& src) {
  return is_on_host(dst) ? src.device : dst.device;
}

/// The location of `memory` for use on `device`'s streams. The memory must be on that device or on
/// the host.
Location location_for(const DeviceState& device, const Memory& memory);

/// How far `device` can use the host's side of a copy between it and the host.
Pinning pinning_for(const DeviceState& device, const CopyPlan& plan, const Memory& dst,
                    const Memory& src);

struct Circumstances {
  bool is_queued = false;       ///< In a queue of the device that moves the bytes.
  bool can_read_source = true;  ///< Nothing is waiting to write the source.
  /// False if the host's copying would hold up a caller who expects only to enqueue.
  bool may_map = true;
};

/// Chooses the route for a plan whose source and destination share no byte.
Route choose_route(const CopyPlan& plan, const Memory& dst, const Memory& src,
                   Circumstances circumstances = {});

/// Whether copy kernels can be built for `memory`'s device, and can access the memory.
bool has_copy_kernels(const Memory& memory);

}  // namespace devferry::detail
