#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "layout/plan.hpp"
#include "runtime/memory.hpp"

namespace devferry::detail {

/// The text of `explain`, gathered step by step.
class Explanation {
 public:
  /// Adds lines. Steps run one after another, so only the largest `staged` counts.
  void add(std::string_view lines, std::int64_t moved = 0, std::int64_t staged = 0);

  /// Adds the axes of `plan`, and its conversion if it has one.
  void add_plan(const CopyPlan& plan);

  void add_places(const Memory& dst, const Memory& src);

  /// The lines so far, and then the totals.
  std::string text() const;

 private:
  std::string lines_;
  std::int64_t moved_ = 0;
  std::int64_t staged_ = 0;
};

}  // namespace devferry::detail
