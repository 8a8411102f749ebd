#include "serial/allocations.hpp"

#include <algorithm>
#include <utility>

#include "devferry/error.hpp"
#include "layout/casting.hpp"
#include "serial/format/leaves.hpp"
#include "serial/packing/aliasing.hpp"
#include "serial/packing/axis_order.hpp"
#include "serial/packing/packer.hpp"

namespace devferry::detail {
namespace {

/// The same elements, in memory where all elements have been changed to `itemsize`.
Layout rescaled(const Layout& layout, std::int64_t itemsize) {
  Dims strides = layout.strides();
  for (std::int64_t& stride : strides) stride = checked_mul(stride / layout.itemsize(), itemsize);
  return {layout.shape(), std::move(strides), itemsize,
          checked_mul(layout.offset() / layout.itemsize(), itemsize)};
}

bool is_in_whole_elements(const Layout& layout) {
  const auto is_whole = [&](std::int64_t nbytes) { return nbytes % layout.itemsize() == 0; };
  return is_whole(layout.offset()) && std::ranges::all_of(layout.strides(), is_whole);
}

/// Plans the leaves of one tensor.
class TensorPlanner {
 public:
  TensorPlanner(const OpenFiles& files, const ArrayForm& form, std::span<const std::size_t> members,
                FunctionRef<void(Allocation)> visit)
      : leaves_(files.contents.leaves),
        form_(form),
        first_(leaves_[members.front()]),
        tensor_(files.shards[first_.shard]->header.tensors[first_.tensor]),
        maps_(form.maps && !files.shards[first_.shard]->assembly),
        members_(members),
        visit_(visit) {}

  void plan() {
    if (is_plain()) {
      visit_({first_.shard,
              first_.tensor,
              first_.dtype,
              first_.layout,
              first_.dtype,
              first_.layout,
              {{members_.front(), first_.dtype, first_.layout}}});
      return;
    }
    if (form_.arrangement != Arrangement::AsStored && !tensor_.axis_order.empty())
      find_saved_order();
    std::vector<NewArray> together;
    std::vector<NewArray> apart;
    for (const std::size_t member : members_) {
      const StoredLeaf& leaf = leaves_[member];
      NewArray array{member, new_type_of(leaf), in_saved_order(leaf.layout)};
      (can_be_a_view(array) ? together : apart).push_back(std::move(array));
    }
    if (!together.empty() && !add_shared(together))
      apart.insert(apart.end(), together.begin(), together.end());
    if (!apart.empty()) add_separate(std::move(apart));
  }

 private:
  /// Whether the tensor is one array that is read as it is. Most are, so they take a shortcut.
  bool is_plain() const {
    return members_.size() == 1 && !form_.floats && !maps_ && tensor_.axis_order.empty() &&
           form_.arrangement < Arrangement::AsSavedRegular &&
           first_.layout.nbytes() == tensor_.bytes.size() && first_.layout.is_contiguous();
  }

  DType new_type_of(const StoredLeaf& leaf) const {
    const DType dtype = converted_type(leaf, form_.floats);
    return form_.arrangement >= Arrangement::AsSavedRegular ? dtype.native() : dtype;
  }

  /// Sets `dense_` and `reordered_`, unless a leaf could not follow.
  void find_saved_order() {
    const std::size_t rank = tensor_.axis_order.size();
    if (rank > tensor_.shape.size() || tensor_.bytes.size() == 0) return;
    const Dims shape(std::span(tensor_.shape).first(rank));
    const std::int64_t itemsize = tensor_.bytes.size() / Layout::compact(shape, 1).size();
    if (itemsize == 0) return;
    Layout dense = Layout::compact(shape, itemsize);
    Layout reordered = compact_with_order(shape, itemsize, tensor_.axis_order);
    for (const std::size_t member : members_) {
      const Layout& layout = leaves_[member].layout;
      if (layout.size() == 0 || layout.span().end > dense.nbytes() ||
          !follow(layout, dense, reordered))
        return;
    }
    dense_ = std::move(dense);
    reordered_ = std::move(reordered);
  }

