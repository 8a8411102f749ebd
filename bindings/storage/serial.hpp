#pragma once

// What the bindings of `pack` and of checkpoints share.

#include <string>

#include "bindings/common/python.hpp"

namespace devferry::python {

void bind_checkpoint(nb::module_& module);
void bind_saving(nb::module_& module);
void bind_stages(nb::module_& module);
void bind_restore(nb::module_& module);
void bind_packing(nb::module_& module);

/// Issues a `PlacementWarning` that points `stack_level` Python frames up.
void warn_of_placement(const std::string& text, int stack_level);

}  // namespace devferry::python
