#pragma once

// DLPack in both directions, with what Python's protocol needs beyond `devferry/dlpack.hpp`.

#include <memory>
#include <optional>

#include "devferry/dlpack.hpp"
#include "exchange/dlpack_abi.hpp"

namespace devferry::detail::dlpack {

/// The standard type, or null if devferry has none such.
const DType* find_dtype(DataType type);

/// Whether a back end can import memory of that device type. Opens no driver.
bool is_importable(std::int32_t device_type);

/// What to tell a producer whose memory is on `device`.
Request request_for(DeviceId device);

/// Whether importing it will call no driver, and so cannot block.
inline bool is_on_host(const LegacyTensor& managed) { return managed.tensor.device.type == kCpu; }
inline bool is_on_host(const VersionedTensor& managed) {
  return managed.major == kMajorVersion && managed.tensor.device.type == kCpu;
}

/// `from_dlpack`, which keeps `managed`. `readonly` adds to what the tensor says itself.
Array import_managed(const std::shared_ptr<const VersionedTensor>& managed, bool readonly = false);
Array import_managed(const std::shared_ptr<const LegacyTensor>& managed, bool readonly = false);

/// The devices that describe `buffer`, the usual one first. Throws `BufferError` if none does.
DeviceIds devices_of(const Buffer& buffer);

struct ExportOptions {
  /// One of `devices_of`, or the host. By default the first of those.
  std::optional<DeviceId> device = std::nullopt;
  std::optional<bool> copy = std::nullopt;
  /// The consumer's stream, by its number or else as a back end has wrapped it.
  std::optional<std::int64_t> stream_number = std::nullopt;
  std::shared_ptr<Stream> stream = nullptr;
  /// Released by the deleter.
  std::shared_ptr<const void> attachment = nullptr;
};

/// `to_dlpack`, as a `VersionedTensor` or a `LegacyTensor`. The latter refuses read-only memory.
template <class Managed>
Managed* export_array(const Array& array, const ExportOptions& options);

}  // namespace devferry::detail::dlpack
