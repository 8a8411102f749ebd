#include "bindings/exchange/exporting.hpp"

#include <exception>
#include <utility>

#include "array/copying.hpp"
#include "exchange/borrowing.hpp"
#include "hostcopy/pages.hpp"
#include "runtime/device_state.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/ordering.hpp"

namespace devferry::python {
namespace {

/// Records a buffer export whose wait was interrupted. NumPy swallows any error from the buffer
/// protocol and tries `__array__` next, so `__array__` raises the interruption again. Guarded by
/// the GIL.
struct InterruptedExport {
  const PyObject* exporter = nullptr;
  PyObject* error_type = nullptr;
} interrupted;

template <class Exception>
nb::object share_with_numpy(nb::handle self) {
  const Imported own = import_array(self, "self");
  const Buffer& buffer = own.array.buffer();
  if (!buffer.host_accessible()) {
    fail<Exception>("the host cannot reach '", to_string(buffer.kind()), "' memory of ",
                    buffer.device().spec(), "; copy it with an array's .get() or a buffer's ",
                    ".copy_to_host()");
  }
  wait_for_export(own.array);
  return ndarray_over(detail::expose_to_host(buffer), own.array.layout(), own.dtype,
                      buffer.readonly(), self);
}

/// Rejects a dtype whose buffer format would be read back as a different dtype, as happens for some
/// records. Such a format must not be offered, because `np.asarray` prefers the buffer protocol to
/// `__array__`.
void check_format(const nb::object& ndarray) {
  const nb::object dtype = ndarray.attr("dtype");
  if (reinterpret_cast<PyArray_Descr*>(dtype.ptr())->type_num != NPY_VOID) return;
  const nb::object again = as_ndarray(checked(PyMemoryView_FromObject(ndarray.ptr())));
  if (!again.attr("dtype").equal(dtype)) {
    fail<BufferError>("the buffer protocol has no exact format for ", printed(dtype));
  }
}

}  // namespace

void wait_for_access(const Array& array, detail::Mode mode) {
  array.device().state().check_usable();
  if (!detail::is_ready(array, mode)) without_gil([&] { detail::wait_for_queues(array, mode); });
}

void wait_for_export(const Array& array) { wait_for_access(array, detail::consumer_mode(array)); }

// The request is forwarded to a NumPy array, which supplies the format string and the contiguity
// checks.
int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  interrupted.exporter = nullptr;
  try {
    const nb::object ndarray = share_with_numpy<BufferError>(self);
    if ((flags & PyBUF_FORMAT) != 0) check_format(ndarray);
    if (PyObject_GetBuffer(ndarray.ptr(), view, flags) < 0) throw nb::python_error();
    return 0;
  } catch (nb::python_error& error) {
    if (error.matches(PyExc_Exception)) {
      PyErr_Format(PyExc_BufferError, "cannot export this memory: %S", error.value().ptr());
    } else {
      Py_XSETREF(interrupted.error_type, error.type().inc_ref().ptr());
      interrupted.exporter = self;
      error.restore();  // Ctrl-C, during the wait for pending work.
    }
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_BufferError, error.what());
  }
  return -1;
}

nb::object export_ndarray(nb::handle self, nb::handle dtype, nb::handle copy) {
  if (std::exchange(interrupted.exporter, nullptr) == self.ptr()) {
    PyErr_SetNone(interrupted.error_type);
    throw nb::python_error();
  }
  return nb::module_::import_("numpy").attr("array")(
      share_with_numpy<TypeError>(self), nb::arg("dtype") = dtype, nb::arg("copy") = copy);
}

nb::object to_bytes(nb::handle self) {
  constexpr std::int64_t kMaxHoldingGil = 4096;
  if (const PyBuffer* own = instance<PyBuffer>(self);
      own != nullptr && own->buffer.nbytes() <= kMaxHoldingGil &&
      own->buffer.device().state().is_cpu() &&
      !detail::may_have_foreign_work(*own->buffer.memory()) &&
      detail::is_ready(
          detail::Footprint::of(own->usable(), {0, own->buffer.nbytes()}, detail::Mode::Read))) {
    return nb::bytes(own->buffer.pointer(), own->buffer.nbytes());
  }
  const Array source = import_array(self, "self").array;
  const Layout layout = source.layout().compacted(Order::C);
  nb::object bytes = checked(PyBytes_FromStringAndSize(nullptr, layout.nbytes()));
  auto* data = reinterpret_cast<std::byte*>(PyBytes_AS_STRING(bytes.ptr()));
  without_gil([&] {
    detail::hostcopy::prefer_huge_pages(data, layout.nbytes());
    const Buffer target = Buffer::wrap(std::span(data, static_cast<std::size_t>(layout.nbytes())));
    detail::initialize(Array(target, source.dtype(), layout), source, std::nullopt);
  });
  return bytes;
}

}  // namespace devferry::python
