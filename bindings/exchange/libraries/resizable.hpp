#pragma once

// Arrays and buffers whose `resize` frees their memory even though others still refer to them.

#include "bindings/exchange/importing.hpp"

namespace devferry::python {

/// For a view that outlives the call: makes its uses raise once `object` has moved its memory.
/// `imported` is new, and has come from `object`.
void watch_for_resizing(nb::handle object, const Imported& imported);

}  // namespace devferry::python
