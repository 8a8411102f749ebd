#pragma once

// The C++ contents of Python's `Buffer` and `Array` objects.

#include <utility>

#include "bindings/common/numpy.hpp"
#include "bindings/common/python.hpp"
#include "devferry/array.hpp"
#include "devferry/buffer.hpp"
#include "devferry/error.hpp"
#include "runtime/exporter.hpp"
#include "runtime/shared_ranges.hpp"

namespace devferry::python {

/// Called before an access to a buffer that other libraries may have. The exchange code sets it as
/// the module loads, to `follow_current_streams`.
inline void (*before_use)(const Buffer&) = nullptr;

struct PyBuffer {
  Buffer buffer;
  nb::object owner = nb::none();
  /// The Python object, if any, that the core's memory keeps alive. It is recorded here so that it
  /// can be reported to the garbage collector.
  nb::handle kept = {};

  /// The buffer, for callers that will access its memory. Throws if the exporter has moved or freed
  /// the memory.
  const Buffer& usable() const {
    detail::check_present(buffer);
    if (buffer.memory()->region.sharers || detail::is_host_memory_listed) before_use(buffer);
    return buffer;
  }
};

/// Holds the Python buffer rather than the core's, so that all views return the same `Buffer`
/// object.
struct PyArray {
  nb::object buffer;
  ElementType type;
  Layout layout;

  const Buffer& core_buffer() const { return nb::inst_ptr<PyBuffer>(buffer)->buffer; }

  /// Throws as `PyBuffer::usable` does.
  Array core() const { return {nb::inst_ptr<PyBuffer>(buffer)->usable(), type.core, layout}; }
};

/// The contents of `object` if it is a bound `T`, else null. Throws if `__init__` has not run.
template <class T>
T* instance(nb::handle object) {
  static auto* const kType = reinterpret_cast<PyTypeObject*>(nb::type<T>().ptr());
  if (PyObject_TypeCheck(object.ptr(), kType) == 0) return nullptr;
  if (!nb::inst_ready(object)) fail<TypeError>("this ", class_name(object), " was not initialized");
  return nb::inst_ptr<T>(object);
}

inline bool is_own(nb::handle object) {
  return instance<PyArray>(object) != nullptr || instance<PyBuffer>(object) != nullptr;
}

/// A new object of `type`, which is a bound `T` or a subclass, without calling its `__init__`.
/// `None` stands for `T` itself.
template <class T>
nb::object make_instance(nb::handle type, T contents) {
  if (type.is_none()) return nb::cast(std::move(contents));
  if (!PyType_Check(type.ptr()) || PyObject_IsSubclass(type.ptr(), nb::type<T>().ptr()) != 1) {
    fail<TypeError>(printed(type), " is not a subclass of ", printed(nb::type<T>()));
  }
  auto* raw_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  auto* base = reinterpret_cast<PyTypeObject*>(nb::type<T>().ptr());
  nb::object object = checked(base->tp_new(raw_type, nb::tuple().ptr(), nullptr));
  new (nb::inst_ptr<T>(object)) T(std::move(contents));
  nb::inst_mark_ready(object);
  return object;
}

/// Creates Python objects for memory that nothing in Python refers to yet.
inline nb::object wrap(Buffer buffer) { return nb::cast(PyBuffer{std::move(buffer)}); }
inline nb::object wrap(const Array& array, const nb::object& dtype) {
  return nb::cast(PyArray{wrap(array.buffer()), {dtype, array.dtype()}, array.layout()});
}

inline nb::str kind_name(MemoryKind kind) {
  const std::string_view name = to_string(kind);
  return nb::str(name.data(), name.size());
}

}  // namespace devferry::python
