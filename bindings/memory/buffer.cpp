#include <array>
#include <stdexcept>

#include "bindings/common/arguments.hpp"
#include "bindings/common/objects.hpp"
#include "bindings/common/public_scope.hpp"
#include "bindings/common/transfer_queue.hpp"
#include "bindings/exchange/exporting.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/exchange/values.hpp"
#include "bindings/exchange/writing.hpp"
#include "devferry/copy.hpp"
#include "runtime/placing.hpp"

namespace devferry::python {
namespace {

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  const PyBuffer& contents = *nb::inst_ptr<PyBuffer>(self);
  Py_VISIT(contents.owner.ptr());
  // While pending work or an export also holds the memory, this object is not the sole owner of the
  // reference, and must not report it.
  if (contents.buffer.memory().use_count() == 1) Py_VISIT(contents.kept.ptr());
  return 0;
}

const std::array<PyType_Slot, 3> kSlots{{{Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                         {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
                                         {0, nullptr}}};

void construct(PyBuffer* self, nb::handle source, nb::handle size, nb::handle alignment,
               DEVFERRY_PLACEMENT_PARAMETERS) {
  const bool has_size = !size.is_none();
  if (has_size && (!PyLong_CheckExact(source.ptr()) || PyObject_IsTrue(source.ptr()) != 0)) {
    fail<TypeError>("size is another name for nbytes, so pass only one of them");
  }
  const std::int64_t aligned_to = to_integer(alignment, "alignment");
  // A number is a size. NumPy's scalars also export their bytes, but sharing those is never what
  // the caller means.
  if (has_size || (PyNumber_Check(source.ptr()) != 0 && PyArray_IsAnyScalar(source.ptr()))) {
    const std::int64_t nbytes = has_size ? to_size(size, "size") : to_size(source, "nbytes");
    const Placement placement = to_placement(device, queue, allocator, kind);
    new (self) PyBuffer{without_gil([&] { return Buffer(nbytes, placement, aligned_to); })};
    return;
  }
  if (aligned_to > 0 || !device.is_none() || !queue.is_none() || !allocator.is_none() ||
      !kind.is_none()) {
    fail<std::invalid_argument>("Buffer(exporter) shares memory where it is, so it takes no ",
                                "alignment or placement; Buffer.to_device makes a copy");
  }
  new (self) PyBuffer(import_buffer(source));
}

nb::object to_device(nb::handle type, nb::handle data, DEVFERRY_PLACEMENT_PARAMETERS) {
  const Placement placement = to_placement(device, queue, allocator, kind);
  const ImportingFor importing(placement.queue);
  const Buffer source = import_value_bytes(data, "data");
  return make_instance(type, PyBuffer{without_gil([&] {
                                        return devferry::to_device(Array(source), placement);
                                      }).buffer()});
}

nb::object from_pointer(nb::handle type, nb::handle ptr, nb::handle nbytes, nb::handle device,
                        nb::handle owner) {
  const std::int64_t size = to_integer(nbytes, "nbytes");
  const Buffer buffer = Buffer::from_pointer(to_pointer(ptr, size), size,
                                             to_required_device(device), keep_alive(owner));
  return make_instance(type, PyBuffer{buffer, nb::borrow(owner), owner});
}

void copy_bytes(const Buffer& dst, const Buffer& src, const std::optional<Queue>& queue) {
  write_to(dst, [&] { without_gil([&] { copy(dst, src, queue); }); });
}

void copy_from(const PyBuffer& self, nb::handle source, const char* what, nb::handle queue) {
  const std::optional<Queue> core_queue = to_queue(queue);
  const ImportingFor importing(core_queue);
  const Buffer bytes = import_value_bytes(source, what);
  copy_bytes(self.usable(), bytes, core_queue);
}

nb::object copy_to_host(const PyBuffer& self, nb::handle out, nb::handle stream, nb::handle ary,
                        nb::handle queue) {
  nb::object result = nb::borrow(out_or_ary(out, ary));
  if (result.is_none()) {
    result = new_ndarray({self.buffer.nbytes()},
                         checked(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_UINT8))));
  }
  const TransferQueue transfer(stream, queue);
  const ImportingFor importing(transfer.get());
  const Buffer target = import_bytes(result, ary.is_none() ? "out" : "ary");
  copy_bytes(target, self.usable(), transfer.get());
  transfer.finish_with(target);
  return result;
}

std::int64_t size_of(const PyBuffer& self) { return self.buffer.nbytes(); }

void fill_bytes(const PyBuffer& self, nb::handle byte) {
  const std::int64_t value = to_integer(byte, "byte");
  if (value < 0 || value > UINT8_MAX)
    fail<std::invalid_argument>("fill: ", value, " is not 0 to 255");
  const Buffer& dst = self.usable();
  write_to(dst, [&] { without_gil([&] { fill(dst, static_cast<std::uint8_t>(value)); }); });
}

/// Returns a new buffer with a pickle's bytes, and the warning to give if the buffer is not placed
/// where it was saved.
nb::tuple restore(nb::handle type, nb::handle data, nb::handle nbytes, nb::handle device,
                  nb::handle kind, nb::handle alignment) {
  // A `bytes` object needs no import, because it is immutable and the caller keeps it alive.
  const Buffer frame = PyBytes_CheckExact(data.ptr())
                           ? Buffer::wrap(std::as_bytes(std::span(PyBytes_AS_STRING(data.ptr()),
                                                                  PyBytes_GET_SIZE(data.ptr()))))
                           : import_bytes(data, "a pickle's frame");
  if (frame.nbytes() != to_integer(nbytes, "nbytes")) {
    fail<FormatError>("the pickle holds a buffer of ", printed(nbytes),
                      " bytes, but its frame has ", frame.nbytes(),
                      "; pass the out-of-band buffers whole and in order");
  }
  const detail::SavedPlacement saved{to_text(device, "device"), to_text(kind, "kind")};
  const std::int64_t aligned_to = to_integer(alignment, "alignment");
  const Placement placement = ambient_placement();
  const detail::Restored restored = without_gil([&] {
    detail::Restored fresh = detail::allocate_saved(frame.nbytes(), aligned_to, placement, saved);
    copy(fresh.buffer, frame);
    return fresh;
  });
  return nb::make_tuple(make_instance(type, PyBuffer{restored.buffer}),
                        nb::str(restored.warning.value_or("").c_str()));
}

void bind_pickling_support(nb::module_& module) {
  module.def("restore_buffer", restore, required("cls"), required("data"), required("nbytes"),
             required("device"), required("kind"), required("alignment"));
  module.def("saved_placement", [](const PyBuffer& self) {
    const detail::SavedPlacement saved = detail::saved_placement(self.buffer);
    return nb::make_tuple(saved.device.c_str(), saved.kind.c_str());
  });
  module.def("duplicate_buffer", [](nb::handle_t<PyBuffer> self) {
    const Buffer& original = instance<PyBuffer>(self)->usable();
    const Placement placement = ambient_placement();
    const Buffer duplicate = without_gil([&] { return clone(original, placement); });
    detail::inherit_saved_placement(duplicate, original);
    return make_instance(self.type(), PyBuffer{duplicate});
  });
}

}  // namespace

