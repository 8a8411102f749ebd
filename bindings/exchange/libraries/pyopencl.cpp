#include "bindings/exchange/libraries/pyopencl.hpp"

#include <stdexcept>
#include <utility>
#include <vector>

#include "backends/opencl/exchange.hpp"
#include "bindings/common/arguments.hpp"
#include "bindings/common/foreign.hpp"
#include "bindings/exchange/exporting.hpp"
#include "runtime/device_state.hpp"
#include "runtime/exporter.hpp"
#include "runtime/memory.hpp"
#include "runtime/placing.hpp"

namespace devferry::python {
namespace {

namespace opencl = detail::opencl;

bool is_array(nb::handle object) { return is_instance_of(object, "pyopencl.array", "Array"); }
bool is_svm(nb::handle object) { return is_instance_of(object, "pyopencl", "SVMPointer"); }

bool is_buffer(nb::handle object) {
  return is_instance_of(object, "pyopencl", "Buffer") ||
         is_instance_of(object, "pyopencl._cl", "PooledBuffer");
}

void* handle_of(nb::handle object) {
  if (object.is_none()) return nullptr;
  return reinterpret_cast<void*>(to_integer(object.attr("int_ptr"), "int_ptr"));
}

nb::int_ to_python(const void* handle) { return nb::int_(reinterpret_cast<std::intptr_t>(handle)); }

/// The queue's device if there is a queue, else the context's first.
Device find_device(nb::handle queue, nb::handle context) {
  const bool has_queue = !queue.is_none();
  void* handle = handle_of(has_queue ? queue : context);
  if (handle == nullptr) fail<std::invalid_argument>("the PyOpenCL array has no context");
  return without_gil([&] {
    return has_queue ? opencl::device_of_queue(handle) : opencl::device_of_context(handle);
  });
}

/// The queue of an SVM allocation, or null if it has none. The queue is the only way to find the
/// allocation's context.
nb::object queue_of_svm(nb::handle svm) {
  const nb::object queue = find_attribute(svm, "_queue");
  return queue && !queue.is_none() ? queue : nb::object();
}

/// `owner` must keep the Python object alive. PyOpenCL's pools reuse a block once its Python object
/// is gone, even if the OpenCL object is still retained.
Buffer import_storage(nb::handle storage, const Device& device, std::shared_ptr<const void> owner) {
  if (storage.is_none()) return Buffer::from_pointer(nullptr, 0, device, std::move(owner));
  if (is_svm(storage)) {
    const nb::object queue = queue_of_svm(storage);
    if (queue && handle_of(queue.attr("context")) != opencl::native_device(device).context) {
      fail<std::invalid_argument>("the SVM memory belongs to another context than its array");
    }
    const std::int64_t nbytes = to_integer(storage.attr("size"), "the size of SVM memory");
    void* address = to_pointer(storage.attr("svm_ptr"), nbytes);
    return without_gil([&] { return opencl::import_svm(device, address, nbytes, owner); });
  }
  if (!is_buffer(storage)) {
    fail<TypeError>("the PyOpenCL array is backed by a ", class_name(storage),
                    ", which is neither a buffer nor SVM memory");
  }
  void* memory = handle_of(storage);
  return without_gil([&] { return opencl::import_memory(device, memory, owner); });
}

/// A copy of an array's list of events, which other threads may shorten once the GIL is released.
nb::object events_of(nb::handle array) {
  return checked(PySequence_Tuple(array.attr("events").ptr()));
}

/// Adds an event to a PyOpenCL array whenever its own queue is made to wait for devferry's work, so
/// that other queues that use the array wait too.
class EventRecorder final : public detail::Exporter {
 public:
  EventRecorder(nb::handle array, nb::handle queue)
      : array_(array), queue_(queue), keep_(keep_alive(queue)) {}

  void note_held_back() const override {
    const GilHeld gil;
    array_.attr("add_event")(nb::module_::import_("pyopencl").attr("enqueue_marker")(queue_));
  }

 private:
  nb::handle array_;  ///< Kept alive by the imported memory.
  nb::handle queue_;
  std::shared_ptr<const void> keep_;
};

/// Makes each use of an imported array wait for the events that the array has gained from other
/// queues since the import.
class EventFollower final : public detail::Exporter {
 public:
  EventFollower(nb::handle object, const Array& array, void* queue)
      : object_(object), memory_(array.buffer().memory()), layout_(array.layout()), queue_(queue) {}

