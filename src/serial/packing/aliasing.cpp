#include "serial/packing/aliasing.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <tuple>
#include <utility>

#include "layout/overlap.hpp"
#include "runtime/memory.hpp"

// Views are first separated by sorting them by the byte ranges that they span. Views whose ranges
// interleave, as the columns of a matrix do, are then separated by their phase, which is their
// position modulo a stride. Only the views that remain together are compared in pairs, within a
// budget of comparisons.

namespace devferry::detail {
namespace {

constexpr std::size_t kFewViews = 8;
constexpr int kMaxSplits = 8;
constexpr std::int64_t kComparisonsPerView = 32;
constexpr std::int64_t kInitialBudget = 100'000;

struct View {
  std::uintptr_t space = 0;
  ByteRange span;  ///< The byte range within `space`.
  const Layout* layout = nullptr;
  std::size_t index = 0;
  ByteRange phase = {};  ///< The bytes that it covers, modulo the period last tried.
};

bool share_bytes(const View& a, const View& b) {
  if (!a.span.intersects(b.span)) return false;
  const std::int64_t distance =
      (b.span.begin - b.layout->span().begin) - (a.span.begin - a.layout->span().begin);
  return may_overlap(*a.layout, b.layout->shifted(distance));
}

/// Among views with the same start, the longest comes first, because it is the most likely to
/// contain the others.
void sort_by_span(std::span<View> views) {
  std::ranges::sort(views, {}, [](const View& view) {
    return std::tuple(view.space, view.span.begin, -view.span.end);
  });
}

ByteRange phase_of(const View& view, std::int64_t period) {
  std::int64_t width = view.layout->itemsize();
  for (std::size_t i = 0; i < view.layout->rank(); ++i) {
    const std::int64_t stride = std::abs(view.layout->strides()[i]);
    if (stride % period != 0) width += (view.layout->shape()[i] - 1) * stride;
  }
  const std::int64_t begin = view.span.begin % period;
  return {begin, begin + width};
}

/// Views that are known to belong to one group, and that later views may still overlap.
struct OpenGroup {
  std::vector<const View*> members;
  std::int64_t end = 0;
};

class Grouping {
 public:
  explicit Grouping(std::size_t count) : leaders_(count) {
    std::iota(leaders_.begin(), leaders_.end(), 0);
  }

  void split_by_span(std::span<View> views, int splits) {
    sort_by_span(views);
    for (std::size_t first = 0, last = 0; first < views.size(); first = last) {
      std::int64_t end = views[first].span.end;
      for (last = first + 1; last < views.size() && views[last].space == views[first].space &&
                             views[last].span.begin < end;
           ++last) {
        end = std::max(end, views[last].span.end);
      }
      if (last - first > 1) resolve(views.subspan(first, last - first), splits);
    }
  }

  std::vector<std::size_t> finish() && {
    for (std::size_t i = 0; i < leaders_.size(); ++i) leaders_[i] = leader(i);
    return std::move(leaders_);
  }

 private:
  std::size_t leader(std::size_t index) {
    while (leaders_[index] != index) index = leaders_[index] = leaders_[leaders_[index]];
    return index;
  }

  void join(const View& a, const View& b) {
    const std::size_t first = leader(a.index);
    const std::size_t second = leader(b.index);
    leaders_[std::max(first, second)] = std::min(first, second);
  }

  void resolve(std::span<View> views, int splits) {
    if (views.size() > kFewViews && splits < kMaxSplits) {
      const Layout& sample = *views[views.size() / 2].layout;
      for (std::size_t i = 0; i < sample.rank(); ++i) {
        const std::int64_t period = std::abs(sample.strides()[i]);
        if (sample.shape()[i] > 1 && period > sample.itemsize() &&
            split_by_phase(views, period, splits + 1)) {
          return;
        }
      }
      sort_by_span(views);
    }
    if (compare_in_pairs(views)) return;
    for (const View& view : views) join(views.front(), view);
  }

