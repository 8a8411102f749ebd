#pragma once

// The parts of the CUDA driver API and NVRTC that devferry uses, declared here so that it builds
// without a CUDA toolkit. tests/cpp/cuda_api_test.cpp checks every line against NVIDIA's headers.
// Function names are the exported symbols, including suffixes such as `_v2`, because most symbols
// without the suffix have an older ABI.

#include <array>
#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): NVIDIA's names.
struct CUarray_st;
struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;
struct _nvrtcProgram;
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace devferry::detail::cuda {

using Address = unsigned long long;

#define DEVFERRY_CUDA_CONSTANTS(X)                                                            \
  X(kSuccess, CUDA_SUCCESS, 0)                                                                \
  X(kInvalidValue, CUDA_ERROR_INVALID_VALUE, 1)                                               \
  X(kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY, 2)                                                \
  X(kNotInitialized, CUDA_ERROR_NOT_INITIALIZED, 3)                                           \
  X(kStubLibrary, CUDA_ERROR_STUB_LIBRARY, 34)                                                \
  X(kNoDevice, CUDA_ERROR_NO_DEVICE, 100)                                                     \
  X(kNotFound, CUDA_ERROR_NOT_FOUND, 500)                                                     \
  X(kNotReady, CUDA_ERROR_NOT_READY, 600)                                                     \
  X(kIllegalAddress, CUDA_ERROR_ILLEGAL_ADDRESS, 700)                                         \
  X(kLaunchTimeout, CUDA_ERROR_LAUNCH_TIMEOUT, 702)                                           \
  X(kAssert, CUDA_ERROR_ASSERT, 710)                                                          \
  X(kHardwareStackError, CUDA_ERROR_HARDWARE_STACK_ERROR, 714)                                \
  X(kLaunchFailed, CUDA_ERROR_LAUNCH_FAILED, 719)                                             \
  X(kCaptureUnsupported, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900)                          \
  X(kCaptureImplicit, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)                                \
  X(kMaxBlockDimX, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 2)                                    \
  X(kMaxBlockDimY, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 3)                                    \
  X(kMaxBlockDimZ, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 4)                                    \
  X(kMaxGridDimX, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 5)                                      \
  X(kMaxGridDimY, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 6)                                      \
  X(kMaxGridDimZ, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 7)                                      \
  X(kMaxPitch, CU_DEVICE_ATTRIBUTE_MAX_PITCH, 11)                                             \
  X(kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                       \
  X(kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                       \
  X(kManagedMemory, CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, 83)                                   \
  X(kConcurrentManagedAccess, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 89)              \
  X(kDescriptorHandles, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 103) \
  X(kAllocationPinned, CU_MEM_ALLOCATION_TYPE_PINNED, 1)                                      \
  X(kHandleIsDescriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 1)                         \
  X(kLocationIsDevice, CU_MEM_LOCATION_TYPE_DEVICE, 1)                                        \
  X(kMinimumGranularity, CU_MEM_ALLOC_GRANULARITY_MINIMUM, 0)                                 \
  X(kAccessRead, CU_MEM_ACCESS_FLAGS_PROT_READ, 1)                                            \
  X(kAccessReadWrite, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, 3)                                  \
  X(kPointerContext, CU_POINTER_ATTRIBUTE_CONTEXT, 1)                                         \
  X(kPointerMemoryType, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2)                                  \
  X(kPointerOnDevice, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 3)                                 \
  X(kPointerIsManaged, CU_POINTER_ATTRIBUTE_IS_MANAGED, 8)                                    \
  X(kPointerDeviceOrdinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                            \
  X(kPointerRangeStart, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11)                            \
  X(kPointerRangeSize, CU_POINTER_ATTRIBUTE_RANGE_SIZE, 12)                                   \
  X(kHostMemory, CU_MEMORYTYPE_HOST, 1)                                                       \
  X(kUnifiedMemory, CU_MEMORYTYPE_UNIFIED, 4)                                                 \
  X(kHostAllocPortable, CU_MEMHOSTALLOC_PORTABLE, 1)                                          \
  X(kHostAllocDeviceMap, CU_MEMHOSTALLOC_DEVICEMAP, 2)                                        \
  X(kAttachGlobal, CU_MEM_ATTACH_GLOBAL, 1)                                                   \
  X(kCpuDevice, CU_DEVICE_CPU, -1)                                                            \
  X(kStreamNonBlocking, CU_STREAM_NON_BLOCKING, 1)                                            \
  X(kNotCapturing, CU_STREAM_CAPTURE_STATUS_NONE, 0)                                          \
  X(kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                   \
  X(kEventDisableTiming, CU_EVENT_DISABLE_TIMING, 2)                                          \
  X(kFunctionMaxThreads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 0)                          \
  X(kNvrtcSuccess, NVRTC_SUCCESS, 0)

#define DEVFERRY_DEFINE_CONSTANT(name, official, value) inline constexpr int name = value;
DEVFERRY_CUDA_CONSTANTS(DEVFERRY_DEFINE_CONSTANT)
#undef DEVFERRY_DEFINE_CONSTANT

/// `CUDA_MEMCPY2D`.
struct Copy2D {
  struct Side {
    std::size_t x = 0;
    std::size_t y = 0;
    int memory_type = 0;
    void* host = nullptr;
    Address device = 0;
    CUarray_st* array = nullptr;
    std::size_t pitch = 0;
  };
  Side src;
  Side dst;
  std::size_t width = 0;
  std::size_t height = 0;
};

/// `CUDA_MEMCPY3D`.
struct Copy3D {
  struct Side {
    std::size_t x = 0;
    std::size_t y = 0;
    std::size_t z = 0;
    std::size_t level = 0;
    int memory_type = 0;
    void* host = nullptr;
    Address device = 0;
    CUarray_st* array = nullptr;
    void* reserved = nullptr;
    std::size_t pitch = 0;
    std::size_t slice_rows = 0;
  };
  Side src;
  Side dst;
  std::size_t width = 0;
  std::size_t height = 0;
  std::size_t depth = 0;
};

/// `CUuuid`.
struct Uuid {
  std::array<char, 16> bytes = {};
};

/// `CUmemLocation`.
struct MemoryLocation {
  int type = kLocationIsDevice;
  int ordinal = 0;
};

/// `CUmemAllocationProp`.
struct AllocationProperties {
  int type = kAllocationPinned;
  int handle_types = kHandleIsDescriptor;
  MemoryLocation location = {};
  void* for_windows = nullptr;
  std::array<unsigned char, 8> flags = {};
};

/// `CUmemAccessDesc`.
struct AccessRule {
  MemoryLocation location = {};
  int flags = 0;
};

using AllocationHandle = unsigned long long;

// Each entry is a symbol, its result and its parameters. Enumerations are passed as `int`.
// clang-format off
#define DEVFERRY_CUDA_FUNCTIONS(X)                                                        \
  X(cuCtxEnablePeerAccess, int, CUctx_st*, unsigned)                                      \
  X(cuCtxGetCurrent, int, CUctx_st**)                                                     \
  X(cuCtxGetDevice, int, int*)                                                            \
  X(cuCtxPopCurrent_v2, int, CUctx_st**)                                                  \
  X(cuCtxPushCurrent_v2, int, CUctx_st*)                                                  \
  X(cuCtxSynchronize, int)                                                                \
  X(cuDeviceCanAccessPeer, int, int*, int, int)                                           \
  X(cuDeviceGet, int, int*, int)                                                          \
  X(cuDeviceGetAttribute, int, int*, int, int)                                            \
  X(cuDeviceGetCount, int, int*)                                                          \
  X(cuDeviceGetName, int, char*, int, int)                                                \
  X(cuDeviceGetUuid_v2, int, Uuid*, int)                                                  \
  X(cuDevicePrimaryCtxRetain, int, CUctx_st**, int)                                       \
  X(cuDeviceTotalMem_v2, int, std::size_t*, int)                                          \
  X(cuDriverGetVersion, int, int*)                                                        \
  X(cuEventCreate, int, CUevent_st**, unsigned)                                           \
  X(cuEventDestroy_v2, int, CUevent_st*)                                                  \
  X(cuEventQuery, int, CUevent_st*)                                                       \
  X(cuEventRecord, int, CUevent_st*, CUstream_st*)                                        \
  X(cuEventSynchronize, int, CUevent_st*)                                                 \
  X(cuFuncGetAttribute, int, int*, int, CUfunc_st*)                                       \
  X(cuGetErrorName, int, int, const char**)                                               \
  X(cuGetErrorString, int, int, const char**)                                             \
  X(cuInit, int, unsigned)                                                                \
  X(cuLaunchKernel, int, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned,    \
    unsigned, unsigned, CUstream_st*, void**, void**)                                     \
  X(cuMemAddressFree, int, Address, std::size_t)                                          \
  X(cuMemAddressReserve, int, Address*, std::size_t, std::size_t, Address,                \
    unsigned long long)                                                                   \
  X(cuMemAllocManaged, int, Address*, std::size_t, unsigned)                              \
  X(cuMemAlloc_v2, int, Address*, std::size_t)                                            \
  X(cuMemCreate, int, AllocationHandle*, std::size_t, const AllocationProperties*,        \
    unsigned long long)                                                                   \
  X(cuMemExportToShareableHandle, int, void*, AllocationHandle, int, unsigned long long)  \
  X(cuMemFreeHost, int, void*)                                                            \
  X(cuMemFree_v2, int, Address)                                                           \
  X(cuMemGetAllocationGranularity, int, std::size_t*, const AllocationProperties*, int)   \
  X(cuMemGetInfo_v2, int, std::size_t*, std::size_t*)                                     \
  X(cuMemHostAlloc, int, void**, std::size_t, unsigned)                                   \
  X(cuMemImportFromShareableHandle, int, AllocationHandle*, void*, int)                   \
  X(cuMemMap, int, Address, std::size_t, std::size_t, AllocationHandle,                   \
    unsigned long long)                                                                   \
  X(cuMemPrefetchAsync, int, Address, std::size_t, int, CUstream_st*)                     \
  X(cuMemRelease, int, AllocationHandle)                                                  \
  X(cuMemSetAccess, int, Address, std::size_t, const AccessRule*, std::size_t)            \
  X(cuMemUnmap, int, Address, std::size_t)                                                \
  X(cuMemcpy2DAsync_v2, int, const Copy2D*, CUstream_st*)                                 \
  X(cuMemcpy3DAsync_v2, int, const Copy3D*, CUstream_st*)                                 \
  X(cuMemcpyAsync, int, Address, Address, std::size_t, CUstream_st*)                      \
  X(cuMemcpyPeerAsync, int, Address, CUctx_st*, Address, CUctx_st*, std::size_t,          \
    CUstream_st*)                                                                         \
  X(cuMemsetD8Async, int, Address, unsigned char, std::size_t, CUstream_st*)              \
  X(cuModuleGetFunction, int, CUfunc_st**, CUmod_st*, const char*)                        \
  X(cuModuleLoadData, int, CUmod_st**, const void*)                                       \
  X(cuModuleUnload, int, CUmod_st*)                                                       \
  X(cuPointerGetAttributes, int, unsigned, int*, void**, Address)                         \
  X(cuStreamCreate, int, CUstream_st**, unsigned)                                         \
  X(cuStreamDestroy_v2, int, CUstream_st*)                                                \
  X(cuStreamGetCtx, int, CUstream_st*, CUctx_st**)                                        \
  X(cuStreamIsCapturing, int, CUstream_st*, int*)                                         \
  X(cuStreamSynchronize, int, CUstream_st*)                                               \
  X(cuStreamWaitEvent, int, CUstream_st*, CUevent_st*, unsigned)                          \
  X(cuThreadExchangeStreamCaptureMode, int, int*)

// These functions are null in older drivers. The first two came with CUDA 12.5, the last with 12.4.
#define DEVFERRY_LATER_CUDA_FUNCTIONS(X)                                                  \
  X(cuCtxRecordEvent, int, CUctx_st*, CUevent_st*)                                        \
  X(cuCtxWaitEvent, int, CUctx_st*, CUevent_st*)                                          \
  X(cuFuncGetParamInfo, int, CUfunc_st*, std::size_t, std::size_t*, std::size_t*)

#define DEVFERRY_NVRTC_FUNCTIONS(X)                                                       \
  X(nvrtcCompileProgram, int, _nvrtcProgram*, int, const char* const*)                    \
  X(nvrtcCreateProgram, int, _nvrtcProgram**, const char*, const char*, int,              \
    const char* const*, const char* const*)                                               \
  X(nvrtcDestroyProgram, int, _nvrtcProgram**)                                            \
  X(nvrtcGetCUBIN, int, _nvrtcProgram*, char*)                                            \
  X(nvrtcGetCUBINSize, int, _nvrtcProgram*, std::size_t*)                                 \
  X(nvrtcGetErrorString, const char*, int)                                                \
  X(nvrtcGetNumSupportedArchs, int, int*)                                                 \
  X(nvrtcGetPTX, int, _nvrtcProgram*, char*)                                              \
  X(nvrtcGetPTXSize, int, _nvrtcProgram*, std::size_t*)                                   \
  X(nvrtcGetProgramLog, int, _nvrtcProgram*, char*)                                       \
  X(nvrtcGetProgramLogSize, int, _nvrtcProgram*, std::size_t*)                            \
  X(nvrtcGetSupportedArchs, int, int*)                                                    \
  X(nvrtcVersion, int, int*, int*)
// clang-format on

#define DEVFERRY_DECLARE_FUNCTION(name, Result, ...) Result (*name)(__VA_ARGS__) = nullptr;
struct DriverApi {
  DEVFERRY_CUDA_FUNCTIONS(DEVFERRY_DECLARE_FUNCTION)
  DEVFERRY_LATER_CUDA_FUNCTIONS(DEVFERRY_DECLARE_FUNCTION)
};
struct NvrtcApi {
  DEVFERRY_NVRTC_FUNCTIONS(DEVFERRY_DECLARE_FUNCTION)
};
#undef DEVFERRY_DECLARE_FUNCTION

/// For use with the lists above, where `api` and a `SharedLibrary` named `library` are in scope.
#define DEVFERRY_BIND_FUNCTION(name, Result, ...) \
  api.name = library.get<Result(__VA_ARGS__)>(#name);
#define DEVFERRY_BIND_IF_PRESENT(name, Result, ...) \
  api.name = library.find<Result(__VA_ARGS__)>(#name);

}  // namespace devferry::detail::cuda
