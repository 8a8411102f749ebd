#pragma once

// Creates views of other libraries' memory. Nothing here copies; the functions in `values.hpp` may.

#include <memory>
#include <optional>

#include "bindings/common/objects.hpp"
#include "devferry/array.hpp"

namespace devferry::python {

struct Imported {
  Array array;
  nb::object dtype;
  /// The Python object that `array`'s memory keeps alive. Set only if this import created the
  /// core's `Memory`.
  nb::handle kept = {};
};

/// Returns `nullopt` if `object` supports none of the exchange protocols.
std::optional<Imported> try_import(nb::handle object);

/// Host memory may be pinned memory that a library has on a GPU. Orders work on it with that
/// library's current streams; see `follow_current_streams`.
Imported with_current_streams(Imported imported);

/// Like `try_import`, but throws `TypeError`, naming `what`, if no protocol is supported.
Imported import_array(nb::handle object, const char* what);

/// Unwraps the result of an attempt to import `object`. If it is empty, throws the same `TypeError`
/// as `import_array`.
Imported require_imported(std::optional<Imported> imported, nb::handle object, const char* what);

/// The bytes of a C- or Fortran-contiguous object, in memory order.
Buffer import_bytes(nb::handle object, const char* what);
Buffer contiguous_part(const Array& array, const char* what);

/// Like `import_bytes`, but returns the contents for a Python `Buffer`, including its owner.
PyBuffer import_buffer(nb::handle object);

/// A Python array over what was imported from `exporter`.
nb::object to_view(nb::handle exporter, Imported imported);

}  // namespace devferry::python
