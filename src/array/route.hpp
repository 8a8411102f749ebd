#pragma once

#include <cstdint>

#include "layout/plan.hpp"
#include "runtime/device_state.hpp"
#include "runtime/memory.hpp"

namespace devferry::detail {

enum class Route : std::uint8_t {
  Host,      ///< The host copies, after mapping any side that is not already its own.
  Transfer,  ///< One linear transfer.
  Pitched,   ///< A few rectangular transfers.
  Kernel,    ///< A copy kernel, within one context.
  Peer,      ///< Straight from one device to another, which pack and unpack where need be.
  Staged,    ///< In pieces, through bounded staging memory.
};

/// Whether the host should copy this memory itself. CUDA managed memory, for one, is left to its
/// device, because touching it would migrate it.
inline bool is_on_host(const Memory& memory) {
  const Residence residence = memory.region.start.residence;
  return memory.region.host_accessible &&
         (residence != Residence::Shared || memory.device.state().info().shares_host_memory);
}

/// The device whose stream runs a `Transfer`, `Pitched` or `Kernel` route.
inline const Device& moving_device(const Memory& dst, const Memory& src) {
  return is_on_host(dst) ? src.device : dst.device;
}

/// How `device`'s streams see `memory`, which is their own or on the host.
Location location_for(const DeviceState& device, const Memory& memory);

/// For a plan whose sides share no byte.
Route choose_route(const CopyPlan& plan, const Memory& dst, const Memory& src);

/// Whether copy kernels can be built for `memory`'s device, and can reach it.
bool has_copy_kernels(const Memory& memory);

}  // namespace devferry::detail
