#pragma once

// Sharing memory with other libraries through DLPack 1.x. Include DLPack's own `dlpack.h` to look
// inside its structures; passing them along needs no more than this header.

#include <cstdint>
#include <optional>

#include "devferry/array.hpp"

struct DLManagedTensor;
struct DLManagedTensorVersioned;

namespace devferry {

/// An array over the tensor's memory, read-only if the tensor says so. It takes the tensor over,
/// even if it throws, and calls its deleter once the array, its views and all work on them are
/// gone. On CUDA it first waits for the legacy default stream. Throws `BufferError` for a version,
/// device or type that devferry lacks, or a malformed tensor.
Array from_dlpack(DLManagedTensorVersioned* tensor);
Array from_dlpack(DLManagedTensor* tensor);

struct DlpackOptions {
  /// On CUDA, the consumer's stream, which waits for pending work in place of the caller: a handle,
  /// 1 for the legacy stream, 2 for the per-thread one, or -1 for no wait at all. By default it is
  /// the legacy stream, but the caller waits for memory that the host can reach.
  std::optional<std::int64_t> stream = std::nullopt;
  /// Describe it as host memory, and download it if the host cannot reach it.
  bool to_host = false;
  /// True always copies, and false never does. By default it copies only for a download, a foreign
  /// byte order, or strides that are negative or not whole elements. A copy is flagged as one.
  std::optional<bool> copy = std::nullopt;
};

/// A tensor over the array's memory, ordered after pending work on it. The memory stays valid until
/// the tensor's deleter is called, which any thread may do. Throws `BufferError` if DLPack cannot
/// describe the array as asked.
DLManagedTensorVersioned* to_dlpack(const Array& array, const DlpackOptions& options = {});

}  // namespace devferry
