#pragma once

// What the bindings of `pack`, `share` and checkpoints have in common.

#include <string>
#include <vector>

#include "bindings/common/python.hpp"
#include "serial/packing/packer.hpp"

namespace devferry::python {

void bind_checkpoint(nb::module_& module);
void bind_saving(nb::module_& module);
void bind_stages(nb::module_& module);
void bind_restore(nb::module_& module);
void bind_packing(nb::module_& module);
void bind_sharing(nb::module_& module);

/// The arrays and buffers that a skeleton refers to.
std::vector<Array> import_leaves(const nb::list& objects);

/// Each view's storage, shape, strides and offset.
nb::list to_list(const std::vector<detail::PackedView>& views);

/// Issues a `PlacementWarning` that points `stack_level` Python frames up.
void warn_of_placement(const std::string& text, int stack_level);

}  // namespace devferry::python
