#pragma once

// The protocols that buffers and arrays both export.

#include "bindings/common/arguments.hpp"
#include "bindings/common/public_scope.hpp"
#include "bindings/common/transfer_queue.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/exchange/protocols/cuda.hpp"
#include "bindings/exchange/protocols/dlpack.hpp"
#include "bindings/exchange/protocols/sycl.hpp"
#include "devferry/array.hpp"
#include "runtime/access.hpp"

namespace devferry::python {

/// Waits for pending work that would conflict with a direct access to `array` in `mode`.
void wait_for_access(const Array& array, detail::Mode mode);

/// `wait_for_access` for an export. The consumer may write, unless the array is read-only.
void wait_for_export(const Array& array);

/// The `bf_getbuffer` slot.
int get_buffer(PyObject* self, Py_buffer* view, int flags);

/// `__array__`.
nb::object export_ndarray(nb::handle self, nb::handle dtype, nb::handle copy);

/// The elements in C order.
nb::object to_bytes(nb::handle self);

template <class Contents>
void bind_exports(nb::class_<Contents>& type) {
  using Self = nb::handle_t<Contents>;
  PublicScope(type)
      .def(
          "__array__",
          [](Self self, nb::handle dtype, nb::handle copy) {
            return export_ndarray(self, dtype, copy);
          },
          optional("dtype"), optional("copy"))
      .def(
          "__dlpack__",
          [](Self self, nb::handle stream, nb::handle max_version, nb::handle dl_device,
             nb::handle copy) {
            return export_dlpack(import_array(self, "self").array, stream, max_version, dl_device,
                                 copy);
          },
          nb::kw_only(), optional("stream"), optional("max_version"), optional("dl_device"),
          optional("copy"))
      .def("__dlpack_device__",
           [](Self self) { return dlpack_device(import_array(self, "self").array.buffer()); })
      .def_prop_ro(
          "__cuda_array_interface__",
          [](Self self) { return export_cuda_array(import_array(self, "self")); },
          "On `cuda` only.")
      .def_prop_ro(
          kSyclInterface, [](Self self) { return export_sycl_array(import_array(self, "self")); },
          "On `sycl` only.")
      .def(
          "tobytes",
          [](Self self, nb::handle stream, nb::handle queue) {
            TransferQueue(stream, queue).synchronize();
            return to_bytes(self);
          },
          optional("stream"), nb::kw_only(), optional("queue"),
          "The contents as `bytes`, in C order. Given a queue, it first waits for that queue's "
          "work.")
      .def("__bytes__", [](Self self) { return to_bytes(self); });
}

}  // namespace devferry::python
