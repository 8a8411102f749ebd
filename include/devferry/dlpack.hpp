#pragma once

// Sharing memory with other libraries through DLPack 1.x. Include DLPack's own `dlpack.h` to look
// inside its structures; passing them along needs no more than this header.

#include <cstdint>
#include <optional>

#include "devferry/array.hpp"

struct DLManagedTensor;
struct DLManagedTensorVersioned;

namespace devferry {

/// Wraps the tensor's memory as an array, which is read-only if the tensor is flagged so. Takes
/// ownership of the tensor, even if it throws, and calls the tensor's deleter once the array, its
/// views and all work on them are gone. On CUDA, every use of the array is ordered with the default
/// streams, in both directions. Throws `BufferError` for a malformed tensor, or for a version,
/// device or type that devferry does not support.
Array from_dlpack(DLManagedTensorVersioned* tensor);
Array from_dlpack(DLManagedTensor* tensor);

struct DlpackOptions {
  /// On CUDA, the consumer's stream. That stream waits for pending work, so that the caller does
  /// not have to. The value is a stream handle, 1 for the legacy stream, 2 for the per-thread
  /// stream, or -1 for no wait at all. By default the legacy stream waits, except for
  /// host-accessible memory, where the caller waits. Until the tensor's deleter runs, devferry's
  /// work on the memory is ordered with the consumer's in both directions. A handle need not stay
  /// valid after this call, so for a handle that means all of the GPU's streams.
  std::optional<std::int64_t> stream = std::nullopt;
  /// Export the array as host memory, downloading it if the host cannot access it.
  bool to_host = false;
  /// True always copies, and false never does. By default the array is copied only if it must be
  /// downloaded, has a non-native byte order, or has strides that are negative or not a multiple of
  /// the item size. A copied tensor has DLPack's flag for copies set.
  std::optional<bool> copy = std::nullopt;
};

/// Exports the array's memory as a tensor, ordered after pending work on that memory. The memory
/// stays valid until the tensor's deleter is called, which any thread may do. Throws `BufferError`
/// if DLPack cannot describe the array as asked.
DLManagedTensorVersioned* to_dlpack(const Array& array, const DlpackOptions& options = {});

}  // namespace devferry
