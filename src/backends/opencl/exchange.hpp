#pragma once

// Other libraries' contexts, memory, queues and events. Handles are passed as `void*`.

#include <cstdint>
#include <memory>
#include <span>

#include "devferry/buffer.hpp"
#include "devferry/layout.hpp"
#include "devferry/queue.hpp"

namespace devferry::detail::opencl {

/// The device of a `cl_command_queue`, in that queue's context.
Device device_of_queue(void* queue);

/// The first device of a `cl_context`, in that context.
Device device_of_context(void* context);

/// All of a `cl_mem` of `device`'s context, which `owner` keeps valid.
Buffer import_memory(const Device& device, void* memory, std::shared_ptr<const void> owner);

/// An SVM allocation of `device`'s context. OpenCL cannot tell whether it is fine-grained, so the
/// host is kept away from it unless devferry allocated it.
Buffer import_svm(const Device& device, void* address, std::int64_t nbytes,
                  std::shared_ptr<const void> owner);

/// A queue that enqueues on a `cl_command_queue`, as `borrow_queue` gives it.
Queue queue_over(void* queue);

/// Puts later use of `imported`, whose buffer is new, behind `events` and the work that is on
/// `queue` now. From now on `queue` waits for queued work on it; if `queue` is null, whoever queues
/// such work waits instead. Does not block.
void order_with_exporter(const Buffer& imported, const Layout& layout, void* queue,
                         std::span<void* const> events);

struct NativeDevice {
  void* context = nullptr;
  void* device = nullptr;
};

/// The handles behind an OpenCL device. They are valid for as long as it is.
NativeDevice native_device(const Device& device);

}  // namespace devferry::detail::opencl