void bind_buffer(nb::module_& module) {
  nb::class_<PyBuffer> type(module, "Buffer", "A run of bytes on a device.",
                            nb::type_slots(kSlots.data()), nb::is_weak_referenceable());
  PublicScope(type)
      .def("__init__", construct, required("nbytes") = 0, nb::kw_only(), optional("size"),
           required("alignment") = 0, DEVFERRY_PLACEMENT_KEYWORDS,
           "Allocate `nbytes`, or given a contiguous object in its place, share that one's "
           "memory.\n\n"
           "`size` is RMM's name for `nbytes`.")
      .def_prop_ro("nbytes", size_of, "The size.")
      .def_prop_overridable("size", size_of, "RMM's name for `nbytes`.")
      .def("__len__", size_of)
      .def_prop_ro(
          "ptr",
          [](const PyBuffer& self) -> nb::object {
            const Buffer& buffer = self.usable();
            if (buffer.pointer() == nullptr && !buffer.host_accessible()) return nb::none();
            return nb::int_(reinterpret_cast<std::uintptr_t>(buffer.pointer()));
          },
          "The address, or None where the memory has none.")
      .def_prop_ro(
          "kind", [](const PyBuffer& self) { return kind_name(self.buffer.kind()); },
          "'device', 'shared' or 'host'.")
      .def_prop_ro(
          "alignment", [](const PyBuffer& self) { return self.buffer.alignment(); },
          "The alignment that was asked for, or 0.")
      .def_prop_ro(
          "device", [](const PyBuffer& self) { return Device(self.buffer.device()); },
          "Where the memory is.")
      .def_prop_ro(
          "readonly", [](const PyBuffer& self) { return self.buffer.readonly(); },
          "Whether its exporter was read-only.")
      .def_prop_ro(
          "owner", [](const PyBuffer& self) { return self.owner; },
          "None if it owns its memory, else the original exporter.")
      .def("copy_to_host", copy_to_host, optional("out"), optional("stream"), nb::kw_only(),
           optional("ary"), optional("queue"),
           "Copy to the start of `out` and return it, or to a new NumPy uint8 array.\n\n"
           "`ary` and `stream` are RMM's names for `out` and `queue`. With `stream`, a copy to\n"
           "ordinary host memory is complete on return.")
      .def(
          "copy_from_host",
          [](const PyBuffer& self, nb::handle data, nb::handle queue) {
            copy_from(self, data, "data", queue);
          },
          required("data"), nb::kw_only(), optional("queue"),
          "Write contiguous `data`, in memory order, to the start.")
      .def(
          "copy_from_device",
          [](const PyBuffer& self, nb::handle obj, nb::handle queue) {
            copy_from(self, obj, "obj", queue);
          },
          required("obj"), nb::kw_only(), optional("queue"),
          "Write a contiguous object, on any device, to the start.")
      .def(
          "copy",
          [](const PyBuffer& self, DEVFERRY_PLACEMENT_PARAMETERS) {
            const Placement placement = to_placement(device, queue, allocator, kind);
            const Buffer& source = self.usable();
            return wrap(without_gil([&] { return clone(source, placement); }));
          },
          nb::kw_only(), DEVFERRY_PLACEMENT_KEYWORDS,
          "A copy, on the same device and of the same kind unless the arguments say otherwise.")
      .def("fill", fill_bytes, required("byte"), "Set every byte.")
      .def(
          "prefetch",
          [](const PyBuffer& self, nb::handle device, nb::handle queue) {
            const std::optional<Device> target = to_device_argument(device);
            const std::optional<Queue> core_queue = to_queue(queue);
            const Buffer& buffer = self.usable();
            without_gil([&] { buffer.prefetch(target, core_queue); });
          },
          optional("device"), nb::kw_only(), optional("queue"),
          "Hint that shared memory is about to be used on `device`, by default its own.")
      .def("__repr__",
           [](nb::handle_t<PyBuffer> self) {
             const Buffer& buffer = instance<PyBuffer>(self)->buffer;
             return nb::str("{}({}, device='{}', kind='{}')")
                 .format(self.type().attr("__name__"), buffer.nbytes(),
                         buffer.device().spec().c_str(), kind_name(buffer.kind()));
           })
      .def_classmethod("to_device", to_device, required("data"), nb::kw_only(),
                       DEVFERRY_PLACEMENT_KEYWORDS,
                       "A new buffer with a copy of contiguous `data`, in memory order.")
      .def_classmethod("from_pointer", from_pointer, required("ptr"), required("nbytes"),
                       nb::kw_only(), required("device"), optional("owner"),
                       "Share the memory at a raw address, and keep `owner` alive.");
  bind_exports(type);
  bind_pickling_support(module);
}

}  // namespace devferry::python
