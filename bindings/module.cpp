#define DEVFERRY_DEFINES_NUMPY_API

#include <cerrno>
#include <exception>
#include <filesystem>

#include "bindings/common/numpy.hpp"
#include "bindings/common/package.hpp"
#include "bindings/common/python.hpp"
#include "bindings/exchange/libraries/pyopencl.hpp"
#include "bindings/storage/serial.hpp"
#include "bindings/storage/trees.hpp"
#include "devferry/error.hpp"
#include "serial/ranks/rounds.hpp"
#include "threads/thread_pool.hpp"

namespace devferry::python {
namespace {

void raise(const char* name, const std::exception& error) {
  // Drivers' messages are not always UTF-8.
  const std::string text = error.what();
  const nb::object message = checked(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
  PyErr_SetObject(package().errors.attr(name).ptr(), message.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  } catch (const BufferError& error) {
    PyErr_SetString(PyExc_BufferError, error.what());
  } catch (const DeviceError& error) {
    raise("DeviceError", error);
  } catch (const CompileError& error) {
    raise("CompileError", error);
  } catch (const FormatError& error) {
    raise("FormatError", error);
  } catch (const OutOfMemoryError& error) {
    raise("OutOfMemoryError", error);
  } catch (const Error& error) {
    raise("Error", error);
  } catch (const detail::RankFileError& error) {
    PyErr_SetObject(PyExc_OSError,
                    nb::make_tuple(error.code().value(), to_str(error.what())).ptr());
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  }
}

/// Makes nanobind's metaclass importable as `devferry._core.nb_type`. cloudpickle sends a subclass
/// from `__main__` by value, but its metaclass by name. Stored pickles hold this name, so it is
/// permanent.
void publish_metaclass(nb::module_& module) {
  const nb::handle metaclass = module.attr("Array").type();
  auto* type = reinterpret_cast<PyTypeObject*>(metaclass.ptr());
  nb::borrow<nb::dict>(type->tp_dict)["__module__"] = module.attr("__name__");
  PyType_Modified(type);
  module.attr("nb_type") = metaclass;
}

}  // namespace

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

std::string class_name(nb::handle object) { return Py_TYPE(object.ptr())->tp_name; }

std::string printed(nb::handle object) { return nb::repr(object).c_str(); }

}  // namespace devferry::python

NB_MODULE(_core, module) {
  using namespace devferry::python;
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  // Objects that a daemon thread or a leaked export still holds at exit are no fault of ours.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  bind_package(module);
  bind_placement(module);
  bind_buffer(module);
  bind_array(module);
  bind_functions(module);
  bind_plan(module);
  bind_kernel(module);
  bind_packing(module);
  bind_sharing(module);
  bind_checkpoint(module);
  bind_saving(module);
  bind_stages(module);
  bind_restore(module);
  bind_cuda(module);
  bind_pyopencl(module);
  module.def("thread_count", devferry::detail::thread_count);
  publish_metaclass(module);
  // The name that users know, and that pickles of subclasses and devices record.
  for (const char* name : {"Array", "Buffer", "Device", "Event", "Plan", "Pool", "Queue"}) {
    module.attr(name).attr("__module__") = "devferry";
  }
}
