#pragma once

// Working with other libraries' contexts, memory, queues and events. Handles are passed as `void*`.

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

/// A buffer over the whole of a `cl_mem`, which must belong to the context of `device`. `owner`
/// keeps the memory valid.
Buffer import_memory(const Device& device, void* memory, std::shared_ptr<const void> owner);

/// A buffer over an SVM allocation in the context of `device`. OpenCL cannot report whether the
/// allocation is fine-grained, so host access is disallowed unless devferry allocated it.
Buffer import_svm(const Device& device, void* address, std::int64_t nbytes,
                  std::shared_ptr<const void> owner);

/// A queue that enqueues on a `cl_command_queue`. See `queue_for_foreign_stream` for its lifetime.
Queue queue_over(void* queue);

/// Orders later uses of `imported`, which must be a new buffer, after `events` and after the work
/// already on `queue`. From now on, `queue` also waits for any work that devferry queues on
/// `imported`. If `queue` is null, the thread that queues such work waits for it instead. This call
/// does not block.
void order_with_exporter(const Buffer& imported, const Layout& layout, void* queue,
                         std::span<void* const> events);

/// The first of those, for a buffer that may be in use.
void order_after_events(const Buffer& imported, const Layout& layout, void* queue,
                        std::span<void* const> events);

struct NativeDevice {
  void* context = nullptr;
  void* device = nullptr;
};

/// The handles behind an OpenCL device. They stay valid for as long as `device` does.
NativeDevice native_device(const Device& device);

}  // namespace devferry::detail::opencl
