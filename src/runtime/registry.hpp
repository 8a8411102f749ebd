#pragma once

#include <memory>

#include "devferry/buffer.hpp"
#include "devferry/device.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

/// Adds a back end beside the built-in ones. Tests use it.
void register_backend(Backend backend);

/// `cpu`, without a look-up.
const Device& cpu_device();

/// The first usable GPU, else `cpu`. Opens drivers until it finds one.
Device first_gpu_or_cpu();

/// A buffer over all of a vendor's memory handle, which `owner` keeps valid.
Buffer import_handle(std::string_view backend, void* handle, std::shared_ptr<const void> owner);

/// The handle for a context. A back end returns the same `Context` object for the same vendor
/// context, so memory that was imported twice ends up on the same `DeviceState`.
Device device_for(const std::shared_ptr<Context>& context);

}  // namespace devferry::detail
