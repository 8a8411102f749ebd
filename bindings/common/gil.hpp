#pragma once

// Guards that release and acquire the GIL. Use these rather than nanobind's guards. During
// shutdown, Python ends any thread that asks for the GIL by unwinding its stack, which aborts the
// process if the request came from a destructor. These guards put such a thread to sleep instead.

#include <nanobind/nanobind.h>

#include <memory>

#include "support/function_ref.hpp"

namespace devferry::python {

class GilReleased {
 public:
  GilReleased() : state_(PyEval_SaveThread()) {}
  ~GilReleased();
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;

 private:
  PyThreadState* state_;
};

class GilHeld {
 public:
  GilHeld();
  ~GilHeld();
  GilHeld(const GilHeld&) = delete;
  GilHeld& operator=(const GilHeld&) = delete;

 private:
  PyGILState_STATE state_ = PyGILState_UNLOCKED;
  PyThreadState* thread_ = nullptr;
};

/// Calls `work` with the GIL released.
template <class Work>
auto without_gil(const Work& work) {
  const GilReleased released;
  return work();
}

/// Like `without_gil`, on a thread that may or may not hold the GIL.
void without_any_gil(detail::FunctionRef<void()> work);

/// A reference that the core may drop on any thread, with or without the GIL.
std::shared_ptr<const void> keep_alive(nanobind::handle object);

/// A reference that any thread may drop.
class Kept {
 public:
  explicit Kept(nanobind::handle object) : object_(object), keep_(keep_alive(object)) {}

  /// For both of these, the caller must hold the GIL.
  nanobind::handle get() const { return object_; }
  auto operator[](const char* method) const { return object_.attr(method); }

 private:
  nanobind::handle object_;
  std::shared_ptr<const void> keep_;
};

}  // namespace devferry::python
