#include "bindings/common/gil.hpp"

#include <unistd.h>

#include <vector>

namespace devferry::python {
namespace {

[[noreturn]] void sleep_until_exit() {
  while (true) pause();
}

/// Chains of views can be very long, so nested releases are queued instead of recursing.
void release(PyObject* object) {
  if (!nanobind::is_alive()) return;  // The interpreter has shut down, and the object with it.
  thread_local std::vector<PyObject*>* queued = nullptr;
  if (queued != nullptr) {
    queued->push_back(object);
    return;
  }
  const GilHeld gil;
  std::vector<PyObject*> nested;
  queued = &nested;
  Py_DECREF(object);
  while (!nested.empty()) {
    PyObject* next = nested.back();
    nested.pop_back();
    Py_DECREF(next);
  }
  queued = nullptr;
}

}  // namespace

GilReleased::~GilReleased() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    sleep_until_exit();
  }
}

GilHeld::GilHeld() {
  try {
    state_ = PyGILState_Ensure();
  } catch (...) {
    sleep_until_exit();
  }
  thread_ = _PyThreadState_UncheckedGet();
}

GilHeld::~GilHeld() {
  // Python code in the scope may have given up the GIL, and been ended when it asked for it again.
  if (_PyThreadState_UncheckedGet() != thread_) sleep_until_exit();
  PyGILState_Release(state_);
}

void without_any_gil(detail::FunctionRef<void()> work) {
  // `PyGILState_Check` would be true on every thread once a subinterpreter has existed.
  PyThreadState* own = nanobind::is_alive() ? PyGILState_GetThisThreadState() : nullptr;
  own != nullptr&& own == _PyThreadState_UncheckedGet() ? without_gil(work) : work();
}

std::shared_ptr<const void> keep_alive(nanobind::handle object) {
  return {object.inc_ref().ptr(), release};
}

}  // namespace devferry::python
