#include <array>
#include <stdexcept>

#include "array/copying.hpp"
#include "bindings/common/arguments.hpp"
#include "bindings/common/objects.hpp"
#include "bindings/common/package.hpp"
#include "bindings/common/public_scope.hpp"
#include "bindings/exchange/exporting.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/exchange/libraries/pyopencl.hpp"
#include "bindings/exchange/libraries/torch.hpp"
#include "bindings/exchange/values.hpp"
#include "bindings/memory/functions.hpp"
#include "bindings/memory/indexing.hpp"
#include "layout/casting.hpp"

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
  ElementType other = ElementType::parse(dtype);
  Layout layout = self.layout.reinterpret(other.core.itemsize());
  return {self.buffer, std::move(other), std::move(layout)};
}

/// Converts the arguments of a method that takes either one sequence or separate integers.
Dims dims_from_varargs(const nb::args& arguments, const char* what) {
  return to_dims(arguments.size() == 1 ? arguments[0] : nb::handle(arguments), what);
}

/// Whether NumPy should cast `value`. Anything that can be on a device is never cast, so its type
/// must already match.
bool is_host_value(nb::handle value) {
  return PyArray_Check(value.ptr()) || PyArray_IsAnyScalar(value.ptr()) ||
         !(is_tensor(value) || nb::hasattr(value, "__dlpack__") ||
           nb::hasattr(value, "__cuda_array_interface__") || nb::hasattr(value, kSyclInterface) ||
           is_pyopencl_memory(value));
}

/// The array to copy from in order to assign `value` to elements of `type`.
Array assignment_source(nb::handle value, const ElementType& type) {
  if (!is_host_value(value) || is_ndarray_of(value, type)) {
    return import_values(value, "the value").array;
  }
  return import_array(cast_for_assignment(ready_for_numpy(value), type), "the value").array;
}

/// Whether to convert `value` inside the copy, in place of NumPy's cast to a temporary.
bool converts_in_copy(nb::handle value, const ElementType& type) {
  // A smaller temporary stays in the cache, and costs less than looking at the values does.
  constexpr std::int64_t kMinElements = 1 << 16;
  if (!PyArray_Check(value.ptr())) return false;
  auto* array = reinterpret_cast<PyArrayObject*>(value.ptr());
  PyArray_Descr* dtype = PyArray_DESCR(array);
  if (PyArray_SIZE(array) < kMinElements || PyDataType_REFCHK(dtype) ||
      PyArray_ITEMSIZE(array) == 0) {
    return false;
  }
  const DType source = ElementType::of(nb::handle(reinterpret_cast<PyObject*>(dtype))).core;
  return detail::find_conversion(type.core, source, Casting::Unsafe) &&
         nb::cast<bool>(package().casts_quietly(ready_for_numpy(value), type.numpy));
}

void assign(const PyArray& self, nb::handle value, nb::handle queue) {
  const std::optional<Queue> core_queue = to_queue(queue);
  const ImportingFor importing(core_queue);
  // With a queue the cast is made now, so the caller may change `value` as soon as this returns.
  const bool converts = !core_queue && converts_in_copy(value, self.type);
  const Array source =
      converts ? import_values(value, "the value").array : assignment_source(value, self.type);
  copy_arrays(self.core(), source, core_queue, converts ? Casting::Unsafe : Casting::Equiv);
}

void fill_with(const PyArray& self, nb::handle value) {
  const Array source = assignment_source(value, self.type);
  if (source.layout().size() != 1) {
    fail<std::invalid_argument>("fill takes one value, not shape ", source.shape(), "; use set");
  }
  copy_arrays(self.core(), source, std::nullopt);
}

nb::object get(const PyArray& self, nb::handle out, nb::handle queue) {
  const Array source = self.core();
  const std::optional<Queue> core_queue = to_queue(queue);
  if (out.is_none()) {
    nb::object fresh = new_ndarray(source.shape(), self.type.numpy);
    const Array target = import_array(fresh, "out").array;
    without_gil([&] { detail::initialize(target, source, core_queue); });
    return fresh;
  }
  const ImportingFor importing(core_queue);
  const Array target = import_array(out, "out").array;
  if (target.shape() != source.shape()) {
    fail<std::invalid_argument>("get: out has shape ", target.shape(), ", but the array has shape ",
                                source.shape());
  }
  copy_arrays(target, source, core_queue);
  return nb::borrow(out);
}

