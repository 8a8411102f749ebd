#include "serial/io/assembly.hpp"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <optional>
#include <utility>

#include "serial/format/leaves.hpp"
#include "serial/io/executor.hpp"

namespace devferry::detail {
namespace {

/// The elements that a read takes from an array, as a start, a step and a count along each axis.
class Sampling {
 public:
  /// `whole` is the array in C order.
  Sampling(const Read& read, const Layout& whole)
      : from_(read.stored), to_(read.dst ? read.dst->layout() : from_), axes_(whole.rank()) {
    if (from_.rank() == 1 && from_.is_contiguous() && from_.nbytes() == whole.nbytes()) {
      Dims shape = whole.shape();
      if (from_.itemsize() != whole.itemsize())
        shape.push_back(whole.itemsize() / from_.itemsize());
      from_ = from_.reshape(shape);
      to_ = to_.reshape(shape);
    }
    within_element_ = from_.offset();
    for (std::size_t axis = 0; axis < whole.rank(); ++axis) {
      axes_[axis].start = within_element_ / whole.strides()[axis];
      within_element_ %= whole.strides()[axis];
    }
    // A step along an axis is shorter than one along the axis before it, so a stride tells its
    // axis. Strides that are shorter than an element stay within one, as in a record's field.
    for (std::size_t own = 0; own < from_.rank(); ++own) {
      const std::int64_t stride = from_.strides()[own];
      for (std::size_t axis = 0; from_.shape()[own] > 1 && axis < whole.rank(); ++axis) {
        if (std::abs(stride) < whole.strides()[axis]) continue;
        axes_[axis] = {axes_[axis].start, stride / whole.strides()[axis], from_.shape()[own], own};
        break;
      }
    }
  }

  bool touches(const SplitBox& box) const {
    for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
      if (samples_in(box, axis).size() <= 0) return false;
    }
    return true;
  }

  /// The layouts, in the file and in the destination, of the elements in a box that it touches.
  /// `stored` is the box in its file.
  std::pair<Layout, Layout> part_in(const SplitBox& box, const Layout& stored) const {
    Dims shape = from_.shape();
    Dims strides = from_.strides();
    std::int64_t from_offset = stored.offset() + within_element_;
    std::int64_t to_offset = to_.offset();
    for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
      const auto& [start, step, count, own] = axes_[axis];
      const ByteRange samples = samples_in(box, axis);
      from_offset += (start + (samples.begin * step) - box.offset[axis]) * stored.strides()[axis];
      if (count == 1) continue;
      shape[own] = samples.size();
      strides[own] = samples.size() > 1 ? step * stored.strides()[axis] : 0;
      to_offset += samples.begin * to_.strides()[own];
    }
    return {Layout(shape, std::move(strides), from_.itemsize(), from_offset),
            Layout(shape, to_.strides(), to_.itemsize(), to_offset)};
  }

 private:
  struct Axis {
    std::int64_t start = 0;
    std::int64_t step = 1;
    std::int64_t count = 1;
    std::size_t own = 0;  ///< The read's own axis that runs along this one, if `count` is not 1.
  };

  /// The numbers of the steps along an axis that fall within the box.
  ByteRange samples_in(const SplitBox& box, std::size_t axis) const {
    const auto& [start, step, count, own] = axes_[axis];
    const std::int64_t first = box.offset[axis] - start;
    const std::int64_t end = first + box.extents[axis];
    const ByteRange distances = step > 0 ? ByteRange{first, end} : ByteRange{1 - end, 1 - first};
    const auto steps_to = [length = std::abs(step)](std::int64_t distance) {
      return ceil_div(std::max<std::int64_t>(distance, 0), length);
    };
    return {steps_to(distances.begin), std::min(steps_to(distances.end), count)};
  }

  Layout from_;
  Layout to_;
  std::vector<Axis> axes_;  ///< One for each axis of the array.
  std::int64_t within_element_ = 0;
};

}  // namespace

Assembly::Assembly(std::vector<BoxSplit> splits, std::vector<SplitArray> arrays,
                   std::size_t file_count, Opener opener, int depth)
    : splits_(std::move(splits)),
      arrays_(std::move(arrays)),
      opener_(std::move(opener)),
      depth_(depth),
      files_(file_count) {}

Header Assembly::header() const {
  Header header;
  for (const SplitArray& array : arrays_) {
    const Layout layout = Layout::compact(splits_[array.split].shape(), array.dtype.itemsize());
    const StandardType* type = find_tensor_type(array.dtype);
    header.tensors.push_back({.name = array.name,
                              .type = type != nullptr ? type : find_tensor_type("U8"),
                              .shape = layout.shape(),
                              .bytes = {0, layout.nbytes()},
                              .place = header.places.size(),
                              .axis_order = array.axis_order});
    if (!array.place.device.empty()) header.places.push_back(array.place);
  }
  return header;
}

