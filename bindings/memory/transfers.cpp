#include <stdexcept>

#include "array/copying.hpp"
#include "bindings/common/arguments.hpp"
#include "bindings/common/package.hpp"
#include "bindings/common/public_scope.hpp"
#include "bindings/common/transfer_queue.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/exchange/libraries/pyopencl.hpp"
#include "bindings/exchange/libraries/torch.hpp"
#include "bindings/exchange/protocols/dlpack.hpp"
#include "bindings/exchange/protocols/sycl.hpp"
#include "bindings/exchange/values.hpp"
#include "bindings/memory/array_parts.hpp"
#include "bindings/memory/functions.hpp"
#include "bindings/memory/indexing.hpp"
#include "layout/axis_orders.hpp"
#include "layout/casting.hpp"

namespace devferry::python {
namespace {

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

/// `other` in the shape of `array`. As in Numba, the two may differ in axes of extent 1.
Array fitted_to(const Array& array, Array other, const char* operation, const char* what) {
  if (other.shape() == array.shape()) return other;
  std::optional<Layout> layout = detail::with_unit_axes_of(other.layout(), array.shape());
  if (!layout) {
    fail<std::invalid_argument>(operation, ": ", what, " has shape ", other.shape(),
                                ", but the array has shape ", array.shape());
  }
  return other.with(*std::move(layout));
}

nb::object get_new(const PyArray& self, const TransferQueue& transfer) {
  const Array source = self.core();
  nb::object fresh = new_ndarray(source.shape(), self.type.numpy);
  const Array target = import_array(fresh, "out").array;
  without_gil([&] { detail::initialize(target, source, transfer.get()); });
  transfer.finish_with(target.buffer());
  return fresh;
}

nb::object get(const PyArray& self, nb::handle out, nb::handle queue) {
  const TransferQueue transfer(nb::none(), queue);
  if (out.is_none()) return get_new(self, transfer);
  const Array source = self.core();
  const ImportingFor importing(transfer.get());
  const Array target = import_array(out, "out").array;
  if (target.shape() != source.shape()) {
    fail<std::invalid_argument>("get: out has shape ", target.shape(), ", but the array has shape ",
                                source.shape());
  }
  copy_arrays(target, source, transfer.get());
  return nb::borrow(out);
}

nb::object copy_to_host(const PyArray& self, nb::handle out, nb::handle stream, nb::handle ary,
                        nb::handle queue) {
  const nb::handle destination = out_or_ary(out, ary);
  const TransferQueue transfer(stream, queue);
  if (destination.is_none()) return get_new(self, transfer);
  const char* what = ary.is_none() ? "out" : "ary";
  const Array source = self.core();
  const ImportingFor importing(transfer.get());
  const Array target =
      fitted_to(source, import_array(destination, what).array, "copy_to_host", what);
  copy_arrays(target, source, transfer.get());
  transfer.finish_with(target.buffer());
  return nb::borrow(destination);
}

void copy_to_device(const PyArray& self, nb::handle ary, nb::handle stream, nb::handle queue) {
  const TransferQueue transfer(stream, queue);
  const ImportingFor importing(transfer.get());
  const Array source = import_values(ary, "ary").array;
  const Array target = self.core();
  copy_arrays(target, fitted_to(target, source, "copy_to_device", "ary"), transfer.get());
  transfer.finish_with(source.buffer());
}

nb::object item(const PyArray& self) {
  if (self.layout.size() != 1) {
    fail<std::invalid_argument>(
        "only an array of one element has a single value, not one of shape ", self.layout.shape());
  }
  return get(self, nb::none(), nb::none()).attr("item")();
}

}  // namespace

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
      .def("copy_to_host", copy_to_host, optional("out"), optional("stream"), nb::kw_only(),
           optional("ary"), optional("queue"),
           "Like `get`. `ary` and `stream` are Numba's names for `out` and `queue`.\n\n"
           "With `stream`, a copy to ordinary host memory is complete on return.")
      .def("copy_to_device", copy_to_device, required("ary"), optional("stream"), nb::kw_only(),
           optional("queue"),
           "Copy from `ary`, which has the same shape and dtype. `set` also broadcasts and "
           "casts.\n\n"
           "`stream` is Numba's name for `queue`. With it, a copy from ordinary host memory is\n"
           "complete on return.")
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
      .def("item", item, "The only element, as a Python value.")
      // Without these, Python would parse the exported bytes as text.
      .def("__int__", [](const PyArray& self) { return nb::int_(item(self)); })
      .def("__float__", [](const PyArray& self) { return nb::float_(item(self)); })
      .def("__bool__", [](const PyArray& self) { return nb::bool_(item(self)); });
}

}  // namespace devferry::python
