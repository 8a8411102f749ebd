#include "serial/packing/packer.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "devferry/copy.hpp"
#include "layout/plan.hpp"
#include "layout/standard_types.hpp"
#include "runtime/device_state.hpp"
#include "runtime/memory.hpp"
#include "serial/packing/aliasing.hpp"
#include "serial/packing/axis_order.hpp"

namespace devferry::detail {
namespace {

using Members = std::span<const std::size_t>;

std::int64_t origin_of(const Array& array) { return position_of(*array.buffer().memory()).offset; }

/// The bytes that `plan` reads from `buffer`, in the order in which it writes them.
Array bytes_read_by(const CopyPlan& plan, const Buffer& buffer) {
  static const DType kByte("uint8");
  Dims shape;
  Dims strides;
  for (const Axis& axis : plan.axes) {
    shape.push_back(axis.extent);
    strides.push_back(axis.src_stride);
  }
  shape.push_back(plan.run);
  strides.push_back(1);
  return {buffer, kByte, Layout(std::move(shape), std::move(strides), 1, plan.src_offset)};
}

/// `plan`, changed to reverse the bytes of each word. Its run must be whole words.
CopyPlan swapping(CopyPlan plan, std::int64_t word) {
  if (plan.run == 0) return plan;
  plan.axes.push_back({plan.run / word, word, word});
  plan.axes.push_back({word, 1, -1});
  plan.src_offset += word - 1;
  plan.run = 1;
  return simplify(plan);
}

/// The same elements without the repeats of broadcast axes.
Layout without_repeats(const Layout& layout) {
  Dims shape = layout.shape();
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (layout.strides()[i] == 0) shape[i] = std::min<std::int64_t>(shape[i], 1);
  }
  return {std::move(shape), layout.strides(), layout.itemsize(), layout.offset()};
}

/// Whether the elements lie side by side, with the axes in any order and direction.
bool is_dense(const Layout& layout) {
  return layout.nbytes() == layout.span().size() && !plan_copy(layout, layout).is_ordered() &&
         without_repeats(layout).size() == layout.size();
}

class Packer {
 public:
  Packer(std::span<const Array> arrays, PackedForm form) : arrays_(arrays), form_(form) {
    packing_.storages.reserve(arrays.size());
    packing_.views.reserve(arrays.size());
    for (const Array& array : arrays) packing_.views.push_back({0, array.dtype(), array.layout()});
  }

  void add(Members group) {
    for (const std::size_t member : group)
      packing_.views[member].storage = packing_.storages.size();
    if (!all_alike(group)) {
      add_span(group);
    } else if (form_ == PackedForm::Portable) {
      add_in_c_order(group);
    } else {
      add_in_own_order(group);
    }
  }

  Packing finish() && { return std::move(packing_); }

 private:
  /// Whether all members have the same type and view the same elements.
  bool all_alike(Members group) const {
    const Array& first = arrays_[group.front()];
    return std::ranges::all_of(group.subspan(1), [&](std::size_t member) {
      const Array& other = arrays_[member];
      return other.dtype() == first.dtype() &&
             other.layout().shifted(origin_of(other) - origin_of(first)) == first.layout();
    });
  }

  /// The member through which the group's memory is read. An array on a device is preferred to a
  /// host view of the same memory.
  const Array& representative(Members group) const {
    const auto on_device = std::ranges::find_if(
        group, [&](std::size_t member) { return !arrays_[member].device().state().is_cpu(); });
    return arrays_[on_device != group.end() ? *on_device : group.front()];
  }

  void add_in_c_order(Members group) {
    const Array& array = representative(group);
    const Layout compact = array.layout().compacted(Order::C);
    CopyPlan plan = plan_copy(compact, array.layout());
    const DType& dtype = array.dtype();
    const bool needs_swap = !dtype.is_native() && standard_type(dtype) != nullptr;
    if (needs_swap) plan = swapping(plan, dtype.parts().front().word);
    for (const std::size_t member : group) {
      if (needs_swap) packing_.views[member].dtype = dtype.native();
      packing_.views[member].layout = compact;
    }
    packing_.storages.push_back({.bytes = bytes_read_by(plan, array.buffer()),
                                 .owner = group.front(),
                                 .axis_order = axis_order_of(array.layout())});
  }

