// Devices, their primary contexts, and each thread's stack of current contexts.

#include <algorithm>
#include <array>
#include <cstdio>

#include "driver.hpp"
#include "memory.hpp"

namespace cuda_double {
namespace {

/// The architectures differ, so that a cubin of one device does not load on the other.
struct Devices {
  std::array<Context, 2> contexts = {{{0, 80}, {1, 90}}};
};

/// This type has no destructor, because a thread may still call the driver after its thread-local
/// destructors have run.
struct ContextStack {
  std::array<Context*, 16> entries;
  std::size_t depth;

  Context* top() const { return depth > 0 ? entries.at(depth - 1) : nullptr; }
};
thread_local ContextStack current_contexts;

int device_count() { return static_cast<int>(std::min<std::int64_t>(setting("DEVICES", 2), 2)); }

std::int64_t attribute_of(const Context& device, CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
      return kMaxBlockThreads;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
      return 2147483647;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
      return setting("MAX_PITCH", kMaxPitch);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return device.architecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return device.architecture % 10;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return setting("EXPORTABLE", 1);
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
      return setting("CONCURRENT_MANAGED", 1);
    default:
      throw Outcome{CUDA_ERROR_INVALID_VALUE, "the double does not model this attribute"};
  }
}

}  // namespace

Context& primary_context(CUdevice device) {
  require(device >= 0 && device < device_count(), CUDA_ERROR_INVALID_DEVICE, "no such device");
  return immortal<Devices>().contexts.at(device);
}

Context& context_of(CUcontext handle) {
  for (Context& context : immortal<Devices>().contexts) {
    if (reinterpret_cast<CUcontext>(&context) == handle && context.retained > 0) return context;
  }
  throw Outcome{CUDA_ERROR_INVALID_CONTEXT, "unknown or released context"};
}

Context& current_context() {
  require(current_contexts.depth > 0, CUDA_ERROR_INVALID_CONTEXT, "no context is current");
  Context& context = context_of(reinterpret_cast<CUcontext>(current_contexts.top()));
  check_fault(context);
  return context;
}

}  // namespace cuda_double

using namespace cuda_double;

CUresult cuDeviceGetCount(int* count) {
  return enter(__func__, [&] { *count = device_count(); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return enter(__func__, [&] { *device = primary_context(ordinal).ordinal; });
}

CUresult cuDeviceGetName(char* name, int capacity, CUdevice device) {
  return enter(__func__, [&] {
    std::snprintf(name, capacity, "CUDA double (sm_%d)", primary_context(device).architecture);
  });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return enter(__func__, [&] {
    std::snprintf(uuid->bytes, sizeof uuid->bytes, "CUDA double %03d",
                  serial_number(primary_context(device)));
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return enter(__func__, [&] {
    *value = static_cast<int>(attribute_of(primary_context(device), attribute));
  });
}

CUresult cuDeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
  return enter(__func__, [&] {
    const bool distinct = &primary_context(device) != &primary_context(peer);
    *possible = distinct ? static_cast<int>(setting("PEER_ACCESS", 1)) : 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return enter(__func__, [&] {
    Context& context = primary_context(device);
    ++context.retained;
    *handle = reinterpret_cast<CUcontext>(&context);
  });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return enter(__func__, [&] {
    Context& context = primary_context(device);
    require(context.retained > 0, CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    if (--context.retained == 0) free_memory_of(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return enter(__func__, [&] { *handle = reinterpret_cast<CUcontext>(current_contexts.top()); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return enter(__func__, [&] { *device = current_context().ordinal; });
}

CUresult cuCtxPushCurrent_v2(CUcontext handle) {
  return enter(__func__, [&] {
    ContextStack& stack = current_contexts;
    require(stack.depth < stack.entries.size(), CUDA_ERROR_INVALID_VALUE, "pushes without pops");
    stack.entries.at(stack.depth) = &context_of(handle);
    ++stack.depth;
  });
}

CUresult cuCtxPopCurrent_v2(CUcontext* handle) {
  return enter(__func__, [&] {
    require(current_contexts.depth > 0, CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    if (handle != nullptr) *handle = reinterpret_cast<CUcontext>(current_contexts.top());
    --current_contexts.depth;
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return enter(__func__, [&] {
    Context* context = handle != nullptr ? &context_of(handle) : nullptr;
    ContextStack& stack = current_contexts;
    if (stack.depth > 0) --stack.depth;
    if (context != nullptr) stack.entries.at(stack.depth++) = context;
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned int flags) {
  return enter(__func__, [&] {
    Context& context = current_context();
    const Context* peer = &context_of(handle);
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "flags must be 0");
    require(peer != &context && setting("PEER_ACCESS", 1) != 0, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
            "these devices are not peers");
    if (std::ranges::count(context.peers, peer) > 0) {
      throw Outcome{CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED};
    }
    context.peers.push_back(peer);
  });
}