StoredLeaf Assembly::whole_array(std::size_t tensor) const {
  const SplitArray& array = arrays_[tensor];
  return {StoredLeaf::Role::Array, tensor, array.dtype,
          Layout::compact(splits_[array.split].shape(), array.dtype.itemsize()), 0};
}

std::shared_ptr<const Assembly::Opened> Assembly::opened(std::size_t file) const {
  const std::scoped_lock lock(mutex_);
  return files_[file];
}

void Assembly::open(std::vector<std::size_t> files) const {
  std::vector<bool> is_wanted(files_.size());
  std::erase_if(files, [&](std::size_t file) {
    if (is_wanted[file]) return true;
    is_wanted[file] = true;
    return opened(file) != nullptr;
  });
  const Progress silent;
  Meter meter(0, silent);
  run_requests(files.size(), depth_, meter, [&](std::size_t index, Scratch& /*scratch*/) {
    // Opening may run the program's own code, so no lock is held, and two threads may both do it.
    const auto fresh = std::make_shared<Opened>(Opened{opener_(files[index])});
    for (const StoredLeaf& leaf : fresh->file.header.contents.leaves)
      fresh->leaves.emplace(leaf.name, &leaf);
    const std::scoped_lock lock(mutex_);
    if (!files_[files[index]]) files_[files[index]] = fresh;
    return std::int64_t{0};
  });
}

ShardFiles Assembly::open_all() const {
  std::vector<std::size_t> numbers(files_.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  open(numbers);
  ShardFiles files;
  files.reserve(numbers.size());
  for (const std::size_t number : numbers) files.push_back(file(number));
  return files;
}

std::shared_ptr<const ShardFile> Assembly::file(std::size_t number) const {
  const std::shared_ptr<const Opened> owner = opened(number);
  return {owner, &owner->file};
}

const StoredLeaf& Assembly::leaf_in(std::size_t file, std::string_view name) const {
  const std::shared_ptr<const Opened> owner = opened(file);
  const auto found = owner->leaves.find(name);
  if (found == owner->leaves.end()) {
    owner->file.file.refuse(concat("it lacks ", in_quotes(name), ", which its manifest lists"));
  }
  return *found->second;
}

const StoredLeaf& Assembly::leaf_of_box(const SplitArray& array, const SplitBox& box) const {
  const std::shared_ptr<const Opened> owner = opened(box.holder);
  const StoredLeaf& leaf =
      leaf_in(box.holder, owner->leaves.contains(array.name) ? array.name
                                                             : name_of_box(array.name, box.offset));
  if (leaf.dtype != array.dtype || !std::ranges::equal(leaf.layout.shape(), box.extents)) {
    owner->file.file.refuse(
        concat("its ", in_quotes(leaf.name), " is not the shard that its manifest describes"));
  }
  return leaf;
}

bool Assembly::are_known_to_differ(std::size_t a, std::size_t b) const {
  for (std::size_t i = 0; i < std::min(box_count(a), box_count(b)); ++i) {
    const SplitBox first = splits_[arrays_[a].split][i];
    const SplitBox second = splits_[arrays_[b].split][i];
    if (!std::ranges::equal(first.offset, second.offset) ||
        !std::ranges::equal(first.extents, second.extents))
      continue;
    if (i == 0) open({first.holder, second.holder});
    if (opened(first.holder) && opened(second.holder) &&
        differ_by_checksums(*file(first.holder), leaf_of_box(arrays_[a], first),
                            *file(second.holder), leaf_of_box(arrays_[b], second)))
      return true;
  }
  return false;
}

void Assembly::cut_up(std::span<const Read* const> reads, std::vector<Read>& out) const {
  struct Touched {
    const Read* read;
    Sampling sampling;
    std::vector<SplitBox> boxes = {};
  };
  std::vector<Touched> all;
  std::vector<std::size_t> files;
  for (const Read* read : reads) {
    if (read->stored.nbytes() == 0) continue;
    Touched& touched =
        all.emplace_back(Touched{read, Sampling(*read, whole_array(read->tensor).layout)});
    const BoxSplit& split = splits_[arrays_[read->tensor].split];
    for (std::size_t i = 0; i < split.size(); ++i) {
      if (touched.sampling.touches(split[i]))
        files.push_back(touched.boxes.emplace_back(split[i]).holder);
    }
  }
  out.reserve(out.size() + files.size());
  open(std::move(files));

  for (const auto& [read, sampling, boxes] : all) {
    for (const SplitBox& box : boxes) {
      const StoredLeaf& leaf = leaf_of_box(arrays_[read->tensor], box);
      auto [from, to] = sampling.part_in(box, leaf.layout);
      out.push_back({file(box.holder).get(), leaf.tensor, read->dtype, std::move(from),
                     read->dst ? std::optional(read->dst->with(std::move(to))) : std::nullopt,
                     read->is_fresh});
    }
  }
}

}  // namespace devferry::detail
