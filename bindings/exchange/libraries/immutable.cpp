#include "bindings/exchange/libraries/immutable.hpp"

#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>
#include <unordered_map>

#include "bindings/common/foreign.hpp"

namespace devferry::python {

bool is_immutable(nb::handle object) {
  return is_instance_of(object, "jax", "Array") || is_instance_of(object, "pyarrow", "Array");
}

void refuse_deleted(nb::handle object) {
  if (is_instance_of(object, "jax", "Array") && !is_instance_of(object, "jax.core", "Tracer") &&
      object.attr("is_deleted")().is(Py_True)) {
    fail<std::invalid_argument>("this JAX array has been deleted, or donated to a computation");
  }
}

bool is_deleter_of_jax(const void* deleter) {
  if (!find_module("jax")) return false;
  // Results are cached, because finding a function's library takes far longer than importing an
  // array. Guarded by the GIL.
  static auto& known = *new std::unordered_map<const void*, bool>;
  const auto [entry, is_new] = known.try_emplace(deleter, false);
  if (Dl_info library{}; is_new && dladdr(deleter, &library) != 0 && library.dli_fname != nullptr) {
    entry->second = std::filesystem::path(library.dli_fname).parent_path().filename() == "jaxlib";
  }
  return entry->second;
}

}  // namespace devferry::python
