#pragma once

// Views of other libraries' memory. Nothing here copies; `values.hpp` may.

#include <memory>
#include <optional>

#include "bindings/common/objects.hpp"
#include "devferry/array.hpp"

namespace devferry::python {

struct Imported {
  Array array;
  nb::object dtype;
  /// The object that `array`'s memory keeps alive, if the import made that memory.
  nb::handle kept = {};
};

/// Nothing if `object` speaks none of the protocols.
std::optional<Imported> try_import(nb::handle object);

/// Throws `TypeError`, naming `what`, if it speaks none.
Imported import_array(nb::handle object, const char* what);

/// The same check, of what some import has given for `object`.
Imported require_imported(std::optional<Imported> imported, nb::handle object, const char* what);

/// The bytes of a C- or Fortran-contiguous object, in memory order.
Buffer import_bytes(nb::handle object, const char* what);
Buffer contiguous_part(const Array& array, const char* what);

/// The same as a Python buffer's contents, with its owner.
PyBuffer import_buffer(nb::handle object);

/// A Python array over what was imported from `exporter`.
nb::object to_view(nb::handle exporter, Imported imported);

}  // namespace devferry::python
