// `Restore`, which the package's `load` and `load_into` drive as they walk Python's objects.

#include "serial/restore.hpp"

#include <map>
#include <tuple>
#include <utility>

#include "bindings/common/arguments.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/storage/options.hpp"
#include "bindings/storage/serial.hpp"
#include "bindings/storage/stores.hpp"
#include "bindings/storage/trees.hpp"
#include "runtime/exporter.hpp"
#include "serial/packing/aliasing.hpp"

namespace devferry::python {
namespace {

using detail::Allocation;
using detail::StoredLeaf;

class PyRestore {
 public:
  PyRestore(nb::handle location, nb::handle select, bool verify, bool trust_code,
            nb::handle casting, bool strict) {
    const Location place(location);
    const detail::RestoreOptions options{to_selection(select), verify, trust_code,
                                         to_casting(casting), strict};
    without_gil([&] { restore_.emplace(place.store(), place.path(), options); });
  }

  nb::object load(nb::handle dtype, bool mmap, nb::handle progress, DEVFERRY_PLACEMENT_PARAMETERS) {
    Warnings warnings;
    // Mapped arrays are on `cpu` whatever `using` says, so only the keywords can conflict.
    const bool has_keywords =
        !device.is_none() || !queue.is_none() || !allocator.is_none() || !kind.is_none();
    const LoadOptions options{.placement = mmap && !has_keywords
                                               ? Placement()
                                               : to_placement(device, queue, allocator, kind),
                              .progress = to_progress(progress),
                              .warn = warnings.collector(),
                              .dtype = to_optional_dtype(dtype),
                              .mmap = mmap};
    const Tree tree = without_gil([&] { return restore_->load(options); });
    warnings.issue(2);
    return from_tree(tree);
  }

  /// The tree with `None` for each stored leaf, a list that describes those, and the notes.
  nb::tuple contents() {
    const detail::OpenFiles& files = restore_->files();
    const std::vector<StoredLeaf>& stored = files.contents.leaves;
    std::map<std::tuple<std::size_t, std::size_t, detail::ArrayIdentity>, std::size_t> first_at;
    nb::list leaves;
    for (std::size_t i = 0; i < stored.size(); ++i) {
      const StoredLeaf& leaf = stored[i];
      const std::size_t twin =
          first_at
              .try_emplace({leaf.shard, leaf.tensor, detail::identity_of(leaf.dtype, leaf.layout)},
                           i)
              .first->second;
      const detail::Header& header = files.shards[leaf.shard]->header;
      leaves.append(nb::make_tuple(
          leaf.ordinal, leaf.role == StoredLeaf::Role::Code, types_.of(leaf.dtype).numpy,
          to_tuple(leaf.layout.shape()),
          header.places.empty() ? nb::none()
                                : to_str(header.places[header.tensors[leaf.tensor].place].device),
          twin));
    }
    return nb::make_tuple(from_tree(files.contents.tree), leaves, from_tree(files.contents.notes));
  }

  nb::object read_kernel(std::size_t leaf) const {
    const StoredLeaf& stored = restore_->files().contents.leaves.at(leaf);
    return from_tree(without_gil([&] { return restore_->read_code(stored); }));
  }

  /// Returns, for each allocation, its number, its size, whether it is mapped, and its arrays.
  nb::list plan(nb::handle leaves, detail::Arrangement arrangement, nb::handle dtype, bool maps) {
    std::vector<std::size_t> indices;
    for (const nb::handle leaf : leaves) indices.push_back(nb::cast<std::size_t>(leaf));
    const detail::ArrayForm form{arrangement, to_optional_dtype(dtype), maps};
    nb::list planned;
    restore_->plan(std::move(indices), form, [&](Allocation allocation) {
      nb::list arrays;
      for (const auto& [leaf, type, layout] : allocation.arrays) {
        arrays.append(nb::make_tuple(leaf, types_.of(type).numpy, to_tuple(layout.shape()),
                                     to_tuple(layout.strides()), layout.offset()));
      }
      planned.append(
          nb::make_tuple(allocations_.size(), allocation.nbytes(), allocation.is_mapped, arrays));
      allocations_.push_back(std::move(allocation));
    });
    return planned;
  }

