#pragma once

// Imports an object's values for reading, where a copy is as good as the object's own memory.

#include <optional>

#include "bindings/exchange/importing.hpp"

namespace devferry::python {

/// Whether all addressable memory can be read now: no write to it is pending or has failed,
/// and no other library's stream has any of the host's.
bool is_all_readable();

/// Like `try_import`, except that a tensor's lazy negation is resolved, a DLPack producer may copy,
/// and an object that cannot share its memory is asked for its `__array__`. Copies are read-only.
std::optional<Imported> try_import_values(nb::handle object);

/// Like `try_import_values`, but throws `TypeError`, naming `what`, instead of returning `nullopt`.
Imported import_values(nb::handle object, const char* what);

/// The bytes of C- or Fortran-contiguous values, in memory order.
Buffer import_value_bytes(nb::handle object, const char* what);

/// Returns `value`, such as a list of arrays, in a form that NumPy can safely convert right away:
/// queued writes to its contents have finished, and tensors have been replaced by NumPy arrays.
/// Throws `TypeError` if it contains an array with masked elements.
nb::object ready_for_numpy(nb::handle value);

}  // namespace devferry::python
