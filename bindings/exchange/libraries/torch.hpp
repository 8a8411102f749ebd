#pragma once

// PyTorch's tensors. DLPack alone gets them wrong: it drops a lazy sign, refuses parameters,
// exports tensors that have no storage, does not keep their storage alive, and hides writes from
// autograd.

#include <optional>

#include "array/host_shortcut.hpp"
#include "bindings/exchange/importing.hpp"

namespace devferry::python {

/// False if nobody has imported PyTorch.
bool is_tensor(nb::handle object);

/// The tensor's memory. Throws `BufferError` if a lazy sign or conjugate makes its values differ
/// from that, `TypeError` if it has no strided storage, and `std::invalid_argument` if its elements
/// are not in its storage.
Imported import_tensor(nb::handle tensor);

/// The same, ignoring a lazy sign or conjugate.
Imported import_unresolved_tensor(nb::handle tensor);

/// The tensor's values: its memory, or a read-only copy with the sign and conjugate resolved.
Imported import_tensor_values(nb::handle tensor);

/// A tensor on the host for one blocking copy, at a fraction of the cost of an import. Nothing
/// where `import_tensor` has more to do or to refuse. `storage` is set to what keeps it valid.
std::optional<detail::HostView> as_host_tensor(nb::handle tensor, bool for_writing,
                                               nb::object& storage);

/// Lets autograd know that the tensor has been written.
void raise_version(nb::handle tensor);

}  // namespace devferry::python
