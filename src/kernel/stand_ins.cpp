#include "kernel/stand_ins.hpp"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

#include "devferry/copy.hpp"
#include "layout/overlap.hpp"
#include "runtime/memory.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// The layout of `array`, shifted by its memory's `Position`, so that it can be compared with other
/// layouts in the same address space.
Layout absolute_layout(const Array& array) {
  return array.layout().shifted(position_of(*array.buffer().memory()).offset);
}

/// Whether `layout` can be passed in the form that `parameter` declares. Its offset must be
/// relative to the memory's handle if there is one, and otherwise to address 0.
bool is_passable(const Layout& layout, const Parameter& parameter, bool has_handle) {
  const std::int64_t alignment = kernel_alignment(parameter.dtype);
  if (layout.offset() % alignment != 0) return false;
  if (parameter.form == Parameter::Form::Pointer) {
    return layout.is_contiguous() && (!has_handle || layout.offset() == 0);
  }
  for (std::size_t axis = 0; axis < layout.rank(); ++axis) {
    if (layout.shape()[axis] > 1 && layout.strides()[axis] % alignment != 0) return false;
  }
  return true;
}

/// A view of `array` in which each broadcast axis (one with a stride of 0) has the extent 1.
Array without_broadcast_axes(const Array& array) {
  const Layout& layout = array.layout();
  Dims shape = layout.shape();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (layout.strides()[axis] == 0) shape[axis] = 1;
  }
  return array.with(Layout(shape, layout.strides(), layout.itemsize(), layout.offset()));
}

}  // namespace

bool is_directly_usable(const Array& array, const Parameter& parameter, const Device& device) {
  const Layout& layout = array.layout();
  if (layout.size() == 0) return true;
  const Memory& memory = *array.buffer().memory();
  if (&memory.device.state() != &device.state() || !memory.region.kernel_accessible ||
      !array.dtype().is_native()) {
    return false;
  }
  const Location& start = memory.region.start;
  const bool has_handle = start.handle != nullptr;
  const auto base = has_handle ? start.offset : reinterpret_cast<std::intptr_t>(start.address);
  const bool can_ignore_base = base % kernel_alignment(parameter.dtype) == 0 &&
                               (base == 0 || parameter.form == Parameter::Form::Array);
  return is_passable(can_ignore_base ? layout : layout.shifted(base), parameter, has_handle);
}

bool share_memory(const Array& a, const Array& b) {
  return position_of(*a.buffer().memory()).space == position_of(*b.buffer().memory()).space &&
         may_overlap(absolute_layout(a), absolute_layout(b));
}

bool overlaps_partly(const Array& a, const Array& b) {
  return share_memory(a, b) && absolute_layout(a) != absolute_layout(b);
}

Buffer allocate_for_kernel(const Device& device, std::int64_t nbytes) {
  return allocate_buffer(device, nbytes, MemoryKind::Device);
}

StandIns::StandIns(const Signature& signature, Arguments originals, const Device& device)
    : signature_(signature),
      originals_(originals),
      device_(device),
      arguments_(originals.begin(), originals.end()) {
  for (const Group& group : overlapping_groups()) {
    if (std::ranges::all_of(group, [&](std::size_t i) {
          return is_directly_usable(original(i), signature.parameters[i], device);
        })) {
      continue;
    }
    const Array& first = original(group.front());
    const bool is_one_array = std::ranges::all_of(group, [&](std::size_t i) {
      return original(i).dtype() == first.dtype() &&
             absolute_layout(original(i)) == absolute_layout(first);
    });
    const bool is_written =
        std::ranges::any_of(group, [&](std::size_t i) { return mode(i) != Mode::Read; });
    // Elements that overlap, as in a sliding window, would no longer overlap in a compact copy.
    const bool shares_bytes =
        !is_one_array || (is_written && may_overlap_itself(without_broadcast_axes(first).layout()));
    if (!shares_bytes || !try_replacing_as_span(group)) {
      if (!is_one_array) {
        fail<std::invalid_argument>(
            "arguments ", signature.argument_number(group[0]), " and ",
            signature.argument_number(group[1]), " share memory that the kernel writes, and ",
            device_.spec(), " cannot address both as they are laid out; pass a copy of one");
      }
      replace_compactly(group);
    }
    replaced_.insert(replaced_.end(), group.begin(), group.end());
  }
}

