#include "runtime/stand_ins.hpp"

#include <map>
#include <tuple>

#include "runtime/device_state.hpp"
#include "runtime/sharers.hpp"
#include "support/fork.hpp"

namespace devferry::detail {
namespace {

using Key = std::tuple<const DeviceState*, const std::byte*, std::int64_t, Residence>;
using ByBytes = std::map<Key, std::shared_ptr<Memory>>;

struct StandIns {
  Mutex mutex;
  ByBytes all;
  std::size_t next_sweep = 0;
};

StandIns& stand_ins() {
  static StandIns& instance = *new StandIns;
  return instance;
}

/// Drops the stand-ins that have no loan and no work, whenever their number has doubled.
void sweep(StandIns& state) {
  ByBytes examined;
  {
    const std::scoped_lock lock(state.mutex);
    if (state.all.size() < state.next_sweep) return;
    examined = state.all;
  }
  for (const auto& [key, memory] : examined) {
    // This forgets the fences that have been reached.
    if (memory->device.state().is_usable()) memory->region.sharers->pending_fences();
  }
  const std::scoped_lock lock(state.mutex);
  std::erase_if(state.all, [&](const auto& entry) {
    const auto& [key, memory] = entry;
    // A loan would be a third owner.
    return examined.contains(key) && examined.at(key) == memory && memory.use_count() == 2 &&
           !memory->region.sharers->has_work();
  });
  state.next_sweep = (2 * state.all.size()) + 16;
}

}  // namespace

std::shared_ptr<Memory> stand_in_for(const Memory& imported) {
  StandIns& state = stand_ins();
  sweep(state);
  DeviceState& device = imported.device.state();
  const Location& start = imported.region.start;
  const std::scoped_lock lock(state.mutex);
  std::shared_ptr<Memory>& known =
      state.all[{&device, start.address, imported.nbytes, start.residence}];
  if (!known) {
    Region region{.start = start,
                  .host_accessible = imported.region.host_accessible,
                  .sharers = std::make_shared<Sharers>(device.context().common_streams())};
    known = std::make_shared<Memory>(
        Memory{imported.device, std::move(region), imported.nbytes, imported.kind});
  }
  return known;
}

}  // namespace devferry::detail
