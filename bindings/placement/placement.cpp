#include <algorithm>
#include <utility>

#include "bindings/common/arguments.hpp"
#include "bindings/common/objects.hpp"
#include "bindings/common/public_scope.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/exchange/libraries/pyopencl.hpp"
#include "bindings/exchange/libraries/resizable.hpp"
#include "bindings/exchange/protocols/cuda.hpp"
#include "bindings/exchange/protocols/sycl.hpp"
#include "devferry/error.hpp"
#include "devferry/pool.hpp"
#include "runtime/device_state.hpp"
#include "runtime/interruption.hpp"
#include "runtime/placing.hpp"
#include "runtime/queue_state.hpp"

namespace devferry::python {
namespace {

/// Releases the GIL while it destroys the `Queue`, because dropping the last handle waits for the
/// queue's work.
struct PyQueue {
  explicit PyQueue(Queue queue) : queue(std::move(queue)) {}
  ~PyQueue() {
    without_gil([this] { queue.reset(); });
  }
  PyQueue(const PyQueue&) = delete;
  PyQueue& operator=(const PyQueue&) = delete;

  std::optional<Queue> queue;
};

struct PyPool {
  std::shared_ptr<Pool> pool;
};

/// What `using` stores in its context variable.
struct PyPlacement {
  std::shared_ptr<const Placement> placement;
};

PyObject* ambient_variable = nullptr;

class CallableAllocator final : public Allocator {
 public:
  explicit CallableAllocator(nb::handle callable)
      : callable_(callable), keep_(keep_alive(callable)) {}

  Buffer allocate(std::int64_t nbytes) override {
    const GilHeld gil;
    // Request at least one byte, because an empty block from PyOpenCL's or dpctl's allocators would
    // not reveal its device.
    const nb::object block = callable_(std::max<std::int64_t>(nbytes, 1));
    const Imported imported = import_array(block, "the allocator's result");
    watch_for_resizing(block, imported);
    return contiguous_part(imported.array, "the allocator's result");
  }