std::vector<StandIns::Group> StandIns::overlapping_groups() const {
  std::vector<Group> groups;
  for (std::size_t i = 0; i < originals_.size(); ++i) {
    if (originals_[i].array() == nullptr || original(i).layout().size() == 0) continue;
    Group joined = {i};
    std::erase_if(groups, [&](const Group& group) {
      const bool touches = std::ranges::any_of(group, [&](std::size_t j) {
        return (mode(i) != Mode::Read || mode(j) != Mode::Read) &&
               share_memory(original(i), original(j));
      });
      if (touches) joined.insert(joined.end(), group.begin(), group.end());
      return touches;
    });
    std::ranges::sort(joined);
    groups.push_back(std::move(joined));
  }
  return groups;
}

void StandIns::replace_compactly(const Group& group) {
  const Array& array = original(group.front());
  const bool needs_c_order = std::ranges::any_of(group, [&](std::size_t i) {
    return signature_.parameters[i].form == Parameter::Form::Pointer;
  });
  const Layout compact = needs_c_order
                             ? array.layout().compacted(Order::C)
                             : without_broadcast_axes(array).layout().compacted(Order::Keep);
  const Array stand_in(allocate_for_kernel(device_, compact.nbytes()), array.dtype().native(),
                       compact.broadcast_to(array.shape()));
  for (const std::size_t i : group) arguments_[i] = stand_in;
}

bool StandIns::try_replacing_as_span(const Group& group) {
  ByteRange span{std::numeric_limits<std::int64_t>::max(),
                 std::numeric_limits<std::int64_t>::min()};
  for (const std::size_t i : group) {
    const ByteRange own = absolute_layout(original(i)).span();
    span = {std::min(span.begin, own.begin), std::max(span.end, own.end)};
  }
  const Buffer buffer = allocate_for_kernel(device_, span.size() + kLargestItem);
  const DType& first_type = original(group.front()).dtype();
  for (std::int64_t padding = 0; padding < kLargestItem; ++padding) {
    if (std::ranges::all_of(group, [&](std::size_t i) {
          const DType& dtype = original(i).dtype();
          const Array moved(buffer, dtype.native(),
                            absolute_layout(original(i)).shifted(padding - span.begin));
          arguments_[i] = moved;
          const bool swaps_like_first =
              dtype == first_type || (dtype.is_native() && first_type.is_native());
          return swaps_like_first && is_directly_usable(moved, signature_.parameters[i], device_);
        })) {
      return true;
    }
  }
  return false;
}

void StandIns::copy_in(const std::optional<Queue>& queue) const {
  for (const std::size_t i : replaced_) {
    if (mode(i) == Mode::Write) continue;
    const Array target = without_broadcast_axes(*arguments_[i].array());
    const bool repeats = target.layout().size() < original(i).layout().size();
    copy(target, repeats ? without_broadcast_axes(original(i)) : original(i), queue);
  }
}

void StandIns::copy_back(const std::optional<Queue>& queue) const {
  for (const std::size_t i : replaced_) {
    if (mode(i) == Mode::Read) continue;
    const Array target = without_broadcast_axes(original(i));
    const Array& stand_in = *arguments_[i].array();
    const Layout& layout = stand_in.layout();
    copy(
        target,
        stand_in.with(Layout(target.shape(), layout.strides(), layout.itemsize(), layout.offset())),
        queue);
  }
}

}  // namespace devferry::detail