  bool keeps_span(const Layout& distinct) const {
    if (form_ == PackedForm::Smallest) return distinct.span().size() <= distinct.nbytes();
    return plan_copy(distinct, distinct).is_ordered();  // Its own elements overlap.
  }

  void add_in_own_order(Members group) {
    const Array& array = representative(group);
    const Layout distinct = without_repeats(array.layout());
    if (keeps_span(distinct)) {
      add_span(group);
      return;
    }
    const Layout compact = distinct.compacted(Order::Keep);
    for (const std::size_t member : group) {
      packing_.views[member].layout = compact.broadcast_to(array.shape());
    }
    packing_.storages.push_back({bytes_read_by(plan_copy(compact, distinct), array.buffer())});
  }

  void add_span(Members group) {
    const Array& base = representative(group);
    ByteRange span = base.layout().span();
    for (const std::size_t member : group) {
      const Array& array = arrays_[member];
      const std::int64_t distance = origin_of(array) - origin_of(base);
      span.begin = std::min(span.begin, array.layout().span().begin + distance);
      span.end = std::max(span.end, array.layout().span().end + distance);
    }
    for (const std::size_t member : group) {
      Layout& layout = packing_.views[member].layout;
      layout = layout.shifted(origin_of(arrays_[member]) - origin_of(base) - span.begin);
    }
    Storage& storage = packing_.storages.emplace_back(Storage{
        .bytes = Array(sub_buffer(base.buffer(), span.begin, span.size())), .is_span = true});
    if (form_ == PackedForm::Portable) find_owner(group, storage);
  }

  /// Looks for a member that covers the whole storage, so that other programs can read the storage
  /// as that array. A dense member that is not in C order is rewritten, if the others can follow.
  void find_owner(Members group, Storage& storage) {
    const auto first_whole = [&](const auto& is_suitable) {
      return std::ranges::find_if(group, [&](std::size_t member) {
        const Layout& layout = packing_.views[member].layout;
        return layout.nbytes() == storage.bytes.layout().nbytes() && is_suitable(layout);
      });
    };
    auto owner = first_whole([](const Layout& layout) { return layout.is_contiguous(Order::C); });
    if (owner != group.end()) {
      storage.owner = *owner;
      storage.axis_order = axis_order_of(packing_.views[*owner].layout);
      return;
    }
    owner = first_whole(is_dense);
    if (owner == group.end()) return;

    const Layout dense = packing_.views[*owner].layout;
    std::vector<Layout> moved;
    for (const std::size_t member : group) {
      std::optional<Layout> layout =
          follow(packing_.views[member].layout, dense, dense.compacted(Order::C));
      if (!layout) return;
      moved.push_back(*std::move(layout));
    }
    for (std::size_t i = 0; i < group.size(); ++i) packing_.views[group[i]].layout = moved[i];
    storage = {
        .bytes = bytes_read_by(plan_copy(dense.compacted(Order::C), dense), storage.bytes.buffer()),
        .owner = *owner,
        .axis_order = axis_order_of(dense)};
  }

  std::span<const Array> arrays_;
  PackedForm form_;
  Packing packing_;
};

}  // namespace

Packing plan_packing(std::span<const Array> arrays, PackedForm form) {
  const std::vector<std::size_t> leaders = group_by_shared_bytes(arrays);
  std::vector<std::size_t> order(arrays.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t index) { return std::pair(leaders[index], index); });

  Packer packer(arrays, form);
  for (auto first = order.begin(), last = first; first != order.end(); first = last) {
    last = std::find_if(first, order.end(), [&](std::size_t i) { return leaders[i] != *first; });
    packer.add({first, last});
  }
  return std::move(packer).finish();
}

void AlignmentPadding::include(const DType& dtype, const Layout& layout) {
  constexpr std::int64_t kWidestWord = 16;
  for (const DType::Part& part : dtype.parts()) {
    const std::int64_t word = std::gcd(part.word, kWidestWord);
    if (word <= word_ || part.offset % word != 0) continue;
    word_ = word;
    nbytes_ = -layout.offset() & (word - 1);
  }
}

Buffer after_padding(const Buffer& buffer, std::int64_t padding_before) {
  if (padding_before == 0) return buffer;
  fill(sub_buffer(buffer, 0, padding_before), 0);
  return sub_buffer(buffer, padding_before, buffer.nbytes() - padding_before);
}

}  // namespace devferry::detail
