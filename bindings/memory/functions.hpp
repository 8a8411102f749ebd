#pragma once

#include <optional>

#include "devferry/array.hpp"
#include "devferry/casting.hpp"

namespace devferry::python {

/// Calls the core's `copy`, releasing the GIL unless that would cost more than the copy itself.
void copy_arrays(const Array& dst, const Array& src, const std::optional<Queue>& queue,
                 Casting casting = Casting::Equiv);

}  // namespace devferry::python
