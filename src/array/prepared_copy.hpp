#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "array/assignment.hpp"
#include "array/explanation.hpp"
#include "devferry/array.hpp"
#include "devferry/casting.hpp"
#include "layout/plan.hpp"
#include "runtime/running.hpp"

namespace devferry::detail {

/// A copy that has been checked and turned into plans. It keeps its operands alive, and can be run
/// any number of times, described, or batched with others. Routes are chosen for each run, because
/// they depend on the queue.
class PreparedCopy {
 public:
  /// Throws as `copy` does for bad arguments.
  PreparedCopy(const Array& dst, const Array& src, Casting casting = Casting::Equiv);

  /// Whether the destination has valid contents. See `Access::damages_if_refused`.
  enum class Destination : std::uint8_t { InUse, Fresh };

  /// Prepares a copy and runs it. One that the host can make at once takes no hold on its operands,
  /// which would be a tenth of the time of a small one.
  static void run_once(const Array& dst, const Array& src, Casting casting,
                       const std::optional<Queue>& queue, Destination destination);

  const Access& written() const { return written_; }
  const Access& read() const { return read_; }

  /// Whether nothing would change.
  bool is_empty() const { return first_.run == 0; }

  /// The copy as one plan. Null if it is empty, needs several plans, or needs a temporary.
  const CopyPlan* only_plan() const {
    return first_.run > 0 && later_.empty() && !overlap_ ? &first_ : nullptr;
  }

  void for_each_plan(FunctionRef<void(const CopyPlan&)> visit) const;

  /// For a copy that has an `only_plan`: chooses its route and builds its kernels.
  Work prepare(const std::optional<Queue>& queue) const;

  /// Builds the kernels that a blocking run needs, if it needs no temporary.
  void build_kernels() const;

  void run(const std::optional<Queue>& queue) const;

  /// Adds what a blocking run would do.
  void explain(Explanation& explanation) const;

 private:
  /// The operands of a copy whose source must first be copied to a temporary.
  struct Overlap {
    Array dst;
    Array src;
    Casting casting;
  };

  PreparedCopy(const Array& dst, const Array& src, Casting casting, const Assignment& assignment);

  std::vector<Work> prepare_all(const std::optional<Queue>& queue) const;

  Access written_;
  Access read_;
  /// A record with padding or mixed byte order has a plan for each part of it.
  CopyPlan first_;
  std::vector<CopyPlan> later_;
  std::shared_ptr<const Overlap> overlap_;
};

}  // namespace devferry::detail
