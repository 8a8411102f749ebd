#pragma once

#include <optional>

#include "layout/plan.hpp"
#include "runtime/queue_state.hpp"

namespace devferry::detail {

/// One plan of a copy, with its route chosen and its kernels built. A copy prepares all its steps
/// before it runs any, so that a build cannot fail halfway through. The memories and the queue must
/// outlive the step.
class Step {
 public:
  /// `read` is the copy's access to `src`.
  Step(const CopyPlan& plan, const Memory& dst, const Access& read,
       const std::optional<Queue>& queue);

  void run(const Access& written) &&;

 private:
  void prepare_between_peers();
  void prepare_relay();
  bool is_queued_fill_of_pinned() const;
  bool can_read_source() const;
  Blocking blocking_over_link(std::int64_t transferred_bytes) const;

  CopyPlan plan_;
  const Memory& dst_;
  const Memory& src_;
  const std::optional<Queue>& queue_;
  Accesses others_;  ///< Every access but the one to the destination.

  // The step is either a job, or commands for a stream of `device_`.
  Job job_;
  StoredCommands commands_;
  const Device* device_;
  Blocking blocking_ = Blocking::Never;
};

}  // namespace devferry::detail
