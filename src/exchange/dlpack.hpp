#pragma once

// DLPack in both directions, with what Python's protocol needs beyond `devferry/dlpack.hpp`.

#include <memory>
#include <optional>

#include "devferry/dlpack.hpp"
#include "exchange/dlpack_abi.hpp"

namespace devferry::detail::dlpack {

/// The standard type with this DLPack code, or null if there is none.
const DType* find_dtype(DataType type);

/// Whether a back end can import memory of that device type. Opens no driver.
bool is_importable(std::int32_t device_type);

/// The arguments for the `__dlpack__` of a producer whose memory is on `device`.
Request request_for(DeviceId device, const Parties& parties);

/// Whether the tensor is in host memory. Importing it then calls no driver, and cannot block.
inline bool is_on_host(const LegacyTensor& managed) { return managed.tensor.device.type == kCpu; }
inline bool is_on_host(const VersionedTensor& managed) {
  return managed.major == kMajorVersion && managed.tensor.device.type == kCpu;
}

struct ImportOptions {
  /// The array is read-only if this is set or the tensor says so.
  bool readonly = false;
  /// What the producer was asked. If null, it is taken to use the default streams.
  const Request* request = nullptr;
};

/// Like `from_dlpack`, but shares ownership of `managed`.
Array import_managed(const std::shared_ptr<const VersionedTensor>& managed, ImportOptions options);
Array import_managed(const std::shared_ptr<const LegacyTensor>& managed, ImportOptions options);

/// The DLPack devices under which `buffer` can be exported, the default first. Throws `BufferError`
/// if there are none.
DeviceIds devices_of(const Buffer& buffer);

struct ExportOptions {
  /// One of `devices_of`, or the host. By default the first of those.
  std::optional<DeviceId> device = std::nullopt;
  std::optional<bool> copy = std::nullopt;
  /// The consumer's stream, either as DLPack's number or as a back end's wrapper.
  std::optional<NumberedStream> stream_number = std::nullopt;
  std::shared_ptr<Stream> stream = nullptr;
  /// Streams on which the consumer may use the memory although it names none.
  Streams unnamed_streams = {};
  /// Kept alive until the tensor's deleter runs.
  std::shared_ptr<const void> attachment = nullptr;
};

/// Like `to_dlpack`. `Managed` is `VersionedTensor`, or `LegacyTensor`, which refuses read-only
/// memory.
template <class Managed>
Managed* export_array(const Array& array, const ExportOptions& options);

}  // namespace devferry::detail::dlpack
