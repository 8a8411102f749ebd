#include "bindings/common/package.hpp"

#include <stdexcept>
#include <utility>

namespace devferry::python {
namespace {

/// Guarded by the GIL. Never freed, because static destructors run after the interpreter has gone.
const Package* connected = nullptr;

void connect(nb::object errors, nb::object describe_simple_dtype, nb::object simple_dtype_named,
             nb::object casts_quietly, nb::object kernel_type, nb::object write_kernel,
             nb::object read_kernel, nb::object stand_in) {
  connected = new Package{std::move(errors),
                          std::move(describe_simple_dtype),
                          std::move(simple_dtype_named),
                          std::move(casts_quietly),
                          std::move(kernel_type),
                          std::move(write_kernel),
                          std::move(read_kernel),
                          std::move(stand_in)};
}

}  // namespace

const Package& package() {
  if (connected == nullptr) fail<std::logic_error>("devferry has not finished importing");
  return *connected;
}

void bind_package(nb::module_& module) {
  module.def("connect", connect, nb::kw_only(), nb::arg("errors"), nb::arg("describe_simple_dtype"),
             nb::arg("simple_dtype_named"), nb::arg("casts_quietly"), nb::arg("kernel_type"),
             nb::arg("write_kernel"), nb::arg("read_kernel"), nb::arg("stand_in"));
}

}  // namespace devferry::python
