#include "bindings/common/public_function.hpp"

#include <structmember.h>

#include <array>
#include <cstddef>
#include <exception>
#include <string_view>
#include <utility>

namespace devferry::python {
namespace {

struct PublicFunction {
  PyObject head;
  vectorcallfunc entry;
  /// nanobind's function, and its entry point.
  PyObject* native;
  vectorcallfunc call_native;
  /// Holds the names and the docstring.
  PyObject* dict;
  PyObject* parameters;
  /// The class whose instances this is a method of, or null. Borrowed, since it holds the method.
  PyTypeObject* owner;
  /// Made by `model_of` on first use.
  PyObject* model;
};

PublicFunction& contents_of(PyObject* self) { return *reinterpret_cast<PublicFunction*>(self); }

/// A Python function with the same name and parameters, which does nothing.
nb::handle model_of(PyObject* self) {
  PublicFunction& function = contents_of(self);
  if (function.model == nullptr) {
    const nb::str source = nb::str("lambda {}: None").format(nb::handle(function.parameters));
    nb::object model = nb::builtins()["eval"](source, nb::dict());
    model.attr("__qualname__") = nb::handle(self).attr("__qualname__");
    if (function.model == nullptr) function.model = model.release().ptr();
  }
  return function.model;
}

/// Called with the error of a failed call set. If the arguments did not fit the parameters, it
/// replaces that error with Python's. `receiver` is an argument that comes before `arguments`.
[[gnu::cold, gnu::noinline]] void explain_failure(PyObject* self, PyObject* receiver,
                                                  PyObject* const* arguments, std::size_t flags,
                                                  PyObject* keywords) noexcept {
  if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) return;
  nb::python_error original;
  const Py_ssize_t count = PyVectorcall_NARGS(flags);
  try {
    nb::object model = nb::borrow(model_of(self));
    if (receiver != nullptr) model = checked(PyMethod_New(model.ptr(), receiver));
    checked(PyObject_Vectorcall(model.ptr(), arguments, count, keywords));
    PyTypeObject* owner = contents_of(self).owner;
    if (receiver == nullptr && owner != nullptr && PyObject_TypeCheck(arguments[0], owner) == 0) {
      PyErr_Format(PyExc_TypeError, "%S() does not apply to a '%s' object",
                   nb::getattr(self, "__qualname__").ptr(), Py_TYPE(arguments[0])->tp_name);
      return;
    }
  } catch (nb::python_error& error) {
    error.restore();
    return;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the original error will do.
  }
  original.restore();
}

PyObject* call(PyObject* self, PyObject* const* arguments, std::size_t flags, PyObject* keywords) {
  const PublicFunction& function = contents_of(self);
  PyObject* result = function.call_native(function.native, arguments, flags, keywords);
  if (result == nullptr) explain_failure(self, nullptr, arguments, flags, keywords);
  return result;
}

/// A call of a bound class goes straight to nanobind's `__init__`, without looking it up. This is
/// the entry point that does so, which is the same for every class.
vectorcallfunc construct_natively = nullptr;

PyObject* construct(PyObject* type, PyObject* const* arguments, std::size_t flags,
                    PyObject* keywords) {
  PyObject* result = construct_natively(type, arguments, flags, keywords);
  if (result != nullptr) return result;
  PyObject* init = PyDict_GetItemString(reinterpret_cast<PyTypeObject*>(type)->tp_dict, "__init__");
  if (init != nullptr && PyVectorcall_Function(init) == call) {
    explain_failure(init, type, arguments, flags, keywords);
  }
  return nullptr;
}

PyObject* get_signature(PyObject* self, void* /*closure*/) {
  try {
    return nb::module_::import_("inspect").attr("signature")(model_of(self)).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
}

PyObject* represent(PyObject* self) {
  const nb::object name = nb::steal(PyObject_GetAttrString(self, "__qualname__"));
  return name ? PyUnicode_FromFormat("<devferry function %S>", name.ptr()) : nullptr;
}

/// Like a built-in function, ours does not bind when a class holds it. It has `__get__` because
/// `inspect` and `help` recognize a routine by that.
PyObject* leave_unbound(PyObject* self, PyObject* /*instance*/, PyObject* /*type*/) {
  return Py_NewRef(self);
}

PyObject* bind_to(PyObject* self, PyObject* instance, PyObject* /*type*/) {
  return instance == nullptr ? Py_NewRef(self) : PyMethod_New(self, instance);
}

void destroy(PyObject* self) {
  const PublicFunction& function = contents_of(self);
  for (PyObject* held : {function.native, function.dict, function.parameters, function.model}) {
    Py_XDECREF(held);
  }
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

PyTypeObject* make_type(const char* name, descrgetfunc get, unsigned flags) {
  static std::array<PyMemberDef, 3> members{
      {{"__vectorcalloffset__", T_PYSSIZET, offsetof(PublicFunction, entry), READONLY, nullptr},
       {"__dictoffset__", T_PYSSIZET, offsetof(PublicFunction, dict), READONLY, nullptr},
       {}}};
  static std::array<PyGetSetDef, 2> attributes{
      {{"__signature__", get_signature, nullptr, nullptr, nullptr}, {}}};
  std::array<PyType_Slot, 7> slots{{{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                    {Py_tp_descr_get, reinterpret_cast<void*>(get)},
                                    {Py_tp_repr, reinterpret_cast<void*>(represent)},
                                    {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                                    {Py_tp_members, members.data()},
                                    {Py_tp_getset, attributes.data()},
                                    {}}};
  flags |= Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE |
           Py_TPFLAGS_DISALLOW_INSTANTIATION;
  PyType_Spec spec{name, sizeof(PublicFunction), 0, flags, slots.data()};
  return reinterpret_cast<PyTypeObject*>(checked(PyType_FromSpec(&spec)).release().ptr());
}

nb::object wrap_native(nb::handle native, bool binds, const std::string& parameters) {
  static PyTypeObject* const kFunction = make_type("devferry._core.function", leave_unbound, 0);
  // With this flag, `a.get()` creates no bound method.
  static PyTypeObject* const kMethod =
      make_type("devferry._core.method", bind_to, Py_TPFLAGS_METHOD_DESCRIPTOR);
  nb::object self = checked(PyType_GenericAlloc(binds ? kMethod : kFunction, 0));
  PublicFunction& function = contents_of(self.ptr());
  function.entry = call;
  function.native = native.inc_ref().ptr();
  function.call_native = PyVectorcall_Function(native.ptr());
  function.parameters = nb::str(parameters.c_str()).release().ptr();
  for (const char* name : {"__module__", "__name__", "__qualname__"}) {
    self.attr(name) = native.attr(name);
  }
  return self;
}

}  // namespace

void publish(nb::handle scope, const char* name, const std::string& parameters,
             const char* docstring) {
  const nb::object native = scope.attr(name);
  const bool is_in_class = PyType_Check(scope.ptr());
  nb::object function = wrap_native(native, is_in_class, parameters);
  function.attr("__doc__") = docstring != nullptr ? nb::cast(docstring) : nb::none();
  if (PyType_HasFeature(Py_TYPE(native.ptr()), Py_TPFLAGS_METHOD_DESCRIPTOR) != 0) {
    auto* owner = reinterpret_cast<PyTypeObject*>(scope.ptr());
    contents_of(function.ptr()).owner = owner;
    if (std::string_view(name) == "__init__" && owner->tp_vectorcall != nullptr) {
      construct_natively = std::exchange(owner->tp_vectorcall, construct);
    }
  } else if (is_in_class) {
    function = checked(PyClassMethod_New(function.ptr()));
  }
  scope.attr(name) = function;
}

}  // namespace devferry::python