  nb::object allocate(std::size_t number) const {
    const Allocation& allocation = allocations_.at(number);
    const Placement placement = ambient_placement();
    Warnings warnings;
    Buffer buffer = without_gil([&] {
      return restore_->files().shards[allocation.shard]->allocate(
          allocation.tensor, allocation.nbytes(), placement, warnings.collector());
    });
    warnings.issue(1);
    return wrap(std::move(buffer));
  }

  nb::object map(std::size_t number, bool copy_on_write) {
    return wrap(restore_->map(allocations_.at(number), copy_on_write));
  }

  void fill_allocation(std::size_t number, nb::handle memory) {
    const Buffer buffer = import_bytes(memory, "new memory");
    without_gil([&] { restore_->fill(allocations_.at(number), buffer); });
  }

  /// `window` is `None`, or the whole array's shape and the offset of `dst` in it.
  void fill(nb::handle name, nb::handle dst, bool is_fresh, nb::handle window) {
    const Array array = import_array(dst, "a leaf").array;
    if (!is_fresh) detail::check_writable(array.buffer());
    std::optional<detail::Window> part;
    if (!window.is_none()) part = {to_dims(window[0], "a shape"), to_dims(window[1], "an offset")};
    if (restore_->fill(to_text(name, "a key"), array, is_fresh, part) && !is_fresh)
      written_.push_back(array.buffer());
  }

  void run(nb::handle progress) {
    const Progress report = to_progress(progress);
    // The libraries are told first, because a failure may come after some writes.
    for (const Buffer& buffer : std::exchange(written_, {})) {
      detail::check_present(buffer);
      detail::note_write(buffer);
    }
    without_gil([&] { restore_->run(report); });
  }

  detail::Restore& core() { return *restore_; }

 private:
  std::optional<detail::Restore> restore_;
  std::vector<Allocation> allocations_;
  std::vector<Buffer> written_;  ///< The user's memory that `run` fills.
  StoredTypes types_;
};

}  // namespace

void bind_restore(nb::module_& module) {
  using detail::Arrangement;
  nb::enum_<Arrangement>(module, "Arrangement")
      .value("AS_SAVED", Arrangement::AsSaved)
      .value("AS_SAVED_REGULAR", Arrangement::AsSavedRegular)
      .value("CONTIGUOUS", Arrangement::Contiguous);

  nb::class_<PyRestore>(module, "Restore")
      .def(nb::init<nb::handle, nb::handle, bool, bool, nb::handle, bool>(), required("location"),
           required("select"), nb::arg("verify"), nb::arg("trust_code"), required("casting"),
           nb::arg("strict"))
      .def("load", &PyRestore::load, required("dtype"), nb::arg("mmap"), required("progress"),
           nb::kw_only(), DEVFERRY_PLACEMENT_KEYWORDS)
      .def("contents", &PyRestore::contents)
      .def("read_kernel", &PyRestore::read_kernel)
      .def("plan", &PyRestore::plan, required("leaves"), nb::arg("arrangement"), required("dtype"),
           nb::arg("maps"))
      .def("allocate", &PyRestore::allocate)
      .def("map", &PyRestore::map)
      .def("fill_allocation", &PyRestore::fill_allocation)
      .def("fill", &PyRestore::fill, required("name"), required("dst"), nb::arg("is_fresh"),
           required("window"))
      .def("includes",
           [](PyRestore& self, nb::handle name) {
             return self.core().selection().includes(to_text(name, "a key"));
           })
      .def("take",
           [](PyRestore& self, nb::handle name) {
             return self.core().take(to_text(name, "a key")) != nullptr;
           })
      .def("add_mismatch",
           [](PyRestore& self, nb::handle name, nb::handle reason, bool is_of_type) {
             self.core().add_mismatch(to_text(name, "a key"), to_text(reason, "a reason"),
                                      is_of_type);
           })
      .def("check",
           [](PyRestore& self, const char* operation) {
             without_gil([&] { self.core().check(operation); });
           })
      .def("run", &PyRestore::run, required("progress"));
}

}  // namespace devferry::python
