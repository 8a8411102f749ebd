#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "devferry/device.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

/// Adds a back end beside the built-in ones. Tests use it.
void register_backend(Backend backend);

/// The `cpu` device, without a lookup by name.
const Device& cpu_device();

/// The devices of one back end. Throws `DeviceError` with the reason if it has none.
const std::vector<Device>& devices_of(std::string_view backend);

/// The first usable GPU, else `cpu`. Opens drivers until it finds one.
Device first_gpu_or_cpu();

/// The name of the back end that imports a DLPack device type. Opens no driver.
std::optional<std::string> backend_of_dlpack_type(std::int32_t type);

/// The languages that back ends accept for hand-written kernels, besides "portable". Opens no
/// driver.
std::vector<std::string_view> kernel_languages();

/// The handle for a context. A back end returns the same `Context` object for the same vendor
/// context, so memory that was imported twice ends up on the same `DeviceState`.
Device device_for(const std::shared_ptr<Context>& context);

}  // namespace devferry::detail
