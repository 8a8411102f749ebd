#pragma once

// Imports PyTorch tensors. DLPack alone gets them wrong: it drops a lazy negation, rejects
// parameters, exports tensors that have no storage, does not keep their storage alive, and hides
// writes from autograd. A tensor is "lazy" if `is_neg()` or `is_conj()` is true, so that its values
// differ from what its memory holds.

#include <optional>

#include "array/host_shortcut.hpp"
#include "bindings/exchange/importing.hpp"
#include "runtime/exporter.hpp"

namespace devferry::python {

/// False if PyTorch has not been imported.
bool is_tensor(nb::handle object);

/// A view of the tensor's memory. Throws `BufferError` if the tensor is lazy, `TypeError` if it has
/// no strided storage, and `std::invalid_argument` if its elements lie outside its storage.
Imported import_tensor(nb::handle tensor);

/// Like `import_tensor`, but ignores a lazy negation or conjugate.
Imported import_unresolved_tensor(nb::handle tensor);

/// The tensor's values: a view of its memory, or for a lazy tensor a read-only copy with the
/// negation and conjugate applied.
Imported import_tensor_values(nb::handle tensor);

/// A view of a host tensor for one blocking copy, at a fraction of the cost of an import. Returns
/// `nullopt` if `import_tensor` would have more to do, or would reject the tensor. Sets `storage`
/// to the object that keeps the view valid.
std::optional<detail::HostView> as_host_tensor(nb::handle tensor, bool for_writing,
                                               nb::object& storage);

/// Lets autograd know that the tensor has been written.
void bump_version(nb::handle tensor);
void bump_versions(const nb::tuple& tensors);

/// An imported tensor, and the storage that it had then. The exporter keeps both alive.
struct ExportedTensor {
  nb::handle tensor;
  nb::handle storage;
  ByteRange addresses;
};

/// `nullopt` if `exporter` is another library's.
std::optional<ExportedTensor> tensor_behind(const detail::Exporter& exporter);

}  // namespace devferry::python