nb::object item(const PyArray& self) {
  if (self.layout.size() != 1) {
    fail<std::invalid_argument>(
        "only an array of one element has a single value, not one of shape ", self.layout.shape());
  }
  return get(self, nb::none(), nb::none()).attr("item")();
}

/// Rejects comparison with a number. Comparing by identity would silently give False where NumPy
/// users expect values to be compared.
nb::object refuse_comparison(const PyArray& /*self*/, nb::handle other) {
  if (PyNumber_Check(other.ptr()) != 0 && instance<PyArray>(other) == nullptr) {
    fail<TypeError>("an Array does not compare values; compare its .get() or .item()");
  }
  return nb::not_implemented();
}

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
      .def("__eq__", refuse_comparison, required("other"))
      // Without these, Python would parse the exported bytes as text.
      .def("__int__", [](const PyArray& self) { return nb::int_(item(self)); })
      .def("__float__", [](const PyArray& self) { return nb::float_(item(self)); })
      .def("__bool__", [](const PyArray& self) { return nb::bool_(item(self)); })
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
      .def("view", view_as, required("dtype"), "A view of the same bytes as another type.");
  type.def(
          "transpose",
          [](const PyArray& self, const nb::args& axes) {
            const bool reverse = axes.empty() || (axes.size() == 1 && axes[0].is_none());
            return with_layout(self, reverse
                                         ? self.layout.transpose()
                                         : self.layout.transpose(dims_from_varargs(axes, "axes")));
          },
          nb::sig("def transpose(self, *axes)"),
          "A view with the axes reversed, or in the given order.")
      .def(
          "reshape",
          [](const PyArray& self, const nb::args& shape) {
            return with_layout(self, self.layout.reshape(dims_from_varargs(shape, "shape")));
          },
          nb::sig("def reshape(self, *shape)"),
          "A view in another shape. Raises ValueError where NumPy would copy.");
}

void bind_transfers(nb::class_<PyArray>& type) {
  PublicScope(type)
      .def(
          "__setitem__",
          [](const PyArray& self, nb::handle key, nb::handle value) {
            assign(index_array(self, key), value, nb::none());
          },
          required("key"), required("value"))
      .def("set", assign, required("x"), nb::kw_only(), optional("queue"),
           "`self[...] = x`. Host values are cast as NumPy's assignment casts them.")
      .def("fill", fill_with, required("v"), "Set every element.")
      .def("get", get, optional("out"), nb::kw_only(), optional("queue"),
           "Copy into `out`, which may be strided, and return it; or into a new NumPy array.")
      .def(
          "copy",
          [](const PyArray& self, nb::handle order, DEVFERRY_PLACEMENT_PARAMETERS) {
            const Order axis_order = to_order(order, true);
            const Placement placement = to_placement(device, queue, allocator, kind);
            const Array source = self.core();
            return wrap(without_gil([&] { return source.copy(axis_order, placement); }),
                        self.type.numpy);
          },
          required("order") = "K", nb::kw_only(), DEVFERRY_PLACEMENT_KEYWORDS,
          "A compact copy, on the same device and of the same kind unless the arguments say "
          "otherwise.")
      .def(
          "astype",
          [](const PyArray& self, nb::handle dtype, nb::handle order,
             DEVFERRY_PLACEMENT_PARAMETERS) {
            const ElementType to = ElementType::parse(dtype);
            const Order axis_order = to_order(order, true);
            const Placement placement = to_placement(device, queue, allocator, kind);
            const Array source = self.core();
            return wrap(without_gil([&] { return source.astype(to.core, axis_order, placement); }),
                        to.numpy);
          },
          required("dtype"), nb::kw_only(), required("order") = "K", DEVFERRY_PLACEMENT_KEYWORDS,
          "Like `copy`, with the values converted to `dtype`. Always a new array.\n\n"
          "It casts unsafely, as NumPy's does. A float saturates to an integer's range, and NaN\n"
          "gives 0.")
      .def("item", item, "The only element, as a Python value.");
  type.attr("copy_to_host") = type.attr("get");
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
