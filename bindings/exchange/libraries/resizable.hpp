#pragma once

// Arrays and buffers whose `resize` frees their memory even though others still refer to them.

#include "bindings/exchange/importing.hpp"

namespace devferry::python {

/// Makes uses of `imported` raise an error once `object` has moved its memory. It is meant for
/// views that outlive the current call. `imported` must be a new import of `object`.
void watch_for_resizing(nb::handle object, const Imported& imported);

}  // namespace devferry::python
