#pragma once

#include "importing.hpp"

namespace devferry::python {

/// Whether `object` exports DLPack for something other than plain host memory.
bool is_dlpack_on_device(nb::handle object);

/// `object` has `__dlpack__`, or is an unused capsule.
Imported import_dlpack(nb::handle object, bool allow_copy);

/// `__dlpack_device__` and `__dlpack__`.
nb::tuple dlpack_device(const Buffer& buffer);
nb::object export_dlpack(const Array& array, nb::handle stream, nb::handle max_version,
                         nb::handle dl_device, nb::handle copy);

}  // namespace devferry::python
