#include "bindings/kernels/launching.hpp"

#include <nanobind/stl/string.h>

#include <stdexcept>
#include <utility>
#include <vector>

#include "bindings/common/arguments.hpp"
#include "bindings/common/foreign.hpp"
#include "bindings/common/gil.hpp"
#include "bindings/exchange/protocols/dlpack.hpp"
#include "bindings/exchange/values.hpp"
#include "bindings/exchange/writing.hpp"
#include "kernel/launch.hpp"
#include "runtime/placing.hpp"

// The NumPy scalar macros need what numpy.hpp has set up.
#include <numpy/arrayscalars.h>

namespace devferry::python {
namespace {

using detail::KernelState;
using Number = Kernel::Argument::Number;

Number to_integer_number(nb::handle value, std::size_t position) {
  int overflow = 0;
  const std::int64_t small = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow == 0) return {'i', sizeof small, small};
  const std::uint64_t large = PyLong_AsUnsignedLongLong(value.ptr());
  if (PyErr_Occurred() == nullptr) return {'u', sizeof large, large};
  PyErr_Clear();
  fail<std::invalid_argument>("kernel argument ", position + 1, " does not fit 64 bits");
}

std::complex<double> to_complex(nb::handle value) {
  const Py_complex parts = PyComplex_AsCComplex(value.ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return {parts.real, parts.imag};
}

Number to_numpy_number(nb::handle value, std::size_t position) {
  if (PyArray_IsScalar(value.ptr(), Float)) {
    return {'f', sizeof(float), std::complex<double>(PyArrayScalar_VAL(value.ptr(), Float))};
  }
  const nb::object dtype =
      checked(reinterpret_cast<PyObject*>(PyArray_DescrFromScalar(value.ptr())));
  const auto* description = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  Number number{description->kind, PyDataType_ELSIZE(description)};
  const std::int64_t part_size = number.itemsize / (number.letter == 'c' ? 2 : 1);
  if (number.letter == 'b') {
    number.value = std::uint64_t{PyObject_IsTrue(value.ptr()) == 1};
  } else if (number.letter == 'i' || number.letter == 'u') {
    number.value = to_integer_number(checked(PyNumber_Index(value.ptr())), position).value;
  } else if ((number.letter == 'f' || number.letter == 'c') && (part_size == 4 || part_size == 8)) {
    number.value = to_complex(value);
  } else {
    fail<TypeError>("kernel argument ", position + 1, " is a ", class_name(value),
                    ", which kernels lack; convert it first");
  }
  return number;
}

/// Converts a kernel argument that is not a devferry `Array`.
Kernel::Argument to_argument(nb::handle value, std::size_t position) {
  PyObject* const object = value.ptr();
  if (PyArray_IsScalar(object, Generic)) return to_numpy_number(value, position);
  if (PyBool_Check(object)) return object == Py_True;
  if (PyLong_Check(object)) return to_integer_number(value, position);
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (PyComplex_Check(object)) return to_complex(value);
  if (is_masked(value)) {
    fail<TypeError>("kernel argument ", position + 1, " is a masked array, whose mask a kernel ",
                    "would ignore; pass its `.filled(value)` or `.data`");
  }
  std::optional<Imported> imported = try_import_values(value);
  if (!imported) {
    fail<TypeError>("kernel argument ", position + 1, " must be a number or an array, not ",
                    class_name(value));
  }
  const bool is_foreign_host_memory =
      imported->array.device().backend() == "cpu" && instance<PyBuffer>(value) == nullptr;
  return is_foreign_host_memory ? Kernel::Argument::from_host(std::move(imported->array))
                                : std::move(imported->array);
}

/// The buffers borrowed from other libraries that a launch may write. Throws if one of them must
/// not be written.
std::vector<Buffer> exported_destinations(const detail::Signature& signature,
                                          detail::Arguments arguments) {
  std::vector<Buffer> destinations;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Array* array = arguments[i].array();
    if (array != nullptr && signature.parameters[i].mode != detail::Mode::Read &&
        !array->buffer().memory()->exporters.empty()) {
      detail::check_writable(array->buffer());
      destinations.push_back(array->buffer());
    }
  }
  return destinations;
}

}  // namespace

bool is_masked(nb::handle value) {
  return PyArray_Check(value.ptr()) && !PyArray_CheckExact(value.ptr()) &&
         is_instance_of(value, "numpy.ma", "MaskedArray");
}

nb::object launch(const Kernel& kernel, const LaunchConfig& config, const nb::tuple& values,
                  bool exact) {
  std::vector<Kernel::Argument> arguments;
  arguments.reserve(values.size());
  const ImportingFor importing(config.queue);
  bool is_placed = config.queue || config.device;
  for (const nb::handle value : values) {
    const PyArray* own = instance<PyArray>(value);
    const Kernel::Argument& argument =
        own != nullptr ? arguments.emplace_back(own->core())
                       : arguments.emplace_back(to_argument(value, arguments.size()));
    is_placed = is_placed || (argument.array() != nullptr && !argument.travels());
  }
  const std::optional<Placement> ambient =
      is_placed ? std::nullopt : std::optional(ambient_placement());

  KernelState& state = kernel.state();
  bool launched = false;
  std::vector<Buffer> written;
  const auto match_and_launch = [&] {
    auto* specialization = exact ? state.exact_match(arguments) : &state.best_match(arguments);
    if (specialization == nullptr) return;
    written = exported_destinations(specialization->signature, arguments);
    std::optional<LaunchConfig> placed;
    if (ambient) placed.emplace(config).device = detail::resolve_device(*ambient);
    detail::launch(state, *specialization, placed ? *placed : config, arguments);
    launched = true;
  };
  write_to_each(written, [&] { without_gil(match_and_launch); });
  return launched ? nb::none() : nb::cast(detail::signature_of(arguments));
}

std::optional<Queue> to_launch_queue(nb::handle value) {
  const bool is_zero = PyLong_CheckExact(value.ptr()) && PyObject_IsTrue(value.ptr()) == 0;
  return is_zero ? std::nullopt : to_queue(value);
}

}  // namespace devferry::python
