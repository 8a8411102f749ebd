// `cuGetProcAddress`, through which NVIDIA's own clients find every other entry point.
// cuda.core refuses a driver that lacks any documented function, so each of them is found. A call
// of one that the double does not model fails, and counts as a violation.

#include <cstring>
#include <string_view>
#include <vector>

#include "driver.hpp"
#include "streams.hpp"

// After driver.hpp, which includes cuda.h with the visibility that exports the entry points.
#include <cudaTypedefs.h>

namespace cuda_double {
namespace {

/// One ABI of a function.
struct EntryPoint {
  std::string_view name;
  int since = 0;
  void* legacy = nullptr;
  void* per_thread = nullptr;
};

template <auto Function, class... Arguments>
CUresult with_per_thread_stream(Arguments... arguments) {
  set_null_stream(CU_STREAM_PER_THREAD);
  const CUresult result = Function(arguments...);
  set_null_stream(CU_STREAM_LEGACY);
  return result;
}

/// `Pointer` is NVIDIA's type for that name and version, so the compiler checks the signature.
template <class Pointer, Pointer Function>
EntryPoint entry_point(std::string_view name, int since) {
  const Pointer per_thread = with_per_thread_stream<Function>;
  return {name, since, reinterpret_cast<void*>(Function), reinterpret_cast<void*>(per_thread)};
}

#define V1(name, since) entry_point<PFN_##name##_v##since, name>(#name, since)
#define V2(name, since) entry_point<PFN_##name##_v##since, name##_v2>(#name, since)

const std::vector<EntryPoint>& modelled() {
  static const auto* const entries = new std::vector<EntryPoint>{
      V1(cuCtxEnablePeerAccess, 4000),
      V1(cuCtxGetCurrent, 4000),
      V1(cuCtxGetDevice, 2000),
      V1(cuCtxGetStreamPriorityRange, 5050),
      V2(cuCtxPopCurrent, 4000),
      V2(cuCtxPushCurrent, 4000),
      V1(cuCtxRecordEvent, 12050),
      V1(cuCtxSetCurrent, 4000),
      V1(cuCtxSynchronize, 2000),
      V1(cuCtxWaitEvent, 12050),
      V1(cuDeviceCanAccessPeer, 4000),
      V1(cuDeviceGet, 2000),
      V1(cuDeviceGetAttribute, 2000),
      V1(cuDeviceGetCount, 2000),
      V1(cuDeviceGetName, 2000),
      V2(cuDeviceGetUuid, 11040),
      V2(cuDevicePrimaryCtxRelease, 11000),
      V1(cuDevicePrimaryCtxRetain, 7000),
      V2(cuDeviceTotalMem, 3020),
      V1(cuDriverGetVersion, 2020),
      V1(cuEventCreate, 2000),
      V2(cuEventDestroy, 4000),
      V1(cuEventQuery, 2000),
      V1(cuEventRecord, 2000),
      V1(cuEventSynchronize, 2000),
      V1(cuFuncGetAttribute, 2020),
      V1(cuFuncGetParamInfo, 12040),
      V1(cuGetErrorName, 6000),
      V1(cuGetErrorString, 6000),
      V1(cuGetExportTable, 3000),
      V2(cuGetProcAddress, 12000),
      V1(cuGraphDestroy, 10000),
      V1(cuInit, 2000),
      V1(cuLaunchKernel, 4000),
      V1(cuMemAddressFree, 10020),
      V1(cuMemAddressReserve, 10020),
      V2(cuMemAlloc, 3020),
      V1(cuMemAllocAsync, 11020),
      V1(cuMemAllocManaged, 6000),
      V1(cuMemCreate, 10020),
      V1(cuMemExportToShareableHandle, 10020),
      V2(cuMemFree, 3020),
      V1(cuMemFreeAsync, 11020),
      V1(cuMemFreeHost, 2000),
      V2(cuMemGetAddressRange, 3020),
      V1(cuMemGetAllocationGranularity, 10020),
      V2(cuMemGetInfo, 3020),
      V1(cuMemHostAlloc, 2020),
      V2(cuMemHostGetDevicePointer, 3020),
      V2(cuMemHostRegister, 6050),
      V1(cuMemHostUnregister, 4000),
      V1(cuMemImportFromShareableHandle, 10020),
      V1(cuMemMap, 10020),
      V1(cuMemPrefetchAsync, 8000),
      V1(cuMemRelease, 10020),
      V1(cuMemSetAccess, 10020),
      V1(cuMemUnmap, 10020),
      V2(cuMemcpy2DAsync, 3020),
      V2(cuMemcpy3DAsync, 3020),
      V1(cuMemcpyAsync, 4000),
      V2(cuMemcpyDtoD, 3020),
      V2(cuMemcpyDtoDAsync, 3020),
      V2(cuMemcpyDtoH, 3020),
      V2(cuMemcpyDtoHAsync, 3020),
      V2(cuMemcpyHtoD, 3020),
      V2(cuMemcpyHtoDAsync, 3020),
      V1(cuMemcpyPeerAsync, 4000),
      V2(cuMemsetD8, 3020),
      V1(cuMemsetD8Async, 3020),
      V1(cuModuleGetFunction, 2000),
      V1(cuModuleLoadData, 2000),
      V1(cuModuleUnload, 2000),
      V1(cuPointerGetAttribute, 4000),
      V1(cuPointerGetAttributes, 7000),
      V2(cuStreamBeginCapture, 10010),
      V1(cuStreamCreate, 2000),
      V1(cuStreamCreateWithPriority, 5050),
      V2(cuStreamDestroy, 4000),
      V1(cuStreamEndCapture, 10000),
      V1(cuStreamGetCtx, 9020),
      V1(cuStreamIsCapturing, 10000),
      V1(cuStreamQuery, 2000),
      V1(cuStreamSynchronize, 2000),
      V1(cuStreamWaitEvent, 3020),
      V1(cuThreadExchangeStreamCaptureMode, 10010),
  };
  return *entries;
}

#undef V1
#undef V2

CUresult refuse(const char* name) {
  return enter(name, [] {
    throw Outcome{CUDA_ERROR_NOT_SUPPORTED, "the double does not model this function"};
  });
}

struct Published {
  const char* name;
  int since;
  CUresult (*refusal)();  ///< The C calling convention lets it ignore the caller's arguments.
};

#define PUBLISHED(name, since) {#name, since, [] { return refuse(#name); }}
constexpr Published kPublished[] = {
#include "published.inc"
};
#undef PUBLISHED

void* address_of(const Published& function, bool per_thread) {
  for (const EntryPoint& entry : modelled()) {
    if (entry.name == function.name && entry.since == function.since) {
      return per_thread ? entry.per_thread : entry.legacy;
    }
  }
  return reinterpret_cast<void*>(function.refusal);
}

}  // namespace
}  // namespace cuda_double

using namespace cuda_double;

// This needs no `cuInit`, since it is how a client finds `cuInit`.
CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  *function = nullptr;
  if (version > driver_version() || flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const Published* newest = nullptr;
  auto result = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const Published& each : kPublished) {
    if (std::strcmp(each.name, name) != 0) continue;
    result = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    if (each.since <= version && (newest == nullptr || each.since > newest->since)) newest = &each;
  }
  if (newest != nullptr) {
    *function = address_of(*newest, flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    result = CU_GET_PROC_ADDRESS_SUCCESS;
  }
  if (status != nullptr) *status = result;
  return CUDA_SUCCESS;
}
