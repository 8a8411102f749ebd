#include "bindings/exchange/importing.hpp"

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "bindings/exchange/libraries/current_streams.hpp"
#include "bindings/exchange/libraries/pyopencl.hpp"
#include "bindings/exchange/libraries/resizable.hpp"
#include "bindings/exchange/libraries/torch.hpp"
#include "bindings/exchange/protocols/cuda.hpp"
#include "bindings/exchange/protocols/dlpack.hpp"
#include "bindings/exchange/protocols/sycl.hpp"
#include "exchange/borrowing.hpp"
#include "runtime/device_state.hpp"
#include "runtime/memory.hpp"
#include "runtime/registry.hpp"

namespace devferry::python {
namespace {

/// `owner` is the object that keeps the memory valid. By default it is the NumPy array itself.
Imported import_ndarray(nb::handle object, nb::handle owner = {}) {
  if (!owner) owner = object;
  refuse_masked_elements(object);
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  const auto rank = static_cast<std::size_t>(PyArray_NDIM(array));
  ElementType type = ElementType::of(nb::handle(reinterpret_cast<PyObject*>(PyArray_DESCR(array))));
  const Layout layout(Dims(std::span<const std::int64_t>(PyArray_DIMS(array), rank)),
                      Dims(std::span<const std::int64_t>(PyArray_STRIDES(array), rank)),
                      type.core.itemsize());
  Array imported = detail::array_at(PyArray_DATA(array), layout, type.core, detail::cpu_device(),
                                    !PyArray_ISWRITEABLE(array), keep_alive(owner));
  if (!PyArray_CheckExact(object.ptr())) follow_stream_of_ndarray(object, imported.buffer());
  return {std::move(imported), std::move(type.numpy), owner};
}

nb::object byte_dtype() {
  return checked(reinterpret_cast<PyObject*>(PyArray_DescrFromType(NPY_UINT8)));
}

/// Whether a buffer-protocol format contains a Python object. Field names, which are enclosed in
/// colons, are skipped.
bool mentions_object(std::string_view format) {
  bool is_in_name = false;
  return std::ranges::any_of(format, [&](char letter) {
    is_in_name = is_in_name != (letter == ':');
    return !is_in_name && letter == 'O';
  });
}

/// Items in a format that NumPy cannot read, such as ctypes' pointers, become opaque bytes.
nb::object ndarray_of_any_format(const nb::object& memory) {
  const Py_buffer& view = *PyMemoryView_GET_BUFFER(memory.ptr());
  try {
    return as_ndarray(memory);
  } catch (const nb::python_error& error) {
    const bool is_about_format = error.matches(PyExc_ValueError) ||
                                 error.matches(PyExc_TypeError) ||
                                 error.matches(PyExc_RuntimeError);
    if (!is_about_format || view.suboffsets != nullptr || mentions_object(view.format)) throw;
  }
  const auto rank = static_cast<std::size_t>(view.ndim);
  const Layout layout(Dims(std::span<const std::int64_t>(view.shape, rank)),
                      Dims(std::span<const std::int64_t>(view.strides, rank)), view.itemsize);
  const ElementType opaque = ElementType::parse(nb::str(concat('V', view.itemsize).c_str()));
  return ndarray_over(view.buf, layout, opaque.numpy, view.readonly != 0, memory);
}

/// NumPy parses most formats, but that takes a microsecond, so plain bytes bypass NumPy.
Imported import_memoryview(const nb::object& memory) {
  const Py_buffer& view = *PyMemoryView_GET_BUFFER(memory.ptr());
  if (view.ndim != 1 || view.strides[0] != 1 || view.suboffsets != nullptr ||
      std::string_view(view.format) != "B") {
    return import_ndarray(ndarray_of_any_format(memory), memory);
  }
  const Buffer bytes =
      Buffer::from_pointer(view.buf, view.len, detail::cpu_device(), keep_alive(memory));
  if (view.readonly != 0) detail::make_read_only(bytes);
  return {Array(bytes), byte_dtype(), memory};
}

/// Whether `object` is one of Python's built-in byte containers, which support only the buffer
/// protocol.
bool is_builtin_bytes(PyObject* object) {
  return PyBytes_CheckExact(object) || PyByteArray_CheckExact(object) ||
         PyMemoryView_Check(object) || PyPickleBuffer_Check(object);
}

std::optional<Imported> import_host_memory(nb::handle object) {
  if (PyArray_IsScalar(object.ptr(), Generic)) {
    Imported scalar = import_ndarray(as_ndarray(object));
    detail::make_read_only(scalar.array.buffer());
    return scalar;
  }
  // Go through a memoryview, so that `bytes` is treated as memory and not as a string.
  if (PyObject_CheckBuffer(object.ptr()) != 0) {
    try {
      // The garbage collector can traverse a memoryview, but not a NumPy array.
      return import_memoryview(checked(PyMemoryView_FromObject(object.ptr())));
    } catch (const nb::python_error&) {
      // The buffer protocol cannot describe types such as bfloat16, but DLPack can.
      if (!nb::hasattr(object, "__dlpack__")) throw;
    }
  }
  if (nb::hasattr(object, "__dlpack__")) return import_dlpack(object, {.may_copy = false});
  if (nb::hasattr(object, "__array_interface__")) return import_ndarray(as_ndarray(object));
  return std::nullopt;
}

std::optional<Imported> import_by_protocol(nb::handle object) {
  if (is_builtin_bytes(object.ptr())) return import_host_memory(object);
  if (is_tensor(object)) return import_tensor(object);
  if (is_pyopencl_memory(object)) return import_pyopencl(object);
  if (std::optional<Imported> usm = import_sycl_array(object)) return usm;
  if (is_dlpack_on_device(object)) return import_dlpack(object, {.may_copy = false});
  if (std::optional<Imported> on_gpu = import_cuda_array(object)) return on_gpu;
  return import_host_memory(object);
}

ByteRange contiguous_bytes(const Array& array, const char* what) {
  const Layout& layout = array.layout();
  if (!layout.is_contiguous(Order::C) && !layout.is_contiguous(Order::Fortran)) {
    fail<std::invalid_argument>(what, " must be contiguous, but has shape ", layout.shape(),
                                " and strides ", layout.strides(),
                                "; `view` and `copy` take strided arrays");
  }
  return layout.span();
}

/// The Python `Buffer` behind a devferry `Array` or `Buffer`. Null for any other object.
nb::handle own_buffer(nb::handle object) {
  if (const PyArray* array = instance<PyArray>(object)) return array->buffer;
  return instance<PyBuffer>(object) != nullptr ? object : nb::handle();
}

}  // namespace

std::optional<Imported> try_import(nb::handle object) {
  if (PyArray_Check(object.ptr())) return with_current_streams(import_ndarray(object));
  if (const PyArray* array = instance<PyArray>(object)) {
    return Imported{array->core(), array->type.numpy};
  }
  if (const PyBuffer* buffer = instance<PyBuffer>(object)) {
    return Imported{Array(buffer->usable()), byte_dtype()};
  }
  std::optional<Imported> imported = import_by_protocol(object);
  if (!imported) return std::nullopt;
  return with_current_streams(*std::move(imported));
}

Imported with_current_streams(Imported imported) {
  if (detail::is_host_memory_listed && imported.array.device().state().is_cpu()) {
    follow_current_streams(imported.array.buffer());
  }
  return imported;
}

Imported import_array(nb::handle object, const char* what) {
  return require_imported(try_import(object), object, what);
}

Imported require_imported(std::optional<Imported> imported, nb::handle object, const char* what) {
  if (!imported) {
    fail<TypeError>(what, " must be an array or expose its memory through the buffer protocol or ",
                    "DLPack, which ", class_name(object), " does not");
  }
  return *std::move(imported);
}

Buffer import_bytes(nb::handle object, const char* what) {
  return contiguous_part(import_array(object, what).array, what);
}

Buffer contiguous_part(const Array& array, const char* what) {
  const ByteRange bytes = contiguous_bytes(array, what);
  if (bytes.size() == array.buffer().nbytes()) return array.buffer();
  return detail::sub_buffer(array.buffer(), bytes.begin, bytes.size());
}

PyBuffer import_buffer(nb::handle object) {
  const Imported imported = import_array(object, "a Buffer's exporter");
  const ByteRange bytes = contiguous_bytes(imported.array, "a Buffer's exporter");
  watch_for_resizing(object, imported);
  const Buffer& whole = imported.array.buffer();
  const nb::handle parent = own_buffer(object);
  if (!parent && bytes.size() == whole.nbytes()) return {whole, nb::borrow(object), imported.kept};
  if (!parent) return {detail::sub_buffer(whole, bytes.begin, bytes.size()), nb::borrow(object)};

  // Hold the Python parent rather than its memory, so that the garbage collector can follow the
  // chain of references.
  Buffer part = detail::sub_buffer(whole, bytes.begin, bytes.size(), keep_alive(parent));
  const nb::object& original = instance<PyBuffer>(parent)->owner;
  return {std::move(part), original.is_none() ? nb::borrow(object) : original, parent};
}

nb::object to_view(nb::handle exporter, Imported imported) {
  if (instance<PyArray>(exporter) != nullptr) return nb::borrow(exporter);
  watch_for_resizing(exporter, imported);
  const Array& array = imported.array;
  nb::object buffer = instance<PyBuffer>(exporter) != nullptr
                          ? nb::borrow(exporter)
                          : nb::cast(PyBuffer{array.buffer(), nb::borrow(exporter), imported.kept});
  return nb::cast(
      PyArray{std::move(buffer), {std::move(imported.dtype), array.dtype()}, array.layout()});
}

}  // namespace devferry::python
