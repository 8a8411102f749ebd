#include "array/prepared_copy.hpp"

#include <utility>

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

/// The plans for a record's later fields only complete the first one's write, so they must not
/// clear the damage mark if it failed.
Access completing(Access written) {
  written.mode = Mode::ReadWrite;
  written.damages_if_refused = true;
  return written;
}

/// Call this while handling the failure of a step that follows others. The step may have been
/// refused before its access was recorded. The earlier steps end first, because their success
/// clears marks.
void mark_half_written(const Access& written) {
  finish_conflicts(written);
  record_refusal({&written, 1}, std::current_exception());
}

bool host_may_use_now(const Memory& memory, const Footprint& footprint) {
  return is_on_host(memory) && memory.device.state().is_usable() &&
         !may_have_foreign_work(memory) && is_ready(footprint);
}

bool host_may_use_now(const Array& array, Mode mode) {
  return host_may_use_now(*array.buffer().memory(),
                          Footprint::of(array.buffer(), array.layout().span(), mode));
}

/// `plans` has a `for_each_plan`.
void run_on_host(const auto& plans, const Memory& dst, const Memory& src) {
  plans.for_each_plan([&](const CopyPlan& plan) {
    hostcopy::run(plan, dst.region.start.address, src.region.start.address);
  });
}

}  // namespace

PreparedCopy::PreparedCopy(const Array& dst, const Array& src, Casting casting)
    : PreparedCopy(dst, src, casting, Assignment(dst, src, casting)) {}

PreparedCopy::PreparedCopy(const Array& dst, const Array& src, Casting casting,
                           const Assignment& assignment)
    : written_(Access::of(dst.buffer(), dst.layout(), Mode::Write)),
      read_(Access::of(src.buffer(), src.layout(), Mode::Read)) {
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

void PreparedCopy::run_once(const Array& dst, const Array& src, Casting casting,
                            const std::optional<Queue>& queue, Destination destination) {
  const Assignment assignment(dst, src, casting);
  if (assignment.is_empty()) return;
  if (!queue && host_may_use_now(dst, Mode::Write) && host_may_use_now(src, Mode::Read) &&
      !assignment.overlaps()) {
    run_on_host(assignment, *dst.buffer().memory(), *src.buffer().memory());
    return;
  }
  PreparedCopy copy(dst, src, casting, assignment);
  copy.written_.damages_if_refused = destination == Destination::Fresh;
  copy.run(queue);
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
  for_each_plan([&](const CopyPlan& plan) {
    const Access written = works.empty() ? written_ : completing(written_);
    works.push_back(
        choose_step(plan, *written.memory, read_, queue)->prepare({written, read_}, queue));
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
  if (!queue && host_may_use_now(to, written_) && host_may_use_now(from, read_)) {
    run_on_host(*this, to, from);
    return;
  }

  std::vector<Work> works = prepare_all(queue);
  for (Work& work : works) {
    try {
      run_work(std::move(work), queue);
    } catch (const Error&) {
      if (&work != &works.front()) mark_half_written(completing(written_));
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