  void check_present() const override {
    const GilHeld gil;
    const Buffer imported(memory_.lock());
    if (!imported.device().state().is_usable()) return;
    const nb::object awaited = events_of(object_);
    std::vector<void*> events;
    for (const nb::handle event : awaited) {
      const bool is_pending = to_integer(event.attr("command_execution_status"), "a status") > 0;
      if (is_pending && (queue_ == nullptr || handle_of(event.attr("command_queue")) != queue_)) {
        events.push_back(handle_of(event));
      }
    }
    if (events.empty()) return;
    without_gil([&] { opencl::order_after_events(imported, layout_, queue_, events); });
  }

 private:
  nb::handle object_;  ///< Kept alive by the imported memory.
  std::weak_ptr<detail::Memory> memory_;
  Layout layout_;
  void* queue_;  ///< Kept alive by the `EventRecorder`.
};

Imported import_cl_array(nb::handle object) {
  const nb::object queue = object.attr("queue");
  ElementType type = ElementType::of(object.attr("dtype"));
  const Layout layout(to_dims(object.attr("shape"), "shape"),
                      to_dims(object.attr("strides"), "strides"), type.core.itemsize(),
                      to_integer(object.attr("offset"), "offset"));
  const Device device = find_device(queue, object.attr("context"));
  // PyOpenCL gives an empty slice whatever offset the arithmetic yields.
  Array array(import_storage(object.attr("base_data"), device, keep_alive(object)), type.core,
              layout.size() > 0 ? layout : layout.shifted(-layout.offset()));

  const nb::object awaited = events_of(object);
  std::vector<void*> events;
  for (const nb::handle event : awaited) events.push_back(handle_of(event));
  void* native_queue = handle_of(queue);
  without_gil(
      [&] { opencl::order_with_exporter(array.buffer(), array.layout(), native_queue, events); });
  if (!queue.is_none()) {
    detail::add_exporter(array.buffer(), std::make_shared<EventRecorder>(object, queue));
  }
  detail::add_exporter(array.buffer(),
                       std::make_shared<EventFollower>(object, array, native_queue));
  return {std::move(array), std::move(type.numpy), object};
}

Device device_of_storage(nb::handle storage) {
  if (!is_svm(storage)) return find_device(nb::none(), storage.attr("context"));
  const nb::object queue = queue_of_svm(storage);
  if (!queue) {
    fail<std::invalid_argument>("PyOpenCL does not tell the context of this ", class_name(storage),
                                "; give it or its allocator a queue, or pass an Array over it");
  }
  return find_device(queue, nb::none());
}

/// The device of the ambient placement, if it is an OpenCL device. Otherwise the first OpenCL GPU,
/// or failing that the first OpenCL device.
Device default_opencl_device() {
  const Placement placement = ambient_placement();
  return without_gil([&] {
    Device implied = detail::resolve_device(placement);
    if (implied.backend() == "opencl") return implied;
    for (const Device& device : devices()) {
      if (device.backend() == "opencl" && device.state().info().is_gpu) return device;
    }
    return Device("opencl");
  });
}

nb::tuple native_device(const Device& device) {
  const opencl::NativeDevice native = without_gil([&] { return opencl::native_device(device); });
  return nb::make_tuple(to_python(native.context), to_python(native.device));
}

nb::tuple export_memory(const PyArray& self) {
  const Array array = self.core();
  const Buffer& buffer = array.buffer();
  const detail::Location start = buffer.memory()->region.start;
  if (array.device().backend() != "opencl" || (start.handle == nullptr && buffer.nbytes() > 0)) {
    fail<BufferError>("PyOpenCL cannot use '", to_string(buffer.kind()), "' memory of ",
                      array.device().spec(), "; copy it to 'device' memory of an OpenCL device");
  }
  if (buffer.readonly()) fail<BufferError>("PyOpenCL has no read-only arrays; export a copy");
  wait_for_export(array);
  return nb::make_tuple(to_python(start.handle), start.offset);
}

}  // namespace

bool is_pyopencl_memory(nb::handle object) {
  return is_array(object) || is_buffer(object) || is_svm(object);
}

Imported import_pyopencl(nb::handle object) {
  if (is_array(object)) return import_cl_array(object);
  Array bytes(import_storage(object, device_of_storage(object), keep_alive(object)));
  nb::object dtype = ElementType::of(bytes.dtype()).numpy;
  return {std::move(bytes), std::move(dtype), object};
}

std::optional<Queue> import_pyopencl_queue(nb::handle object) {
  if (!is_instance_of(object, "pyopencl", "CommandQueue")) return std::nullopt;
  void* queue = handle_of(object);
  return without_gil([&] { return opencl::queue_over(queue); });
}

void bind_pyopencl(nb::module_& module) {
  module.def("default_opencl_device", default_opencl_device);
  module.def("native_opencl_device", native_device);
  module.def("export_opencl_memory", export_memory);
}

}  // namespace devferry::python
