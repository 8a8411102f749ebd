#include "bindings/common/gil.hpp"

#include <unistd.h>

#include <vector>

namespace devferry::python {
namespace {

[[noreturn]] void sleep_until_exit() {
  while (true) pause();
}

/// A view of a view of a view can go on for long, so nested releases are queued, not recursed into.
void release(PyObject* object) {
  if (!nanobind::is_alive()) return;  // The object has gone with the interpreter.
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
}

std::shared_ptr<const void> keep_alive(nanobind::handle object) {
  return {object.inc_ref().ptr(), release};
}

}  // namespace devferry::python
