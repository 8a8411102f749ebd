#include "layout/overlap.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "layout/plan.hpp"
#include "support/arithmetic.hpp"

// Two layouts share a byte if an offset counted up from the start of `a` meets an offset counted
// down from the end of `b`. So the test searches for bounded counts such that the sum of each
// stride times its count equals a given distance.

namespace devferry::detail {
namespace {

// The search gives up after this many steps, which take about a millisecond. Slices of one array
// need only a few steps per axis.
constexpr int kMaxSteps = 50'000;

struct Term {
  std::int64_t stride = 0;
  std::int64_t max_count = 0;
  std::int64_t later_reach = 0;  ///< The most that the later terms can add.
  std::int64_t divisor = 0;      ///< Divides every sum of this term and the later ones.
};

void add_term(std::vector<Term>& terms, std::int64_t stride, std::int64_t max_count) {
  if (stride == 0 || max_count == 0) return;
  const auto same = std::ranges::find(terms, stride, &Term::stride);
  if (same == terms.end()) {
    terms.push_back({stride, max_count});
  } else {
    same->max_count += max_count;
  }
}

bool can_sum_to(std::span<const Term> terms, std::int64_t distance, int& steps_left) {
  if (terms.empty()) return distance == 0;
  const Term& term = terms.front();
  if (distance % term.divisor != 0) return false;
  const std::int64_t least =
      ceil_div(std::max<std::int64_t>(distance - term.later_reach, 0), term.stride);
  const std::int64_t most = std::min(term.max_count, distance / term.stride);
  for (std::int64_t count = least; count <= most; ++count) {
    if (--steps_left < 0) return true;
    if (can_sum_to(terms.subspan(1), distance - (count * term.stride), steps_left)) return true;
  }
  return false;
}

}  // namespace

bool may_overlap(const Layout& a, const Layout& b) {
  if (a.nbytes() == 0 || b.nbytes() == 0 || !a.span().intersects(b.span())) return false;

  std::vector<Term> terms;
  for (const Layout* layout : {&a, &b}) {
    add_term(terms, 1, layout->itemsize() - 1);
    for (std::size_t i = 0; i < layout->rank(); ++i) {
      add_term(terms, std::abs(layout->strides()[i]), layout->shape()[i] - 1);
    }
  }
  std::ranges::sort(terms, std::greater(), &Term::stride);
  std::int64_t reach = 0;
  std::int64_t divisor = 0;
  for (std::size_t i = terms.size(); i-- > 0;) {
    terms[i].later_reach = reach;
    terms[i].divisor = divisor = std::gcd(divisor, terms[i].stride);
    reach = checked_add(reach, terms[i].stride * terms[i].max_count);
  }
  int steps_left = kMaxSteps;
  return can_sum_to(terms, b.span().end - 1 - a.span().begin, steps_left);
}

bool may_overlap_itself(const Layout& layout) {
  // A plan omits broadcast axes, so it has fewer bytes than a layout that has any.
  const CopyPlan plan = plan_copy(layout, layout);
  return plan.bytes() < layout.nbytes() || plan.is_ordered();
}

}  // namespace devferry::detail
