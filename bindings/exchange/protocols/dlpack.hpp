#pragma once

// DLPack's Python protocol: its methods and capsules. The core handles the tensors.

#include "bindings/exchange/importing.hpp"

namespace devferry::python {

/// Whether `object` exports DLPack for something other than plain host memory.
bool is_dlpack_on_device(nb::handle object);

struct DlpackImportOptions {
  bool may_copy = false;
  /// The caller wants the values on the host. So if devferry cannot import from the producer's
  /// device, the producer may copy them to the host.
  bool host_will_do = false;
};

/// For its scope, tells this thread's imports which queue the call will use. A producer then orders
/// its work before that queue's stream.
class ImportingFor {
 public:
  explicit ImportingFor(const std::optional<Queue>& queue);
  ~ImportingFor();
  ImportingFor(const ImportingFor&) = delete;
  ImportingFor& operator=(const ImportingFor&) = delete;

 private:
  const Queue* outer_;
};

/// `object` must have `__dlpack__`, or be an unused capsule.
Imported import_dlpack(nb::handle object, DlpackImportOptions options);

/// `__dlpack_device__` and `__dlpack__`.
nb::tuple dlpack_device(const Buffer& buffer);
nb::object export_dlpack(const Array& array, nb::handle stream, nb::handle max_version,
                         nb::handle dl_device, nb::handle copy);

}  // namespace devferry::python
