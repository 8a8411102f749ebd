#include "bindings/memory/functions.hpp"

#include <stdexcept>

#include "array/copying.hpp"
#include "array/creating.hpp"
#include "array/host_shortcut.hpp"
#include "bindings/common/arguments.hpp"
#include "bindings/common/public_scope.hpp"
#include "bindings/exchange/exporting.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/exchange/libraries/torch.hpp"
#include "bindings/exchange/protocols/dlpack.hpp"
#include "bindings/exchange/values.hpp"
#include "bindings/exchange/writing.hpp"
#include "devferry/copy.hpp"
#include "hostcopy/hostcopy.hpp"
#include "layout/axis_orders.hpp"
#include "runtime/device_state.hpp"

namespace devferry::python {
namespace {

// Host copies below this size keep the GIL. They take microseconds, while taking the GIL back can
// take milliseconds.
constexpr std::int64_t kMinBytesToReleaseGil = 16384;

/// Imports an array, or anything else that NumPy can convert to an array.
Imported import_anything(nb::handle x, const std::optional<ElementType>& wanted) {
  if (std::optional<Imported> imported = try_import_values(x)) return *std::move(imported);
  const nb::object values = ready_for_numpy(x);
  // Python's numbers go straight to the wanted type. The one that NumPy would guess may not hold
  // them.
  return import_array(wanted ? nb::module_::import_("numpy").attr("asarray")(values, wanted->numpy)
                             : as_ndarray(values),
                      "x");
}

nb::object to_device(nb::handle x, nb::handle dtype, nb::handle order,
                     DEVFERRY_PLACEMENT_PARAMETERS) {
  std::optional<ElementType> type;
  if (!dtype.is_none()) type = ElementType::parse(dtype);
  const Order axis_order = to_order(order, true);
  const Placement placement = to_placement(device, queue, allocator, kind);
  const ImportingFor importing(placement.queue);
  const Imported source = import_anything(x, type);
  if (!type) {
    const DType& own = source.array.dtype();
    type = {own.is_native() ? source.dtype : source.dtype.attr("newbyteorder")("="), own.native()};
  }
  const auto make = [&] {
    return devferry::to_device(source.array, type->core, axis_order, placement);
  };
  return wrap(without_gil(make), type->numpy);
}

template <detail::InitialBytes Initial>
nb::object create(nb::handle shape, nb::handle dtype, nb::handle order,
                  DEVFERRY_PLACEMENT_PARAMETERS) {
  Dims extents = to_dims(shape, "shape");
  const ElementType type = ElementType::parse(dtype, &extents);
  const Layout layout =
      Layout::compact(std::move(extents), type.core.itemsize(), to_order(order, false));
  const Placement placement = to_placement(device, queue, allocator, kind);
  const auto make = [&] { return detail::create_array(layout, type.core, Initial, placement); };
  return wrap(without_gil(make), type.numpy);
}

template <detail::InitialBytes Initial>
nb::object create_like(nb::handle x, nb::handle dtype, nb::handle order, nb::handle shape,
                       DEVFERRY_PLACEMENT_PARAMETERS) {
  const Placement placement = to_placement(device, queue, allocator, kind);
  const Imported imported = import_anything(x, std::nullopt);
  const Array& prototype = imported.array;
  Dims extents = shape.is_none() ? prototype.shape() : to_dims(shape, "shape");
  const ElementType type = dtype.is_none() ? ElementType{imported.dtype, prototype.dtype()}
                                           : ElementType::parse(dtype, &extents);
  const Layout layout = detail::compact_like(prototype.layout(), extents, type.core.itemsize(),
                                             to_order(order, true, prototype.layout()));
  // Another library's host array says nothing about the device that the caller wants.
  const bool is_placed = is_own(x) || !prototype.device().state().is_cpu();
  const Buffer* placed_like = is_placed ? &prototype.buffer() : nullptr;
  const auto make = [&] {
    return detail::create_array(layout, type.core, Initial, placement, placed_like);
  };
  return wrap(without_gil(make), type.numpy);
}

Imported import_for_dlpack(nb::handle x, DlpackImportOptions options) {
  // Import these directly: a capsule would hide a mask, and would hide the NumPy array that has to
  // be watched for resizing.
  if (is_own(x) || PyArray_Check(x.ptr())) return import_array(x, "x");
  if (is_tensor(x)) return options.may_copy ? import_tensor_values(x) : import_tensor(x);
  return import_dlpack(x, options);
}

nb::object from_dlpack(nb::handle x, nb::handle device, nb::handle copy) {
  const std::optional<Device> target = to_device_argument(device);
  const std::optional<bool> copies = to_optional_bool(copy);
  const bool to_host = target && target->state().is_cpu();
  const Imported source = import_for_dlpack(x, {copies != false, to_host});
  const Array& array = source.array;
  if (copies != true) {
    if (!target || *target == array.device()) return to_view(x, source);
    if (to_host && array.buffer().host_accessible()) {
      const nb::object host = export_ndarray(to_view(x, source), nb::none(), nb::none());
      return to_view(host, import_array(host, "x"));
    }
  }
  if (copies == false) {
    fail<BufferError>("from_dlpack: memory of ", array.device().spec(), " reaches ", target->spec(),
                      " only as a copy, which copy=False forbids");
  }
  const Placement placement = to_placement(device, nb::none(), nb::none(), nb::none());
  return wrap(without_gil([&] { return array.copy(Order::Keep, placement); }), source.dtype);
}

/// Copies between `host`, which stays alive for as long as the copy needs, and a raw address.
void copy_at_pointer(nb::handle ptr, const Buffer& host, bool to_host, nb::handle device,
                     nb::handle queue) {
  const Buffer raw = Buffer::from_pointer(to_pointer(ptr, host.nbytes()), host.nbytes(),
                                          to_required_device(device));
  copy_arrays(Array(to_host ? host : raw), Array(to_host ? raw : host), to_queue(queue));
}

/// One side of a copy that may take the host shortcut.
struct HostOperand {
  std::optional<detail::HostView> view;
  nb::object tensor_storage;
  const Buffer* own_buffer = nullptr;

