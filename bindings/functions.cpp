#include "functions.hpp"

#include <stdexcept>

#include "arguments.hpp"
#include "array/host_shortcut.hpp"
#include "devferry/copy.hpp"
#include "dlpack.hpp"
#include "hostcopy/hostcopy.hpp"
#include "importing.hpp"
#include "public_scope.hpp"
#include "runtime/device_state.hpp"
#include "runtime/ordering.hpp"

namespace devferry::python {
namespace {

// A host copy this small takes microseconds, and winning the GIL back can take milliseconds.
constexpr std::int64_t kReleaseGilFrom = 16384;

/// Like `view`, but a copy will do.
Imported import_values(nb::handle x) {
  try {
    std::optional<Imported> imported = try_import(x);
    return imported ? *std::move(imported) : import_array(as_ndarray(x), "x");
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_BufferError) || !nb::hasattr(x, "__dlpack__")) throw;
  }
  return import_dlpack(x, true);
}

nb::object to_device(nb::handle x, DEVFERRY_PLACEMENT_PARAMETERS) {
  const Placement placement = to_placement(device, queue, allocator, kind);
  const Imported source = import_values(x);
  const bool native = source.array.dtype().is_native();
  return wrap(without_gil([&] { return devferry::to_device(source.array, placement); }),
              native ? source.dtype : source.dtype.attr("newbyteorder")("="));
}

template <Array (*Create)(Dims, DType, const Placement&)>
nb::object create(nb::handle shape, nb::handle dtype, DEVFERRY_PLACEMENT_PARAMETERS) {
  Dims extents = to_dims(shape, "shape");
  const ElementType type = ElementType::parse(dtype, &extents);
  const Placement placement = to_placement(device, queue, allocator, kind);
  return wrap(without_gil([&] { return Create(extents, type.core, placement); }), type.numpy);
}

nb::object from_dlpack(nb::handle x) {
  const bool is_own = instance<PyArray>(x) != nullptr || instance<PyBuffer>(x) != nullptr;
  return to_view(x, is_own ? import_array(x, "x") : import_dlpack(x, true));
}

/// Copies between `host`, which stays alive for as long as the copy needs, and a raw address.
void copy_at_pointer(nb::handle ptr, const Buffer& host, bool to_host, nb::handle device,
                     nb::handle queue) {
  const Buffer raw = Buffer::from_pointer(to_pointer(ptr, host.nbytes()), host.nbytes(),
                                          to_required_device(device));
  copy_arrays(Array(to_host ? host : raw), Array(to_host ? raw : host), to_queue(queue));
}

/// `object` if it is a NumPy array of plain numbers, or one of ours on `cpu`.
std::optional<detail::HostView> as_host_view(nb::handle object, bool for_writing) {
  if (PyArray_CheckExact(object.ptr())) {
    auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
    const DType* dtype = plain_number_type(reinterpret_cast<PyObject*>(PyArray_DESCR(array)));
    if (dtype == nullptr || (for_writing && !PyArray_ISWRITEABLE(array))) return std::nullopt;
    const auto rank = static_cast<std::size_t>(PyArray_NDIM(array));
    return detail::HostView{static_cast<std::byte*>(PyArray_DATA(array)),
                            {PyArray_DIMS(array), rank},
                            {PyArray_STRIDES(array), rank},
                            dtype};
  }
  const PyArray* array = instance<PyArray>(object);
  if (array == nullptr) return std::nullopt;
  const detail::Memory& memory = *array->core_buffer().memory();
  if (!memory.device.state().is_cpu() || (for_writing && memory.readonly)) return std::nullopt;
  return detail::HostView{memory.region.start.address + array->layout.offset(),
                          array->layout.shape(), array->layout.strides(), &array->type.core};
}

bool try_host_shortcut(nb::handle dst, nb::handle src) {
  const std::optional<detail::HostView> to = as_host_view(dst, true);
  const std::optional<detail::HostView> from = to ? as_host_view(src, false) : std::nullopt;
  if (!from) return false;
  const std::optional<detail::CopyPlan> plan = detail::plan_host_shortcut(*to, *from);
  if (!plan) return false;
  const auto run = [&] { detail::hostcopy::run(*plan, to->first, from->first); };
  plan->bytes() < kReleaseGilFrom ? run() : without_gil(run);
  return true;
}

}  // namespace

void copy_arrays(const Array& dst, const Array& src, const std::optional<Queue>& queue) {
  if (dst.layout().nbytes() < kReleaseGilFrom && !queue && dst.device().state().is_cpu() &&
      src.device().state().is_cpu() && detail::nothing_pending()) {
    copy(dst, src);
  } else {
    without_gil([&] { copy(dst, src, queue); });
  }
}

void bind_functions(nb::module_& module) {
  PublicScope scope(module);
  scope.def(
      "to_device", to_device, required("x"), nb::kw_only(), DEVFERRY_PLACEMENT_KEYWORDS,
      "A new `Array` with a copy of `x`: an array on any device, a list or a number.\n\n"
      "It is compact and in native byte order, with its axes in the same order in memory.\n"
      "The keywords place it, as those of `using` do. With `queue=` the copy is only enqueued.");
  scope.def("empty", create<Array::empty>, required("shape"), optional("dtype"), nb::kw_only(),
            DEVFERRY_PLACEMENT_KEYWORDS,
            "A new, uninitialized array in C order, by default of float64.");
  scope.def("zeros", create<Array::zeros>, required("shape"), optional("dtype"), nb::kw_only(),
            DEVFERRY_PLACEMENT_KEYWORDS,
            "A new array in C order with every byte zero, by default of float64.");
  scope.def(
      "view", [](nb::handle x) { return to_view(x, import_array(x, "x")); }, required("x"),
      "An array over the memory of `x`, which it keeps alive. Never copies.");
  scope.def("from_dlpack", from_dlpack, required("x"), "An array over what `x` exports by DLPack.");
  scope.def(
      "copy",
      [](nb::handle dst, nb::handle src, nb::handle queue) {
        if (queue.is_none() && try_host_shortcut(dst, src)) return;
        copy_arrays(import_array(dst, "dst").array, import_array(src, "src").array,
                    to_queue(queue));
      },
      required("dst"), required("src"), nb::kw_only(), optional("queue"),
      "NumPy's `dst[...] = src`, between any two devices and layouts.\n\n"
      "Each is anything that `view` accepts. It broadcasts, and allows overlap, but never casts.\n"
      "With `queue=` the copy is only enqueued.");
  scope.def(
      "explain",
      [](nb::handle dst, nb::handle src) {
        return nb::str(
            explain(import_array(dst, "dst").array, import_array(src, "src").array).c_str());
      },
      required("dst"), required("src"),
      "What `copy(dst, src)` would do: the route, the merged axes, the bytes moved and staged.");
  scope.def(
      "copy_ptr_to_host",
      [](nb::handle ptr, nb::handle out, nb::handle device, nb::handle queue) {
        copy_at_pointer(ptr, import_bytes(out, "out"), true, device, queue);
      },
      required("ptr"), required("out"), nb::kw_only(), required("device"), optional("queue"),
      "Fill `out` from a raw address on `device`.");
  scope.def(
      "copy_host_to_ptr",
      [](nb::handle data, nb::handle ptr, nb::handle device, nb::handle queue) {
        copy_at_pointer(ptr, import_bytes(data, "data"), false, device, queue);
      },
      required("data"), required("ptr"), nb::kw_only(), required("device"), optional("queue"),
      "Write `data` to a raw address on `device`.");
}

}  // namespace devferry::python
