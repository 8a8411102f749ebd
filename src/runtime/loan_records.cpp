#include "runtime/loan_records.hpp"

#include <map>
#include <tuple>

#include "runtime/device_state.hpp"
#include "runtime/sharers.hpp"
#include "support/fork.hpp"

namespace devferry::detail {
namespace {

using Key = std::tuple<const DeviceState*, const std::byte*, std::int64_t, Residence>;
using ByBytes = std::map<Key, std::shared_ptr<Memory>>;

struct LoanRecords {
  Mutex mutex;
  ByBytes all;
  std::size_t next_sweep = 0;
};

LoanRecords& loan_records() {
  static LoanRecords& instance = *new LoanRecords;
  return instance;
}

/// Drops the records that have no loan and no work, whenever their number has doubled.
void sweep(LoanRecords& state) {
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
  examined.clear();
  const std::scoped_lock lock(state.mutex);
  std::erase_if(state.all, [](const auto& entry) {
    // A loan would be a second owner. A record without work holds no other library's stream.
    return entry.second.use_count() == 1 && !entry.second->region.sharers->has_work();
  });
  state.next_sweep = (2 * state.all.size()) + 16;
}

}  // namespace

std::shared_ptr<Memory> loan_record_for(const Memory& imported) {
  LoanRecords& state = loan_records();
  sweep(state);
  DeviceState& device = imported.device.state();
  const Location& start = imported.region.start;
  const std::scoped_lock lock(state.mutex);
  std::shared_ptr<Memory>& known =
      state.all[{&device, start.address, imported.nbytes, start.residence}];
  if (!known) {
    Region region{.start = start,
                  .host_accessible = imported.region.host_accessible,
                  .sharers = std::make_shared<Sharers>(device.context().common_streams()),
                  .mirror_shift = imported.region.mirror_shift};
    known = std::make_shared<Memory>(
        Memory{imported.device, std::move(region), imported.nbytes, imported.kind});
  }
  return known;
}

}  // namespace devferry::detail
