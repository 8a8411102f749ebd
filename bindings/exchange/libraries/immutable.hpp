#pragma once

// Libraries whose arrays never change, but whose DLPack exports do not say so.

#include "bindings/common/python.hpp"

namespace devferry::python {

/// Whether `object` is an array of JAX or Arrow.
bool is_immutable(nb::handle object);

/// Throws `std::invalid_argument` for a JAX array that has been deleted or donated.
void refuse_deleted(nb::handle object);

/// Whether a DLPack tensor with this deleter is JAX's. Nothing else tells where a bare capsule, or
/// that of a wrapper, comes from.
bool is_deleter_of_jax(const void* deleter);

}  // namespace devferry::python
