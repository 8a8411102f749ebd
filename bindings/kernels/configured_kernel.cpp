// `kernel[grid, block, queue](...)` creates and calls an object for each launch. Doing that in
// Python would cost as much as the driver's launch. The type uses the C API directly, because a
// nanobind class could not be combined with a Python base class.

#include <array>
#include <exception>
#include <memory>
#include <stdexcept>
#include <utility>

#include "bindings/common/arguments.hpp"
#include "bindings/common/objects.hpp"
#include "bindings/kernels/launching.hpp"
#include "kernel/launch.hpp"

namespace devferry::python {
namespace {

struct Contents {
  nb::object kernel;
  /// The Python object rather than the core's `Queue`. A `Queue` would hide a reference cycle
  /// through a foreign queue from the garbage collector, and destroying its last copy waits for the
  /// queue's work without releasing the GIL.
  nb::object queue;
  LaunchConfig sizes;
};

struct Object {
  PyObject head;
  Contents contents;
};

Contents& contents_of(PyObject* self) { return reinterpret_cast<Object*>(self)->contents; }

/// Runs `work` for a type slot. If it throws, returns null with the Python error set as nanobind
/// would set it.
template <class Work>
PyObject* in_slot(const Work& work) noexcept {
  try {
    return work().release().ptr();
  } catch (...) {
    const nb::object rethrow =
        nb::cpp_function([thrown = std::current_exception()] { std::rethrow_exception(thrown); });
    return PyObject_CallNoArgs(rethrow.ptr());
  }
}

Contents from_subscript(nb::handle kernel, nb::handle subscript) {
  const Py_ssize_t count = PyTuple_Check(subscript.ptr()) ? PyTuple_GET_SIZE(subscript.ptr()) : 0;
  if (count < 2 || count > 4) {
    fail<std::invalid_argument>(
        "launch with kernel[grid, block], kernel[grid, block, queue] or "
        "kernel[grid, block, queue, shared_bytes], not with ",
        printed(subscript));
  }
  const auto item = [&](Py_ssize_t i) { return PyTuple_GET_ITEM(subscript.ptr(), i); };
  if (item(1) == Py_None) {
    fail<TypeError>("a launch's block cannot be None; kernel.forall(n) picks one for n threads");
  }
  const std::int64_t shared_bytes =
      count == 4 ? to_integer(item(3), "the size of dynamic shared memory") : 0;
  return {nb::borrow(kernel),
          nb::borrow(count > 2 ? item(2) : Py_None),
          {.grid = to_dims(item(0), "grid"),
           .block = to_dims(item(1), "block"),
           .shared_bytes = shared_bytes}};
}

/// Takes a kernel and its subscript, or a kernel, a number of threads, a queue and a size of
/// dynamic shared memory.
PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  return in_slot([&] {
    PyObject* kernel = nullptr;
    PyObject* size = nullptr;
    PyObject* queue = nullptr;
    PyObject* shared_bytes = nullptr;
    if (PyArg_UnpackTuple(arguments, "ConfiguredKernel", 2, 4, &kernel, &size, &queue,
                          &shared_bytes) == 0) {
      throw nb::python_error();
    }
    Contents contents =
        queue == nullptr
            ? from_subscript(kernel, size)
            : Contents{nb::borrow(kernel), nb::borrow(queue), {.threads = to_integer(size, "n")}};
    if (shared_bytes != nullptr)
      contents.sizes.shared_bytes = to_integer(shared_bytes, "sharedmem");
    detail::check_sizes(contents.sizes);
    to_stream(contents.queue);
    nb::object self = checked(type->tp_alloc(type, 0));
    std::construct_at(&contents_of(self.ptr()), std::move(contents));
    return self;
  });
}

PyObject* call(PyObject* self, PyObject* values, PyObject* keywords) {
  return in_slot([&] {
    static PyObject* const kState = PyUnicode_InternFromString("_state");
    static PyObject* const kInfersTypes = PyUnicode_InternFromString("_infers_types");
    if (keywords != nullptr && PyDict_GET_SIZE(keywords) != 0) {
      fail<TypeError>("a kernel takes no keyword arguments");
    }
    const Contents& contents = contents_of(self);
    const nb::object state = nb::getattr(contents.kernel, kState);
    const Kernel* kernel = instance<Kernel>(state);
    if (kernel == nullptr) fail<TypeError>(printed(contents.kernel), " is not a kernel");
    LaunchConfig config = contents.sizes;
    config.queue = to_stream(contents.queue);
    const auto arguments = nb::borrow<nb::tuple>(values);
    const bool exact = nb::getattr(contents.kernel, kInfersTypes).is(Py_True);
    nb::object missing = launch(*kernel, config, arguments, exact, contents.queue);
    if (missing.is_none()) return missing;
    contents.kernel.attr("_specialize")(missing);
    return launch(*kernel, config, arguments, false, contents.queue);
  });
}

// Like a tuple, this type needs no `tp_clear`, because every cycle through it also includes a
// mutable object.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(contents_of(self).kernel.ptr());
  Py_VISIT(contents_of(self).queue.ptr());
  return 0;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  std::destroy_at(&contents_of(self));
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* get_kernel(PyObject* self, void* /*closure*/) {
  return contents_of(self).kernel.inc_ref().ptr();
}

PyObject* get_config(PyObject* self, void* /*closure*/) {
  return in_slot([&] { return nb::cast(LaunchConfig(contents_of(self).sizes)); });
}

}  // namespace

void bind_configured_kernel(nb::module_& module) {
  static std::array<PyGetSetDef, 3> attributes{{{"_kernel", get_kernel, nullptr, nullptr, nullptr},
                                                {"_config", get_config, nullptr, nullptr, nullptr},
                                                {}}};
  std::array<PyType_Slot, 6> slots{{{Py_tp_new, reinterpret_cast<void*>(create)},
                                    {Py_tp_call, reinterpret_cast<void*>(call)},
                                    {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                                    {Py_tp_getset, attributes.data()},
                                    {}}};
  PyType_Spec spec{"devferry._core.Launch", sizeof(Object), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots.data()};
  module.attr("Launch") = checked(PyType_FromSpec(&spec));
}

}  // namespace devferry::python
