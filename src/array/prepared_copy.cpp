#include "array/prepared_copy.hpp"

#include <utility>

#include "array/assignment.hpp"
#include "array/copying.hpp"
#include "array/route.hpp"
#include "array/step.hpp"
#include "devferry/error.hpp"
#include "hostcopy/hostcopy.hpp"
#include "runtime/damage.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/registry.hpp"

namespace devferry::detail {
namespace {

/// Copies `src` to a compact temporary, allocated directly on its device, or on `cpu` if `src` is
/// in host memory.
Array copy_to_temporary(const Array& src, const std::optional<Queue>& queue) {
  const Layout layout = src.layout().compacted(Order::Keep);
  const Device& device = is_on_host(*src.buffer().memory()) ? cpu_device() : src.device();
  Array temporary(allocate_buffer(device, layout.nbytes(), MemoryKind::Device), src.dtype(),
                  layout);
  initialize(temporary, src, queue);
  return temporary;
}

/// Call this while handling the failure of a step that follows others. The step may have been
/// refused before its access was recorded. The earlier steps end first, because their success
/// clears marks.
void mark_half_written(const Access& written) {
  finish_conflicts(written);
  record_refusal({&written, 1}, std::current_exception());
}

bool host_may_use_now(const Access& access) {
  return is_on_host(*access.memory) && !may_have_foreign_work(*access.memory) && is_ready(access);
}

}  // namespace

PreparedCopy::PreparedCopy(const Array& dst, const Array& src, Casting casting)
    : written_(Access::of(dst.buffer(), dst.layout(), Mode::Write)),
      read_(Access::of(src.buffer(), src.layout(), Mode::Read)) {
  const Assignment assignment(dst, src, casting);
  if (assignment.is_empty()) return;
  assignment.for_each_plan([&](const CopyPlan& plan) {
    if (first_.run == 0) {
      first_ = plan;
    } else {
      later_.push_back(plan);
    }
  });
  if (first_.run > 0 && assignment.overlaps()) {
    overlap_ = std::make_shared<const Overlap>(Overlap{dst, src, casting});
  }
}

void PreparedCopy::for_each_plan(FunctionRef<void(const CopyPlan&)> visit) const {
  if (!is_empty()) visit(first_);
  for (const CopyPlan& plan : later_) visit(plan);
}

Work PreparedCopy::prepare(const std::optional<Queue>& queue) const {
  return choose_step(first_, *written_.memory, read_, queue)->prepare({written_, read_}, queue);
}

// All steps are prepared before any runs, so that a build cannot fail halfway through.
std::vector<Work> PreparedCopy::prepare_all(const std::optional<Queue>& queue) const {
  std::vector<Work> works;
  Access written = written_;
  for_each_plan([&](const CopyPlan& plan) {
    works.push_back(
        choose_step(plan, *written.memory, read_, queue)->prepare({written, read_}, queue));
    // The plans for a record's later fields only complete the first one's write, so they must not
    // clear the damage mark if it failed.
    written.mode = Mode::ReadWrite;
    written.damages_if_refused = true;
  });
  return works;
}

void PreparedCopy::build_kernels() const {
  if (!overlap_) prepare_all(std::nullopt);
}

void PreparedCopy::run(const std::optional<Queue>& queue) const {
  if (is_empty()) return;
  const Memory& to = *written_.memory;
  const Memory& from = *read_.memory;
  to.device.state().check_usable();
  from.device.state().check_usable();
  if (overlap_) {
    PreparedCopy rest(overlap_->dst, copy_to_temporary(overlap_->src, queue), overlap_->casting);
    rest.written_ = written_;
    rest.run(queue);
    return;
  }
  if (!queue && host_may_use_now(written_) && host_may_use_now(read_)) {
    for_each_plan([&](const CopyPlan& plan) {
      hostcopy::run(plan, to.region.start.address, from.region.start.address);
    });
    return;
  }

  std::vector<Work> works = prepare_all(queue);
  for (Work& work : works) {
    try {
      run_work(std::move(work), queue);
    } catch (const Error&) {
      if (&work != &works.front()) {
        Access half_written = written_;
        half_written.mode = Mode::ReadWrite;
        half_written.damages_if_refused = true;
        mark_half_written(half_written);
      }
      throw;
    }
  }
}

void PreparedCopy::explain(Explanation& explanation) const {
  const std::int64_t temporary = overlap_ ? overlap_->src.layout().nbytes() : 0;
  for_each_plan([&](const CopyPlan& plan) {
    const std::unique_ptr<Step> step = choose_step(plan, *written_.memory, read_, std::nullopt);
    explanation.add(step->describe(), plan.bytes(), step->staged_bytes() + temporary);
    explanation.add_plan(plan);
  });
  if (overlap_) explanation.add("overlap: the source is first copied to a temporary");
}

}  // namespace devferry::detail
