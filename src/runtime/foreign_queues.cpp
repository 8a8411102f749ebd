#include "runtime/foreign_queues.hpp"

#include <map>
#include <utility>

#include "runtime/queue_state.hpp"

namespace devferry::detail {
namespace {

/// How many other streams' queues one call examines. Doing them all would be quadratic in a program
/// that makes a stream for every step.
constexpr std::size_t kExaminedPerCall = 8;

using Key = std::pair<const DeviceState*, const void*>;
using Queues = std::multimap<Key, Queue>;

struct ForeignQueues {
  Mutex mutex;
  Queues all;
  Key last_examined;

  /// Removes and returns the queues of `wanted`, and those whose turn it is.
  Queues take(const Key& wanted) {
    Queues taken;
    const std::scoped_lock lock(mutex);
    while (auto node = all.extract(wanted)) taken.insert(std::move(node));
    for (std::size_t count = 0; count < kExaminedPerCall && !all.empty(); ++count) {
      const auto next = all.upper_bound(last_examined);
      last_examined = taken.insert(all.extract(next != all.end() ? next : all.begin()))->first;
    }
    return taken;
  }
};

ForeignQueues& foreign_queues() {
  static ForeignQueues& instance = *new ForeignQueues;
  return instance;
}

}  // namespace

Queue queue_for_foreign_stream(const Device& device, const void* native_handle,
                               FunctionRef<std::unique_ptr<Stream>()> wrap) {
  // Examine the queues outside the lock, because doing so may release operands and their owners.
  const Key wanted{&device.state(), native_handle};
  Queues kept = foreign_queues().take(wanted);
  std::erase_if(kept, [](const auto& known) { return known.second.state().is_idle(); });
  auto same = kept.find(wanted);
  if (same == kept.end()) {
    const Queue fresh = QueueState::create(device, wrap(), QueueState::Sharing::WithOtherLibraries);
    same = kept.emplace(Key{wanted.first, fresh.state().native_handle()}, fresh);
  }
  Queue queue = same->second;
  const std::scoped_lock lock(foreign_queues().mutex);
  foreign_queues().all.merge(kept);
  return queue;
}

}  // namespace devferry::detail