  Layout in_saved_order(const Layout& layout) const {
    return dense_ ? *follow(layout, *dense_, *reordered_) : layout;
  }

  bool can_be_a_view(const NewArray& array) const {
    if (form_.arrangement < Arrangement::AsSavedRegular) return true;
    const Layout& layout = array.layout;
    if (form_.arrangement == Arrangement::Contiguous) return false;
    return leaves_[array.leaf].dtype.is_native() && is_in_whole_elements(layout) &&
           std::ranges::none_of(layout.strides(), [](std::int64_t stride) { return stride < 0; });
  }

  /// Gives the arrays one buffer, in which they lie as they did. Returns false if they cannot have
  /// that, or if it would be a waste.
  bool add_shared(std::vector<NewArray> arrays) const {
    const NewArray& front = arrays.front();
    const DType& stored_type = leaves_[front.leaf].dtype;
    const auto is_converted = [&](const NewArray& array) {
      return array.dtype != leaves_[array.leaf].dtype;
    };
    const auto is_like_front = [&](const NewArray& array) {
      return leaves_[array.leaf].dtype == stored_type && is_in_whole_elements(array.layout);
    };
    const bool converts = std::ranges::any_of(arrays, is_converted);
    if (converts && !std::ranges::all_of(arrays, is_like_front)) return false;
    const auto is_front = [&](const NewArray& array) {
      return array.layout == front.layout && is_like_front(array);
    };
    const bool is_no_larger = front.layout.nbytes() <= front.layout.span().size();
    if (form_.is_partial && !maps_ && is_no_larger && std::ranges::all_of(arrays, is_front))
      return false;

    // Unless they are converted, the elements are read as plain bytes.
    static const DType kByte("uint8");
    DType from_type = converts ? stored_type : kByte;
    DType to_type = converts ? front.dtype : kByte;
    std::optional<Layout> from;
    std::optional<Layout> to;
    if (dense_) {
      if (converts && dense_->itemsize() != stored_type.itemsize()) return false;
      if (!converts)
        from_type = to_type = DType::custom("bytes", dense_->itemsize(), {{0, dense_->itemsize()}});
      from = dense_;
      to = rescaled(*reordered_, to_type.itemsize());
    } else {
      const ByteRange hull =
          form_.is_partial || converts ? hull_of(arrays) : ByteRange{0, tensor_.bytes.size()};
      const Dims shape{hull.size() / from_type.itemsize()};
      from = Layout::compact(shape, from_type.itemsize()).shifted(hull.begin);
      to = Layout::compact(shape, to_type.itemsize());
    }

    AlignmentPadding padding;
    for (NewArray& array : arrays) {
      if (from->offset() != 0) array.layout = array.layout.shifted(-from->offset());
      if (converts) array.layout = rescaled(array.layout, to_type.itemsize());
      padding.include(array.dtype, array.layout);
    }
    const bool is_mapped = !dense_ && !converts && can_map(arrays, from->offset());
    if (const std::int64_t before = padding.nbytes(); before > 0 && !is_mapped) {
      to = to->shifted(before);
      for (NewArray& array : arrays) array.layout = array.layout.shifted(before);
    }
    visit_({first_.shard, first_.tensor, std::move(from_type), *std::move(from), std::move(to_type),
            *std::move(to), std::move(arrays), is_mapped});
    return true;
  }

  /// The bytes that the arrays span, from a multiple of the largest element's size.
  static ByteRange hull_of(const std::vector<NewArray>& arrays) {
    ByteRange hull = arrays.front().layout.span();
    std::int64_t unit = 1;
    for (const NewArray& array : arrays) {
      hull = {std::min(hull.begin, array.layout.span().begin),
              std::max(hull.end, array.layout.span().end)};
      unit = std::max(unit, array.layout.itemsize());
    }
    return {hull.begin / unit * unit, hull.end};
  }

