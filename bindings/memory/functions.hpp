#pragma once

#include <optional>

#include "devferry/array.hpp"

namespace devferry::python {

/// The core's `copy`, with the GIL released unless that would cost more than the copy.
void copy_arrays(const Array& dst, const Array& src, const std::optional<Queue>& queue);

}  // namespace devferry::python
