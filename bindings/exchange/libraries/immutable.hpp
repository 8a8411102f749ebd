#pragma once

// Libraries whose arrays never change, but whose DLPack exports do not say so.

#include "bindings/common/python.hpp"

namespace devferry::python {

/// Whether `object` is a JAX or Arrow array.
bool is_immutable(nb::handle object);

/// Throws `std::invalid_argument` for a JAX array that has been deleted or donated.
void refuse_deleted(nb::handle object);

/// Whether a DLPack tensor with this deleter comes from JAX. The deleter is the only clue to the
/// origin of a bare capsule, or of a capsule that a wrapper object returns.
bool is_deleter_of_jax(const void* deleter);

}  // namespace devferry::python
