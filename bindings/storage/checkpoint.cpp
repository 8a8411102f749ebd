#include "devferry/checkpoint.hpp"

#include <array>
#include <utility>
#include <vector>

#include "bindings/common/arguments.hpp"
#include "bindings/common/package.hpp"
#include "bindings/common/public_scope.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/exchange/writing.hpp"
#include "bindings/memory/indexing.hpp"
#include "bindings/storage/options.hpp"
#include "bindings/storage/serial.hpp"
#include "bindings/storage/stores.hpp"
#include "bindings/storage/trees.hpp"
#include "serial/export.hpp"
#include "serial/format/leaves.hpp"
#include "serial/io/assembly.hpp"
#include "serial/io/reader.hpp"

namespace devferry::python {
namespace {

/// Small reads skip the Ctrl-C check, because taking the GIL back can cost more than the read.
Progress interrupt_check_for(const Checkpoint::Entry& entry) {
  return entry.layout().span().size() > 16 * detail::kMiB ? to_progress(nb::none()) : nullptr;
}

nb::dict to_dict(const Metadata& metadata) {
  nb::dict dict;
  for (const auto& [key, value] : metadata) dict[to_str(key)] = to_str(value);
  return dict;
}

/// Returns the numbers of tensors, files and bytes, and the names of the leaves that were left out.
nb::tuple export_checkpoint(nb::handle source, nb::handle destination, nb::handle select,
                            nb::handle dtype, nb::handle max_shard_size, bool verify,
                            nb::handle progress) {
  const Location from(source);
  const Location to(destination);
  const detail::ExportOptions options{to_selection(select), to_optional_dtype(dtype),
                                      to_shard_size(max_shard_size), verify, to_progress(progress)};
  const detail::Exported exported = without_gil([&] {
    return detail::export_plain(from.store(), from.path(), to.store(), to.path(), options);
  });
  nb::list left_out;
  for (const std::string& name : exported.left_out) left_out.append(to_str(name));
  return nb::make_tuple(exported.tensors, exported.files, exported.nbytes, left_out);
}

detail::OpenFiles open_files_at(nb::handle location) {
  const Location place(location);
  return without_gil([&] { return detail::open_files(place.store(), place.path(), true); });
}

struct PyEntry {
  Checkpoint::Entry entry;
  ElementType type;
};

PyEntry entry_of(const Checkpoint& checkpoint, nb::handle name) {
  const Checkpoint::Entry entry = checkpoint.at(to_text(name, "a name"));
  const ElementType type = StoredTypes().of(entry.dtype());
  return {entry.with(type.core, entry.layout()), type};
}

PyEntry index_entry(const PyEntry& self, nb::handle key) {
  PyArray part = index_array({nb::none(), self.type, self.entry.layout()}, key);
  return {self.entry.with(part.type.core, std::move(part.layout)), std::move(part.type)};
}

nb::object read_entry(const PyEntry& self, nb::handle dtype, DEVFERRY_PLACEMENT_PARAMETERS) {
  const ElementType type = dtype.is_none() ? self.type : ElementType::parse(dtype);
  const Placement placement = to_placement(device, queue, allocator, kind);
  const Progress progress = interrupt_check_for(self.entry);
  Warnings warnings;
  const Array array = without_gil(
      [&] { return self.entry.read(type.core, placement, warnings.collector(), progress); });
  warnings.issue(1);
  return wrap(array, type.numpy);
}

nb::object read_entry_into(const PyEntry& self, nb::handle dst, nb::handle casting) {
  const Casting rule = to_casting(casting);
  const Array target = import_array(dst, "dst").array;
  const Progress progress = interrupt_check_for(self.entry);
  write_to(target.buffer(),
           [&] { without_gil([&] { self.entry.read_into(target, rule, progress); }); });
  return nb::borrow(dst);
}

nb::list describe_files(const detail::OpenFiles& source) {
  nb::list files;
  for (const auto& shard : without_gil([&] { return source.all_files(); })) {
    nb::dict file;
    file["path"] = to_str(shard->file.path().native());
    file["nbytes"] = shard->file.size();
    file["checksums"] = shard->header.block_bytes > 0;
    file["tensors"] = shard->header.tensors.size();
    files.append(file);
  }
  return files;
}

nb::dict describe_tensor(const detail::ShardFile& shard, std::size_t number) {
  const detail::StoredTensor& tensor = shard.header.tensors[number];
  nb::dict facts;
  facts["name"] = to_str(tensor.name);
  facts["dtype"] = to_str(tensor.type->safetensors_code);
  facts["shape"] = to_tuple(tensor.shape);
  facts["is_sub_byte"] = tensor.type->dtype() == nullptr;
  if (!shard.header.places.empty()) {
    facts["device"] = to_str(shard.header.places[tensor.place].device);
    facts["kind"] = to_str(shard.header.places[tensor.place].kind);
  }
  if (shard.assembly) facts["shards"] = shard.assembly->box_count(number);
  return facts;
}

/// Returns the files, the metadata, the tree with `None` in place of each array or kernel, and a
/// list that describes those arrays and kernels in order.
nb::tuple describe(const detail::OpenFiles& source) {
  constexpr std::array kRoles{"array", "kernel"};
  nb::list leaves;
  StoredTypes types;
  for (const detail::StoredLeaf& leaf : source.contents.leaves) {
    leaves.append(nb::make_tuple(leaf.ordinal, kRoles.at(static_cast<std::size_t>(leaf.role)),
                                 nb::make_tuple(leaf.shard, leaf.tensor),
                                 describe_tensor(*source.shards[leaf.shard], leaf.tensor),
                                 types.of(leaf.dtype).numpy, to_tuple(leaf.layout.shape()),
                                 to_tuple(leaf.layout.strides()), leaf.layout.offset()));
  }
  return nb::make_tuple(describe_files(source), to_dict(source.contents.metadata),
                        from_tree(source.contents.tree), leaves);
}

void bind_lazy_reading(nb::module_& module) {
  PublicScope(nb::class_<PyEntry>(module, "Entry",
                                  "An array in a checkpoint, or a slice of one, not yet read."))
      .def_prop_ro(
          "shape", [](const PyEntry& self) { return to_tuple(self.entry.shape()); },
          "The extent of each axis.")
      .def_prop_ro(
          "dtype", [](const PyEntry& self) { return self.type.numpy; },
          "The NumPy type of the elements.")
      .def("__getitem__", index_entry, required("key"))
      .def("read", read_entry, optional("dtype"), nb::kw_only(), DEVFERRY_PLACEMENT_KEYWORDS,
           "Read into a new array in C order, placed as `load` would place it.\n\n"
           "`dtype` converts the values while reading, as `Array.astype` does.")
      .def("read_into", read_entry_into, required("dst"), nb::kw_only(), casting_keyword(),
           "Read into `dst`, which has the same shape, and return it. `casting` is that of `copy`.")
      .def(
          "__array__",
          [](const PyEntry& /*self*/, const nb::args& /*args*/, const nb::kwargs& /*options*/) {
            fail<TypeError>("an entry has not been read yet; call .read() or .read_into(dst)");
          },
          nb::arg("*args"), nb::arg("**options"))
      .def("__repr__", [](const PyEntry& self) {
        return nb::str("<checkpoint entry {} {}>")
            .format(to_tuple(self.entry.shape()), self.type.numpy);
      });

  nb::class_<Checkpoint>(module, "OpenFile")
      .def(
          "__init__",
          [](Checkpoint* self, nb::handle location, bool verify) {
            const Location place(location);
            new (self) Checkpoint(
                without_gil([&] { return devferry::open(place.store(), place.path(), verify); }));
          },
          required("location"), nb::arg("verify"))
      .def("names",
           [](const Checkpoint& self) {
             nb::list names;
             for (const std::string& name : self.names()) names.append(to_str(name));
             return names;
           })
      .def("metadata", [](const Checkpoint& self) { return to_dict(self.metadata()); })
      .def("entry", entry_of)
      .def("close", &Checkpoint::close);
}

}  // namespace

void warn_of_placement(const std::string& text, int stack_level) {
  if (PyErr_WarnEx(package().errors.attr("PlacementWarning").ptr(), nb::str(to_str(text)).c_str(),
                   stack_level) < 0) {
    throw nb::python_error();
  }
}

void bind_checkpoint(nb::module_& module) {
  module.def("export_checkpoint", export_checkpoint, required("source"), required("destination"),
             required("select"), required("dtype"), required("max_shard_size"), nb::arg("verify"),
             required("progress"));
  module.def("describe_checkpoint",
             [](nb::handle location) { return describe(open_files_at(location)); });
  module.def(
      "verify_checkpoint",
      [](nb::handle location, nb::handle progress) {
        const Progress report = to_progress(progress);
        const detail::OpenFiles source = open_files_at(location);
        without_gil([&] { detail::verify(source, report); });
        return describe_files(source);
      },
      required("location"), required("progress"));
  module.def("parse_dtype", [](nb::handle spec) { return ElementType::parse(spec).numpy; });
  module.def("backend_names", [] {
    nb::list names;
    for (const detail::Backend& backend : detail::builtin_backends()) {
      names.append(to_str(backend.name));
    }
    return names;
  });
  bind_lazy_reading(module);
}

}  // namespace devferry::python
