#include <array>
#include <stdexcept>

#include "bindings/common/arguments.hpp"
#include "bindings/common/objects.hpp"
#include "bindings/common/public_scope.hpp"
#include "bindings/exchange/exporting.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/memory/array_parts.hpp"
#include "bindings/memory/indexing.hpp"
#include "layout/axis_orders.hpp"

namespace devferry::python {
namespace {

int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<PyArray>(self)->buffer.ptr());
  return 0;
}

const std::array<PyType_Slot, 3> kSlots{{{Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                         {Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
                                         {0, nullptr}}};

PyArray over_buffer(nb::handle exporter, ElementType type, const Layout& layout) {
  nb::object buffer = instance<PyBuffer>(exporter) != nullptr ? nb::borrow(exporter)
                                                              : nb::cast(import_buffer(exporter));
  PyArray array{std::move(buffer), std::move(type), layout};
  array.core();  // Checks the bounds.
  if (const PyArray* parent = instance<PyArray>(exporter)) {
    // This is one more view of that array's buffer, and must pickle as one.
    array.buffer = parent->buffer;
    array.layout = layout.shifted(parent->layout.span().begin);
  }
  return array;
}

void construct(PyArray* self, nb::handle shape, nb::handle dtype, nb::handle buffer,
               nb::handle offset, nb::handle strides, nb::handle order,
               DEVFERRY_PLACEMENT_PARAMETERS) {
  Dims extents = to_dims(shape, "shape");
  ElementType type = ElementType::parse(dtype, strides.is_none() ? &extents : nullptr);
  const std::int64_t itemsize = type.core.itemsize();
  const std::int64_t start = to_integer(offset, "offset");
  const Order axis_order = to_order(order, false);
  const Layout layout = strides.is_none() ? Layout::compact(extents, itemsize, axis_order)
                                          : Layout(extents, to_dims(strides, "strides"), itemsize);
  if (!buffer.is_none()) {
    if (!device.is_none() || !queue.is_none() || !allocator.is_none() || !kind.is_none()) {
      fail<std::invalid_argument>("Array: a buffer has its place already, so pass no placement");
    }
    new (self) PyArray(over_buffer(buffer, std::move(type), layout.shifted(start)));
    return;
  }
  if (start != 0) fail<std::invalid_argument>("Array: offset ", start, " needs a buffer");
  const Placement placement = to_placement(device, queue, allocator, kind);
  const Array fresh = without_gil([&] { return Array::empty(layout, type.core, placement); });
  new (self) PyArray{wrap(fresh.buffer()), std::move(type), fresh.layout()};
}

PyArray with_layout(const PyArray& self, Layout layout) {
  return {self.buffer, self.type, std::move(layout)};
}

PyArray view_as(const PyArray& self, nb::handle dtype) {
  // `None` cannot be the default, because it means float64, as in NumPy.
  if (dtype.is(Py_Ellipsis)) return self;
  ElementType other = ElementType::parse(dtype);
  Layout layout = self.layout.reinterpret(other.core.itemsize());
  return {self.buffer, std::move(other), std::move(layout)};
}

/// Converts the arguments of a method that takes either one sequence or separate integers.
Dims dims_from_varargs(const nb::args& arguments, const char* what) {
  return to_dims(arguments.size() == 1 ? arguments[0] : nb::handle(arguments), what);
}

/// `np.reshape(a, ...)` tries `a.reshape(..., order=...)`, and converts `a` if that raises
/// `TypeError`. Programs written before `reshape` had `order` expect a NumPy array from it.
void refuse_call_from_numpy() {
  static PyObject* const kName = PyUnicode_InternFromString("__name__");
  PyObject* globals = PyEval_GetGlobals();
  PyObject* caller = globals != nullptr ? PyDict_GetItem(globals, kName) : nullptr;
  if (caller != nullptr && PyUnicode_Check(caller) &&
      PyUnicode_CompareWithASCIIString(caller, "numpy._core.fromnumeric") == 0) {
    fail<TypeError>("np.reshape works on the host; an Array's own .reshape gives a view");
  }
}

PyArray reshape(const PyArray& self, const nb::args& shape, nb::handle order) {
  refuse_call_from_numpy();
  return with_layout(self, detail::reshape(self.layout, dims_from_varargs(shape, "shape"),
                                           to_order(order, false, self.layout)));
}

nb::object ravel(const PyArray& self, nb::handle order) {
  const Layout walked = detail::in_c_order(self.layout, to_order(order, true, self.layout));
  if (walked.is_contiguous()) return nb::cast(with_layout(self, walked.reshape({walked.size()})));
  const Placement placement = ambient_placement();
  const Array source = self.core().with(walked);
  const Array compact = without_gil([&] { return source.copy(Order::C, placement); });
  return wrap(compact.reshape({walked.size()}), self.type.numpy);
}

std::int64_t itemsize_of(const PyArray& self) { return self.layout.itemsize(); }

void bind_attributes(nb::class_<PyArray>& type) {
  PublicScope(type)
      .def_prop_ro(
          "shape", [](const PyArray& self) { return to_tuple(self.layout.shape()); },
          "The extent of each axis.")
      .def_prop_ro(
          "strides", [](const PyArray& self) { return to_tuple(self.layout.strides()); },
          "The step along each axis, in bytes.")
      .def_prop_ro(
          "offset", [](const PyArray& self) { return self.layout.offset(); },
          "Where the first element lies in the buffer, in bytes.")
      .def_prop_ro(
          "dtype", [](const PyArray& self) { return self.type.numpy; },
          "The NumPy type of the elements.")
      .def_prop_ro(
          "ndim", [](const PyArray& self) { return self.layout.rank(); }, "The number of axes.")
      .def_prop_ro(
          "size", [](const PyArray& self) { return self.layout.size(); }, "The number of elements.")
      .def_prop_overridable("itemsize", itemsize_of, "The size of one element, in bytes.")
      .def_prop_ro(
          "nbytes", [](const PyArray& self) { return self.layout.nbytes(); },
          "The size of the elements, without any gaps between them.")
      .def_prop_ro(
          "buffer", [](const PyArray& self) { return self.buffer; },
          "The `Buffer` that holds the elements: the same object for all its views.")
      .def_prop_ro(
          "device", [](const PyArray& self) { return Device(self.core_buffer().device()); },
          "Where the memory is.")
      .def_prop_ro(
          "kind", [](const PyArray& self) { return kind_name(self.core_buffer().kind()); },
          "'device', 'shared' or 'host'.")
      .def("__len__",
           [](const PyArray& self) {
             if (self.layout.rank() == 0) fail<TypeError>("a 0-d array has no length");
             return self.layout.shape()[0];
           })
      .def("__repr__", [](nb::handle_t<PyArray> self) {
        const PyArray& array = *instance<PyArray>(self);
        return nb::str("{}({}, {}, device='{}', kind='{}')")
            .format(self.type().attr("__name__"), to_tuple(array.layout.shape()), array.type.numpy,
                    array.core_buffer().device().spec().c_str(),
                    kind_name(array.core_buffer().kind()));
      });
}

void bind_views(nb::class_<PyArray>& type) {
  PublicScope(type)
      .def("__getitem__", index_array, required("key"))
      .def("__iter__",
           [](nb::handle_t<PyArray> self) {
             const nb::object range = nb::builtins()["range"](nb::len(self));
             return nb::builtins()["map"](self.attr("__getitem__"), range);
           })
      .def_prop_ro(
          "T", [](const PyArray& self) { return with_layout(self, self.layout.transpose()); },
          "A view with the axes reversed.")
      .def("view", view_as, required("dtype") = nb::ellipsis(),
           "A view of the same bytes, as `dtype` if that is given.")
      .def(
          "transpose",
          [](const PyArray& self, const nb::args& axes) {
            const bool reverse = axes.empty() || (axes.size() == 1 && axes[0].is_none());
            return with_layout(self, reverse
                                         ? self.layout.transpose()
                                         : self.layout.transpose(dims_from_varargs(axes, "axes")));
          },
          nb::arg("*axes"), "A view with the axes reversed, or in the given order.")
      .def("reshape", reshape, nb::arg("*shape"), required("order") = "C",
           "A view in another shape. Raises ValueError where NumPy would copy.\n\n"
           "`order` is NumPy's: 'C', 'F' or 'A'.")
      .def("ravel", ravel, required("order") = "C",
           "The elements as a contiguous 1-d array: a view if they lie in `order`, else a copy.\n\n"
           "`order` is NumPy's: 'C', 'F', 'A' or 'K'.");
}

}  // namespace

void bind_array(nb::module_& module) {
  nb::class_<PyArray> type(
      module, "Array",
      "Typed elements in any strided layout over a buffer.\n\n"
      "`to_device`, `empty`, `zeros` and `view` make one. Indexing gives views,\n"
      "and `get` a NumPy copy. It has no arithmetic.",
      nb::type_slots(kSlots.data()), nb::is_weak_referenceable());
  PublicScope(type).def("__init__", construct, required("shape"), required("dtype"), nb::kw_only(),
                        optional("buffer"), required("offset") = 0, optional("strides"),
                        required("order") = "C", DEVFERRY_PLACEMENT_KEYWORDS,
                        "An array over `buffer`, or over new, uninitialized memory. `offset` and "
                        "`strides` count bytes.");
  bind_attributes(type);
  bind_flags(module, type);
  bind_comparison(type);
  bind_views(type);
  bind_transfers(type);
  bind_exports(type);

  module.def(
      "restore_array",
      [](nb::handle cls, nb::handle buffer, nb::handle dtype, nb::handle shape, nb::handle strides,
         nb::handle offset) {
        ElementType element = ElementType::parse(dtype);
        const Layout layout(to_dims(shape, "shape"), to_dims(strides, "strides"),
                            element.core.itemsize(), to_integer(offset, "offset"));
        return make_instance(cls, over_buffer(buffer, std::move(element), layout));
      },
      required("cls"), required("buffer"), required("dtype"), required("shape"),
      required("strides"), required("offset"));
}

}  // namespace devferry::python