  /// `start` is the byte of the tensor at which the arrays' buffer would begin.
  bool can_map(std::span<const NewArray> arrays, std::int64_t start) const {
    const auto is_aligned = [&](const NewArray& array) {
      return (tensor_.bytes.begin + start) % array.layout.itemsize() == 0;
    };
    return maps_ && (form_.arrangement < Arrangement::AsSavedRegular ||
                     std::ranges::all_of(arrays, is_aligned));
  }

  /// Gives each array a contiguous buffer, which only equal arrays share.
  void add_separate(std::vector<NewArray> arrays) const {
    std::ranges::stable_sort(arrays, {}, [&](const NewArray& array) {
      return identity_of(leaves_[array.leaf].dtype, leaves_[array.leaf].layout);
    });
    const bool is_c = form_.arrangement == Arrangement::Contiguous;
    for (auto first = arrays.begin(), last = first; first != arrays.end(); first = last) {
      const StoredLeaf& leaf = leaves_[first->leaf];
      last = std::find_if(first, arrays.end(), [&](const NewArray& array) {
        return leaves_[array.leaf].dtype != leaf.dtype || leaves_[array.leaf].layout != leaf.layout;
      });
      const Layout layout = compact_with_order(leaf.layout.shape(), first->dtype.itemsize(),
                                               is_c ? Dims() : axis_order_of(first->layout));
      for (NewArray& array : std::span(first, last)) array.layout = layout;
      const bool is_mapped = first->dtype == leaf.dtype && leaf.layout.is_contiguous() &&
                             layout.is_contiguous() && can_map({first, last}, leaf.layout.offset());
      visit_({leaf.shard,
              leaf.tensor,
              leaf.dtype,
              leaf.layout,
              first->dtype,
              layout,
              {first, last},
              is_mapped});
    }
  }

  const std::vector<StoredLeaf>& leaves_;
  const ArrayForm& form_;
  const StoredLeaf& first_;
  const StoredTensor& tensor_;
  const bool maps_;  ///< False for a tensor that is not in one place.
  std::span<const std::size_t> members_;
  FunctionRef<void(Allocation)> visit_;
  /// The tensor as the file has it, and as it was in memory. Set only if those differ and matter.
  std::optional<Layout> dense_;
  std::optional<Layout> reordered_;
};

}  // namespace

void require_float_type(const std::optional<DType>& floats) {
  if (floats && floats->kind() != DType::Kind::Float) {
    fail<TypeError>("dtype converts floating-point arrays, so it must be such a type, not ",
                    floats->name());
  }
}

DType converted_type(const StoredLeaf& leaf, const std::optional<DType>& floats) {
  if (!floats || leaf.dtype.kind() != DType::Kind::Float) return leaf.dtype;
  require_cast(*floats, leaf.dtype, Casting::Unsafe, "reading " + in_quotes(leaf.name));
  return *floats;
}

void plan_allocations(const OpenFiles& files, std::vector<std::size_t> leaves,
                      const ArrayForm& form, FunctionRef<void(Allocation)> visit) {
  require_float_type(form.floats);
  const auto tensor_of = [&](std::size_t index) {
    return std::pair(files.contents.leaves[index].shard, files.contents.leaves[index].tensor);
  };
  if (!std::ranges::is_sorted(leaves, {}, tensor_of))
    std::ranges::stable_sort(leaves, {}, tensor_of);
  for (auto first = leaves.begin(), last = first; first != leaves.end(); first = last) {
    last = std::find_if(first, leaves.end(),
                        [&](std::size_t i) { return tensor_of(i) != tensor_of(*first); });
    TensorPlanner(files, form, {first, last}, visit).plan();
  }
}

}  // namespace devferry::detail