 private:
  nb::handle callable_;
  std::shared_ptr<const void> keep_;
};

std::shared_ptr<Allocator> to_allocator(nb::handle value) {
  if (value.is_none()) return nullptr;
  // Compare the exact type, because a subclass of `Pool` may override `__call__`.
  if (value.type().is(nb::type<PyPool>())) return instance<PyPool>(value)->pool;
  if (PyCallable_Check(value.ptr()) == 0) {
    fail<TypeError>("allocator must be callable, not ", class_name(value));
  }
  return std::make_shared<CallableAllocator>(value);
}

std::optional<Queue> read_queue(nb::handle value, const char* complaint) {
  if (value.is_none()) return std::nullopt;
  if (const PyQueue* own = instance<PyQueue>(value)) return own->queue;
  if (std::optional<Queue> foreign = import_cuda_stream(value)) return foreign;
  if (std::optional<Queue> foreign = import_pyopencl_queue(value)) return foreign;
  if (std::optional<Queue> foreign = import_sycl_queue(value)) return foreign;
  fail<TypeError>(complaint, "a Queue, a PyOpenCL or dpctl queue, or have __cuda_stream__, not ",
                  class_name(value));
}

/// Converts the keywords to one level of a placement, without the ambient placement as a fallback.
Placement to_level(DEVFERRY_PLACEMENT_PARAMETERS) {
  Placement level{to_device_argument(device), to_queue(queue), to_allocator(allocator)};
  if (!kind.is_none()) level.kind = parse_memory_kind(to_text(kind, "kind"));
  detail::check_level(level);
  return level;
}

Device device_or_default(nb::handle device) {
  const Placement placement = to_placement(device, nb::none(), nb::none(), nb::none());
  return without_gil([&] { return detail::resolve_device(placement); });
}

nb::str to_python(std::string_view text) {
  return nb::steal<nb::str>(
      checked(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace")).release());
}

void bind_device(nb::module_& module) {
  nb::class_<Device> type(module, "Device", "A place where memory lives and work runs.");
  PublicScope(type)
      .def(
          "__init__",
          [](Device* self, nb::handle spec) { new (self) Device(to_required_device(spec)); },
          required("spec"), "The device for a spec such as 'cpu', 'cuda' or 'opencl:1'.")
      .def_prop_ro(
          "backend", [](const Device& self) { return to_python(self.backend()); },
          "'cpu', 'cuda', 'opencl' or 'sycl'.")
      .def_prop_ro(
          "name", [](const Device& self) { return to_python(self.name()); },
          "What its driver calls it.")
      .def_prop_ro(
          "kinds",
          [](const Device& self) {
            nb::list kinds;
            for (const MemoryKind kind : self.kinds()) kinds.append(kind_name(kind));
            return nb::tuple(kinds);
          },
          "The kinds of memory that it has, among 'device', 'shared' and 'host'.")
      .def(
          "trim", [](const Device& self) { without_gil([&] { self.trim(); }); },
          "Return to the driver the memory that this device keeps for reuse.")
      .def(
          "__eq__",
          [](const Device& self, nb::handle other) -> nb::object {
            const Device* device = instance<Device>(other);
            return device != nullptr ? nb::cast(self == *device) : nb::not_implemented();
          },
          required("other"))
      .def("__str__", [](const Device& self) { return to_python(self.spec()); })
      .def("__repr__",
           [](const Device& self) { return to_python(concat("Device('", self.spec(), "')")); })
      .def("__hash__", [](const Device& self) { return nb::hash(to_python(self.spec())); })
      .def("__reduce__", [](const Device& self) {
        return nb::make_tuple(nb::type<Device>(), nb::make_tuple(to_python(self.spec())));
      });

  PublicScope(module).def(
      "devices",
      [] {
        nb::list found;
        for (const Device& device : without_gil(devices)) found.append(device);
        return found;
      },
      "Every usable device, `cpu` first.");
  module.def("is_gpu", [](const Device& device) { return device.state().info().is_gpu; });
}

void bind_queue(nb::module_& module) {
  PublicScope(nb::class_<Event>(module, "Event", "A point in a queue, as `Queue.record` gives it."))
      .def("__init__", [](Event*) { fail<TypeError>("an Event comes from queue.record()"); })
      .def("__repr__",
           [](const Event& self) {
             return self.done() ? "<devferry event, done>" : "<devferry event, pending>";
           })
      .def_prop_ro(
          "done", [](const Event& self) { return self.done(); },
          "Whether everything before it has ended. Does not block.")
      .def(
          "synchronize", [](const Event& self) { without_gil([&] { self.synchronize(); }); },
          "Wait until it is done, and raise if earlier work failed.");

  PublicScope(nb::class_<PyQueue>(module, "Queue",
                                  "Runs work in order, while the caller goes on.\n\n"
                                  "A call that is given one as `queue=` enqueues its work, and "
                                  "seldom waits.\nIts host results are valid after `synchronize`."))
      .def(
          "__init__",
          [](PyQueue* self, nb::handle device) {
            const Device target = device_or_default(device);
            new (self) PyQueue(without_gil([&] { return Queue(target); }));
          },
          optional("device"), "A new queue, by default on the default device.")
      .def_prop_ro(
          "device", [](const PyQueue& self) { return Device(self.queue->device()); },
          "Where its work runs.")
      .def_prop_ro(
          "__cuda_stream__", [](const PyQueue& self) { return export_cuda_stream(*self.queue); },
          "On `cuda` only.")
      .def(
          "record",
          [](const PyQueue& self) { return without_gil([&] { return self.queue->record(); }); },
          "An event for the work enqueued so far.")
      .def(
          "wait",
          [](const PyQueue& self, nb::handle event) {
            const Event* awaited = instance<Event>(event);
            if (awaited == nullptr)
              fail<TypeError>("wait takes an Event, as from queue.record(), not ",
                              class_name(event));
            without_gil([&] { self.queue->wait(*awaited); });
          },
          required("event"), "Hold later work back until `event`, which may be any device's.")
      .def(
          "synchronize",
          [](const PyQueue& self) { without_gil([&] { self.queue->synchronize(); }); },
          "Wait for all enqueued work, and raise the first failure since the last call.")
      .def("__repr__", [](const PyQueue& self) {
        return to_python(concat("Queue('", self.queue->device().spec(), "')"));
      });
}

void bind_pool(nb::module_& module) {
  PublicScope(
      nb::class_<PyPool>(module, "Pool", "Keeps freed blocks for reuse. Pass it as `allocator=`."))
      .def(
          "__init__",
          [](PyPool* self, nb::handle device, nb::handle kind, nb::handle limit,
             nb::handle shareable) {
            if (!PyBool_Check(shareable.ptr())) {
              fail<TypeError>("shareable must be True or False, not ", printed(shareable));
            }
            PoolOptions options{parse_memory_kind(to_text(kind, "kind"))};
            if (!limit.is_none()) options.limit = to_integer(limit, "limit");
            options.shareable = shareable.is(Py_True);
            new (self) PyPool{std::make_shared<Pool>(device_or_default(device), options)};
          },
          optional("device"), nb::kw_only(), required("kind") = "device", optional("limit"),
          required("shareable") = false,
          "`limit` caps the sum of active and held bytes. `share` leaves the arrays of a "
          "`shareable` pool where they are.")
      .def(
          "__call__",
          [](const PyPool& self, nb::handle nbytes) {
            const std::int64_t size = to_size(nbytes, "nbytes");
            return wrap(without_gil([&] { return self.pool->allocate(size); }));
          },
          required("nbytes"), "A `Buffer` of that size.")
      .def_prop_ro(
          "active_bytes", [](const PyPool& self) { return self.pool->active_bytes(); },
          "The size of the blocks that buffers are using.")
      .def_prop_ro(
          "held_bytes", [](const PyPool& self) { return self.pool->held_bytes(); },
          "The size of the blocks that wait for reuse.")
      .def(
          "trim", [](const PyPool& self) { without_gil([&] { self.pool->trim(); }); },
          "Return the held blocks to the device.")
      .def("__repr__", [](const PyPool& self) {
        return to_python(concat("Pool('", self.pool->device()->spec(), "', kind='",
                                to_string(*self.pool->kind()), "')"));
      });
}

}  // namespace

std::optional<Device> to_device_argument(nb::handle value) {
  if (value.is_none()) return std::nullopt;
  return to_required_device(value);
}

Device to_required_device(nb::handle value) {
  if (const Device* device = instance<Device>(value)) return *device;
  if (!PyUnicode_Check(value.ptr())) {
    fail<TypeError>("device must be a devferry.Device or a spec such as 'cpu', not ",
                    printed(value));
  }
  const std::string spec = to_text(value, "device");
  return spec == "cpu" ? Device(spec) : without_gil([&] { return Device(spec); });
}

std::optional<Queue> to_queue(nb::handle value) { return read_queue(value, "queue must be "); }

std::optional<Queue> to_stream(nb::handle value) {
  const bool is_zero = PyLong_CheckExact(value.ptr()) && PyObject_IsTrue(value.ptr()) == 0;
  return is_zero ? std::nullopt : read_queue(value, "stream must be 0, ");
}

Placement to_placement(DEVFERRY_PLACEMENT_PARAMETERS) {
  Placement placement = to_level(device, queue, allocator, kind);
  PyObject* ambient = nullptr;
  if (PyContextVar_Get(ambient_variable, nullptr, &ambient) < 0) throw nb::python_error();
  if (ambient != nullptr) placement.fallback = nb::cast<PyPlacement&>(nb::steal(ambient)).placement;
  return placement;
}

Placement ambient_placement() {
  return to_placement(nb::none(), nb::none(), nb::none(), nb::none());
}

void bind_placement(nb::module_& module) {
  bind_device(module);
  bind_queue(module);
  bind_pool(module);
  detail::set_unlocker(without_any_gil);
  detail::set_interruption_check([] {
    const GilHeld gil;
    if (PyErr_CheckSignals() < 0) throw nb::python_error();
  });

  ambient_variable = checked(PyContextVar_New("devferry.using", nullptr)).release().ptr();
  module.attr("ambient") = nb::handle(ambient_variable);
  nb::class_<PyPlacement>(module, "Placement")
      .def(
          "__init__",
          [](PyPlacement* self, DEVFERRY_PLACEMENT_PARAMETERS) {
            new (self) PyPlacement{
                std::make_shared<Placement>(to_placement(device, queue, allocator, kind))};
          },
          DEVFERRY_PLACEMENT_KEYWORDS);
  PublicScope(module).def(
      "set_default",
      [](DEVFERRY_PLACEMENT_PARAMETERS) { set_default(to_level(device, queue, allocator, kind)); },
      nb::kw_only(), DEVFERRY_PLACEMENT_KEYWORDS,
      "Replace the process-wide default placement, which `using` overrides. With no arguments, "
      "clear it.");
  module.def("finish_all_queues", [] { without_gil(detail::finish_all_queues); });
}

}  // namespace devferry::python
