#pragma once

// What a call reads from an object, where a copy will do as well as the object's own memory.

#include <optional>

#include "bindings/exchange/importing.hpp"

namespace devferry::python {

/// Whether no write to memory with an address is pending or has failed.
bool is_all_readable();

/// As `try_import`. But a tensor's lazy sign is resolved, a DLPack producer may copy, and an object
/// that cannot share its memory is asked for its `__array__`. What was copied is read-only.
std::optional<Imported> try_import_values(nb::handle object);

/// Throws `TypeError`, naming `what`, where that gives nothing.
Imported import_values(nb::handle object, const char* what);

/// The bytes of C- or Fortran-contiguous values, in memory order.
Buffer import_value_bytes(nb::handle object, const char* what);

/// `value`, such as a list of arrays, made safe for NumPy to convert at once: queued writes to what
/// it holds have ended, and tensors have been replaced by NumPy arrays. Throws `TypeError` if an
/// array in it has masked elements.
nb::object ready_for_numpy(nb::handle value);

}  // namespace devferry::python
