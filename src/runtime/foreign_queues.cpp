#include "runtime/foreign_queues.hpp"

#include <algorithm>
#include <vector>

#include "runtime/queue_state.hpp"

namespace devferry::detail {
namespace {

struct ForeignQueues {
  Mutex mutex;
  std::vector<Queue> all;
};

ForeignQueues& foreign_queues() {
  static ForeignQueues& instance = *new ForeignQueues;
  return instance;
}

}  // namespace

Queue queue_for_foreign_stream(const Device& device, const void* native_handle,
                               FunctionRef<std::unique_ptr<Stream>()> wrap) {
  // Examine the queues outside the lock, because doing so may release operands and their owners.
  std::vector<Queue> kept;
  {
    const std::scoped_lock lock(foreign_queues().mutex);
    kept.swap(foreign_queues().all);
  }
  std::erase_if(kept, [](const Queue& queue) { return queue.state().is_idle(); });
  const auto same = std::ranges::find_if(kept, [&](const Queue& queue) {
    return native_handle != nullptr && queue.device() == device &&
           queue.state().native_handle() == native_handle;
  });
  Queue queue = same != kept.end() ? *same
                                   : kept.emplace_back(QueueState::create(
                                         device, wrap(), QueueState::Sharing::WithOtherLibraries));
  const std::scoped_lock lock(foreign_queues().mutex);
  foreign_queues().all.insert(foreign_queues().all.end(), kept.begin(), kept.end());
  return queue;
}

}  // namespace devferry::detail
