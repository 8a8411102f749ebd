#include "bindings/exchange/values.hpp"

#include <exception>
#include <stdexcept>
#include <utility>

#include "bindings/common/arguments.hpp"
#include "bindings/common/foreign.hpp"
#include "bindings/exchange/exporting.hpp"
#include "bindings/exchange/libraries/torch.hpp"
#include "bindings/exchange/protocols/dlpack.hpp"
#include "runtime/memory.hpp"
#include "runtime/ordering.hpp"
#include "runtime/shared_ranges.hpp"

namespace devferry::python {
namespace {

/// Waits for all pending writes to addressable memory. Call it before running an object's own code,
/// which may read any memory that it knows of.
void wait_for_any_write() {
  if (detail::is_ready(detail::kReadOfAllAddresses)) return;
  without_gil([] { detail::finish_conflicts(detail::kReadOfAllAddresses); });
}

/// Rejects Arrow data with nulls. Arrow's `__array__` would turn the nulls into NaN, and any
/// integers in the same array into floats.
void refuse_nulls(nb::handle object) {
  if (!find_module("pyarrow")) return;
  const auto is = [&](const char* name) { return is_instance_of(object, "pyarrow", name); };
  if (is("Table") || is("RecordBatch")) {
    for (const nb::handle column : object.attr("columns")) refuse_nulls(column);
  } else if (is("ChunkedArray")) {
    for (const nb::handle chunk : object.attr("chunks")) refuse_nulls(chunk);
  } else if (is("DictionaryArray")) {
    refuse_nulls(object.attr("dictionary_decode")());
  } else if (is("Array") && to_integer(object.attr("null_count"), "null_count") > 0) {
    fail<TypeError>("this Arrow array has nulls, which would be lost; pass its .fill_null(value)");
  }
}

std::optional<Imported> import_converted(nb::handle object) {
  if (!find_attribute(object, "__array__")) return std::nullopt;
  wait_for_any_write();
  Imported converted = import_array(as_ndarray(object), "the result of __array__");
  detail::make_read_only(converted.array.buffer());
  return converted;
}

/// Stores the result of `import` in `result`. If the object's library refuses the export, returns
/// the exception instead of throwing it.
template <class Import>
std::exception_ptr attempt(std::optional<Imported>& result, const Import& import) {
  try {
    result = import();
    return nullptr;
  } catch (const BufferError&) {
    return std::current_exception();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError)) throw;
    return std::current_exception();
  }
}

bool is_scalar(PyObject* value) {
  if (PyArray_IsScalar(value, Void)) return false;  // A record is a view of its array.
  return PyArray_IsAnyScalar(value) || value == Py_None || PyRange_Check(value);
}

bool holds_objects(PyObject* ndarray) {
  return PyDataType_REFCHK(PyArray_DESCR(reinterpret_cast<PyArrayObject*>(ndarray)));
}

/// Whether NumPy would convert `value` as a whole, perhaps to a view of its memory.
bool is_array_like(nb::handle value) {
  return PyObject_CheckBuffer(value.ptr()) != 0 || nb::hasattr(value, "__array_interface__") ||
         nb::hasattr(value, "__array__");
}

/// Whether NumPy would convert `value` item by item.
bool is_plain_sequence(nb::handle value) {
  PyObject* raw = value.ptr();
  if (PyList_CheckExact(raw) || PyTuple_CheckExact(raw)) return true;
  return PySequence_Check(raw) != 0 && nb::hasattr(value, "__len__") && !is_array_like(value);
}

/// Avoids PyTorch's own conversion, which rejects parameters and makes the storage permanently
/// unresizable.
nb::object tensor_as_ndarray(nb::handle tensor) {
  const nb::object view = to_view(tensor, import_tensor_values(tensor));
  return export_ndarray(view, nb::none(), nb::none());
}

nb::object prepare_for_numpy(nb::handle value, std::size_t depth) {
  PyObject* raw = value.ptr();
  if (is_scalar(raw)) return nb::borrow(value);
  if (PyArray_Check(raw) && !holds_objects(raw)) {
    refuse_masked_elements(value);
    if (PyArray_NBYTES(reinterpret_cast<PyArrayObject*>(raw)) > 0 &&
        (!PyArray_CheckExact(raw) || !detail::is_ready(detail::kReadOfAllAddresses) ||
         detail::may_be_shared_on_host(detail::kAllBytes))) {
      wait_for_access(import_array(value, "the value").array, detail::Mode::Read);
    }
    return nb::borrow(value);
  }
  if (is_tensor(value)) return tensor_as_ndarray(value);
  if (!is_plain_sequence(value)) {
    refuse_nulls(value);
    // devferry's own arrays wait for pending writes when they are exported.
    if (is_own(value) || is_instance_of(value, "numbers", "Number")) return nb::borrow(value);
    wait_for_any_write();
    // Other libraries' work is waited for only on the bytes that will be read.
    if (!PyArray_Check(raw) && detail::may_be_shared_on_host(detail::kAllBytes) &&
        is_array_like(value)) {
      return prepare_for_numpy(as_ndarray(value), depth);
    }
    return nb::borrow(value);
  }
  if (depth > kMaxRank) {
    fail<std::invalid_argument>("the value is nested more than 64 deep, or contains itself");
  }
  if (!PyList_CheckExact(raw) && !PyTuple_CheckExact(raw)) wait_for_any_write();
  // Work on a copy, because an item's code may modify the original. A tuple stays a tuple, because
  // NumPy treats a tuple as one record.
  const nb::object items = checked(PySequence_List(raw));
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(items.ptr()); ++i) {
    PyObject* item = PyList_GET_ITEM(items.ptr(), i);
    if (!PyFloat_CheckExact(item) && !PyLong_CheckExact(item)) {
      items[i] = prepare_for_numpy(item, depth + 1);
    }
  }
  return PyTuple_Check(raw) ? checked(PyList_AsTuple(items.ptr())) : items;
}

}  // namespace

bool is_all_readable() {
  if (detail::may_be_shared_on_host(detail::kAllBytes)) return false;
  const auto is_readable = [] { return detail::is_ready(detail::kReadOfAllAddresses); };
  if (is_readable()) return true;
  without_gil([] { detail::settle_ended_conflicts(detail::kReadOfAllAddresses); });
  return is_readable();
}

std::optional<Imported> try_import_values(nb::handle object) {
  if (PyArray_Check(object.ptr()) || is_own(object)) return try_import(object);
  if (is_tensor(object)) return with_current_streams(import_tensor_values(object));

  std::optional<Imported> values;
  const std::exception_ptr refusal = attempt(values, [&] { return try_import(object); });
  if (values) return values;
  refuse_nulls(object);
  if (!refusal) return import_converted(object);
  if (nb::hasattr(object, "__dlpack__")) {
    attempt(values, [&] { return import_dlpack(object, {.may_copy = true}); });
    if (values) detail::make_read_only(values->array.buffer());
  }
  if (!values) attempt(values, [&] { return import_converted(object); });
  if (!values) std::rethrow_exception(refusal);
  return values;
}

Imported import_values(nb::handle object, const char* what) {
  return require_imported(try_import_values(object), object, what);
}

Buffer import_value_bytes(nb::handle object, const char* what) {
  return contiguous_part(import_values(object, what).array, what);
}

nb::object ready_for_numpy(nb::handle value) { return prepare_for_numpy(value, 0); }

}  // namespace devferry::python
