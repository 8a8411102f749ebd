#include "bindings/exchange/libraries/resizable.hpp"

#include <functional>
#include <stdexcept>
#include <utility>

#include "bindings/exchange/libraries/current_streams.hpp"
#include "bindings/exchange/protocols/cuda.hpp"
#include "runtime/exporter.hpp"

namespace devferry::python {
namespace {

/// Returns the current address range of an object's memory.
using Locate = std::function<ByteRange()>;

class Resizable final : public detail::Exporter {
 public:
  Resizable(nb::handle object, Locate locate) : object_(object), locate_(std::move(locate)) {}

  void check_present() const override {
    const GilHeld gil;
    const ByteRange now = locate_();
    if (now.begin == original_.begin && now.end >= original_.end) return;
    fail<std::invalid_argument>("the ", class_name(object_),
                                " has been resized since this view of ",
                                "it was made, which freed its memory; view it again");
  }

 private:
  nb::handle object_;  ///< Kept alive by the imported memory.
  Locate locate_;
  ByteRange original_ = locate_();
};

/// The address range of the NumPy array that owns the memory, which is `array` or one of its bases.
ByteRange owned_block(PyObject* array) {
  while (array != nullptr && PyArray_Check(array)) {
    auto* link = reinterpret_cast<PyArrayObject*>(array);
    if (PyArray_CHKFLAGS(link, NPY_ARRAY_OWNDATA)) {
      const auto begin = reinterpret_cast<std::intptr_t>(PyArray_DATA(link));
      return {begin, begin + PyArray_NBYTES(link)};
    }
    array = PyArray_BASE(link);
  }
  return {};
}

}  // namespace

void watch_for_resizing(nb::handle object, const Imported& imported) {
  if (!imported.kept.is(object) || imported.array.layout().size() == 0) return;
  Locate locate;
  if (PyArray_Check(object.ptr())) {
    locate = [object] { return owned_block(object.ptr()); };
  } else if (is_cuda(imported.array.device()) && nb::hasattr(object, "resize")) {
    locate = [object] { return cuda_array_addresses(object); };  // Such as RMM's `DeviceBuffer`.
  } else {
    return;
  }
  detail::add_exporter(imported.array.buffer(), std::make_shared<Resizable>(object, locate));
}

}  // namespace devferry::python
