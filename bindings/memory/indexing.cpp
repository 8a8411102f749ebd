#include "bindings/memory/indexing.hpp"

#include <stdexcept>
#include <vector>

#include "bindings/common/arguments.hpp"
#include "bindings/exchange/libraries/torch.hpp"

namespace devferry::python {
namespace {

bool is_integer(nb::handle item) {
  PyObject* raw = item.ptr();
  // PyTorch lets any one-element tensor act as an integer, even a mask or an index array.
  if (!PyLong_Check(raw) && is_tensor(item) &&
      (to_integer(item.attr("ndim"), "ndim") != 0 || printed(item.attr("dtype")) == "torch.bool")) {
    return false;
  }
  return PyIndex_Check(raw) != 0 && !PyBool_Check(raw) && !PyArray_Check(raw) &&
         !PyArray_IsScalar(raw, Bool);
}

Index to_index(nb::handle item) {
  if (item.is_none()) return NewAxis{};
  if (item.is(Py_Ellipsis)) return Ellipsis{};
  if (PySlice_Check(item.ptr())) {
    // Omitted bounds come back as extreme values, which clamping turns into the same slice.
    Py_ssize_t start = 0;
    Py_ssize_t stop = 0;
    Py_ssize_t step = 0;
    if (PySlice_Unpack(item.ptr(), &start, &stop, &step) < 0) throw nb::python_error();
    return Slice{start, stop, step};
  }
  if (!is_integer(item)) {
    fail<std::out_of_range>("only integers, slices, '...', None and field names give views, not ",
                            class_name(item), "; index the result of .get() instead");
  }
  const Py_ssize_t position = PyNumber_AsSsize_t(item.ptr(), PyExc_IndexError);
  if (position == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return std::int64_t{position};
}

PyArray select_field(const PyArray& array, nb::handle name) {
  const nb::object fields = array.type.numpy.attr("fields");
  if (PySequence_Contains(fields.ptr(), name.ptr()) != 1) {
    fail<std::invalid_argument>("no field of name ", printed(name), " in ",
                                printed(array.type.numpy));
  }
  const nb::object field = fields[name];
  Dims inner_shape;
  ElementType type = ElementType::parse(field[0], &inner_shape);
  const Layout inner = Layout::compact(inner_shape, type.core.itemsize());

  Dims shape = array.layout.shape();
  Dims strides = array.layout.strides();
  for (std::size_t i = 0; i < inner.rank(); ++i) {
    shape.push_back(inner.shape()[i]);
    strides.push_back(inner.strides()[i]);
  }
  const std::int64_t shift = array.layout.size() == 0 ? 0 : to_integer(field[1], "offset");
  return {array.buffer, std::move(type),
          Layout(std::move(shape), std::move(strides), inner.itemsize(),
                 array.layout.offset() + shift)};
}

}  // namespace

PyArray index_array(const PyArray& array, nb::handle key) {
  if (PyDataType_HASFIELDS(reinterpret_cast<PyArray_Descr*>(array.type.numpy.ptr()))) {
    if (PyUnicode_Check(key.ptr())) return select_field(array, key);
    if (PyList_Check(key.ptr()) && nb::len(key) > 0 && nb::isinstance<nb::str>(key[0])) {
      return {array.buffer, ElementType::of(array.type.numpy[key]), array.layout};
    }
  }
  std::vector<Index> indices;
  if (PyTuple_Check(key.ptr())) {
    for (const nb::handle item : key) indices.push_back(to_index(item));
  } else {
    indices.push_back(to_index(key));
  }
  return {array.buffer, array.type, array.layout.index(indices)};
}

}  // namespace devferry::python