  /// Sets `view` if `object` is on `cpu` and is a NumPy array of plain numbers, a PyTorch tensor or
  /// a devferry `Array`.
  HostOperand(nb::handle object, bool for_writing) {
    if (PyArray_CheckExact(object.ptr())) {
      auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
      const DType* dtype = plain_number_type(reinterpret_cast<PyObject*>(PyArray_DESCR(array)));
      if (dtype == nullptr || (for_writing && !PyArray_ISWRITEABLE(array))) return;
      const auto rank = static_cast<std::size_t>(PyArray_NDIM(array));
      view = {static_cast<std::byte*>(PyArray_DATA(array)),
              {PyArray_DIMS(array), rank},
              {PyArray_STRIDES(array), rank},
              dtype};
    } else if (const PyArray* array = instance<PyArray>(object)) {
      own_buffer = &nb::inst_ptr<PyBuffer>(array->buffer)->usable();
      const detail::Memory& memory = *own_buffer->memory();
      if (!memory.device.state().is_cpu() || memory.region.sharers) return;
      if (for_writing && memory.readonly) return;
      if (for_writing) detail::check_writable(*own_buffer);
      view = {memory.region.start.address + array->layout.offset(), array->layout.shape(),
              array->layout.strides(), &array->type.core};
    } else if (is_tensor(object)) {
      view = as_host_tensor(object, for_writing, tensor_storage);
    }
  }
};

bool try_host_shortcut(nb::handle dst, nb::handle src, Casting casting) {
  const HostOperand to(dst, true);
  if (!to.view) return false;
  const HostOperand from(src, false);
  if (!from.view) return false;
  const std::optional<detail::CopyPlan> plan =
      detail::plan_host_shortcut(*to.view, *from.view, casting);
  if (!plan) return false;
  const auto run = [&] { detail::hostcopy::run(*plan, to.view->first, from.view->first); };
  plan->bytes() < kMinBytesToReleaseGil ? run() : without_gil(run);
  if (to.tensor_storage) bump_version(dst);
  if (to.own_buffer != nullptr) detail::note_write(*to.own_buffer);
  return true;
}

}  // namespace

void copy_arrays(const Array& dst, const Array& src, const std::optional<Queue>& queue,
                 Casting casting) {
  const bool keeps_gil = dst.layout().nbytes() < kMinBytesToReleaseGil && !queue &&
                         dst.device().state().is_cpu() && src.device().state().is_cpu() &&
                         detail::is_ready(dst, detail::Mode::Write) &&
                         detail::is_ready(src, detail::Mode::Read);
  const auto run = [&] { copy(dst, src, casting, queue); };
  write_to(dst.buffer(), [&] { keeps_gil ? run() : without_gil(run); });
}

void bind_functions(nb::module_& module) {
  PublicScope scope(module);
  scope.def(
      "to_device", to_device, required("x"), nb::kw_only(), optional("dtype"),
      required("order") = "K", DEVFERRY_PLACEMENT_KEYWORDS,
      "A new `Array` with a copy of `x`: an array on any device, a list or a number.\n\n"
      "It is compact and in native byte order, with its axes in the same order in memory.\n"
      "`dtype` converts the values, as `Array.astype` does. `order` may be 'C' or 'F' instead.\n"
      "The keywords place it, as those of `using` do. With `queue=` the copy goes in that queue.");
  using enum detail::InitialBytes;
  scope.def("empty", create<Uninitialized>, required("shape"), optional("dtype"),
            required("order") = "C", nb::kw_only(), DEVFERRY_PLACEMENT_KEYWORDS,
            "A new, uninitialized array, by default of float64. `order` is 'C' or 'F'.");
  scope.def("zeros", create<Zeros>, required("shape"), optional("dtype"), required("order") = "C",
            nb::kw_only(), DEVFERRY_PLACEMENT_KEYWORDS,
            "A new array with every byte zero, by default of float64. `order` is 'C' or 'F'.");
  scope.def(
      "empty_like", create_like<Uninitialized>, required("x"), optional("dtype"),
      required("order") = "K", nb::kw_only(), optional("shape"), DEVFERRY_PLACEMENT_KEYWORDS,
      "A new, uninitialized array with the shape, dtype and order of axes of `x`.\n\n"
      "Unless the keywords say otherwise, it has the device and kind of `x`. If `x` is another\n"
      "library's host array, it is placed as `empty` places it.");
  scope.def("zeros_like", create_like<Zeros>, required("x"), optional("dtype"),
            required("order") = "K", nb::kw_only(), optional("shape"), DEVFERRY_PLACEMENT_KEYWORDS,
            "Like `empty_like`, with every byte zero.");
  scope.def(
      "view", [](nb::handle x) { return to_view(x, import_array(x, "x")); }, required("x"),
      "An array over the memory of `x`, which it keeps alive. Never copies.");
  scope.def(
      "from_dlpack", from_dlpack, required("x"), nb::kw_only(), optional("device"),
      optional("copy"),
      "An array over what `x` exports by DLPack, on `device` if that is given.\n\n"
      "It is a copy with `copy=True`, and by default where it has to be. `copy=False` raises\n"
      "BufferError instead.");
  scope.def(
      "copy",
      [](nb::handle dst, nb::handle src, nb::handle casting, nb::handle queue) {
        const Casting rule = to_casting(casting);
        if (queue.is_none() && try_host_shortcut(dst, src, rule)) return;
        const std::optional<Queue> core_queue = to_queue(queue);
        const ImportingFor importing(core_queue);
        // Import the source first, because converting it runs its own code, which may move the
        // destination's memory.
        const Array source = import_values(src, "src").array;
        copy_arrays(import_array(dst, "dst").array, source, core_queue, rule);
      },
      required("dst"), required("src"), nb::kw_only(), casting_keyword(), optional("queue"),
      "NumPy's `dst[...] = src`, between any two devices and layouts.\n\n"
      "Each is anything that `view` accepts, and `src` may also be anything with `__array__`.\n"
      "It broadcasts, and allows overlap. With `queue=` it goes in that queue.\n\n"
      "`casting` is NumPy's: 'no', 'equiv', 'safe', 'same_kind' or 'unsafe'. The last three\n"
      "convert between number types as part of the copy. A refused cast raises TypeError.");
  scope.def(
      "explain",
      [](nb::handle dst, nb::handle src, nb::handle casting) {
        return nb::str(explain(import_array(dst, "dst").array, import_values(src, "src").array,
                               to_casting(casting))
                           .c_str());
      },
      required("dst"), required("src"), nb::kw_only(), casting_keyword(),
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
        copy_at_pointer(ptr, import_value_bytes(data, "data"), false, device, queue);
      },
      required("data"), required("ptr"), nb::kw_only(), required("device"), optional("queue"),
      "Write `data` to a raw address on `device`.");
  module.def(
      "view_values", [](nb::handle x) { return to_view(x, import_values(x, "x")); },
      nb::arg().none());
  module.def("ready_for_numpy", ready_for_numpy);
  module.def("is_all_readable", is_all_readable);
}

}  // namespace devferry::python