  /// Splits the views by their phase within `period`. Returns false if they do not fall into at
  /// least two separate ranges of phase.
  bool split_by_phase(std::span<View> views, std::int64_t period, int splits) {
    std::int64_t covered = 0;  // The last range may wrap around into the start of the next period.
    for (View& view : views) {
      view.phase = phase_of(view, period);
      if (view.phase.size() >= period) return false;
      covered = std::max(covered, view.phase.end - period);
    }
    std::ranges::sort(views, {}, [](const View& view) { return view.phase.begin; });
    std::vector<std::size_t> cuts;
    for (std::size_t i = 0; i < views.size(); ++i) {
      if (views[i].phase.begin >= covered) cuts.push_back(i);
      covered = std::max(covered, views[i].phase.end);
    }
    if (cuts.size() < 2) return false;

    const std::size_t turn = cuts.front();
    std::rotate(views.begin(), views.begin() + static_cast<std::ptrdiff_t>(turn), views.end());
    cuts.push_back(views.size() + turn);
    for (std::size_t i = 0; i + 1 < cuts.size(); ++i) {
      split_by_span(views.subspan(cuts[i] - turn, cuts[i + 1] - cuts[i]), splits);
    }
    return true;
  }

  /// `views` must be sorted by span. Returns false if the budget ran out.
  bool compare_in_pairs(std::span<const View> views) {
    budget_ += kComparisonsPerView * std::ssize(views);
    std::vector<OpenGroup> groups;
    for (const View& view : views) {
      std::erase_if(groups, [&](const OpenGroup& group) { return group.end <= view.span.begin; });
      OpenGroup* home = nullptr;
      for (OpenGroup& group : groups) {
        if (!overlaps_group(view, group)) continue;
        join(view, *group.members.front());
        if (home == nullptr) {
          home = &group;
          continue;
        }
        budget_ -= std::ssize(group.members);
        home->members.insert(home->members.end(), group.members.begin(), group.members.end());
        home->end = std::max(home->end, std::exchange(group.end, 0));
      }
      if (home == nullptr) home = &groups.emplace_back();
      home->members.push_back(&view);
      home->end = std::max(home->end, view.span.end);
      if (budget_ < 0) {
        budget_ = 0;
        return false;
      }
    }
    return true;
  }

  /// Whether `view` shares a byte with a member of `group`. It tests the oldest member first, which
  /// is often the whole array, and then the nearest members.
  bool overlaps_group(const View& view, OpenGroup& group) {
    std::vector<const View*>& members = group.members;
    while (members.size() > 1 && members.back()->span.end <= view.span.begin) members.pop_back();
    const auto test = [&](const View* member) {
      --budget_;
      return share_bytes(view, *member);
    };
    return test(members.front()) || std::any_of(members.rbegin(), members.rend() - 1, test);
  }

  std::vector<std::size_t> leaders_;
  std::int64_t budget_ = kInitialBudget;
};

}  // namespace

ArrayIdentity identity_of(const DType& dtype, const Layout& layout) {
  std::vector<std::int64_t> numbers{layout.offset()};
  numbers.reserve((2 * layout.rank()) + dtype.parts().size() + 3);
  numbers.push_back(std::ssize(layout.shape()));
  numbers.insert(numbers.end(), layout.shape().begin(), layout.shape().end());
  numbers.insert(numbers.end(), layout.strides().begin(), layout.strides().end());
  for (const DType::Part& part : dtype.parts()) numbers.push_back(part.swapped ? 1 : 0);
  return {std::move(numbers), dtype.name()};
}

ArrayIdentity identity_of(const Array& array) {
  const Position start = position_of(*array.buffer().memory());
  ArrayIdentity identity = identity_of(array.dtype(), array.layout());
  identity.first.front() += start.offset;
  identity.first.push_back(reinterpret_cast<std::intptr_t>(start.space));
  return identity;
}

std::vector<std::size_t> group_by_shared_bytes(std::span<const Array> arrays) {
  std::vector<View> views;
  views.reserve(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const Layout& layout = arrays[i].layout();
    if (layout.nbytes() == 0) continue;
    const Position start = position_of(*arrays[i].buffer().memory());
    views.push_back({reinterpret_cast<std::uintptr_t>(start.space),
                     {start.offset + layout.span().begin, start.offset + layout.span().end},
                     &layout,
                     i});
  }
  Grouping grouping(arrays.size());
  grouping.split_by_span(views, 0);
  return std::move(grouping).finish();
}

}  // namespace devferry::detail
