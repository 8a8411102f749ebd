#pragma once

// The part of OpenCL that devferry uses, declared here so that building needs no OpenCL headers.
// The lists are macros so that a test can compare every entry with the official header.

#include <cstddef>
#include <cstdint>
#include <memory>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): OpenCL's own names.
struct _cl_platform_id;
struct _cl_device_id;
struct _cl_context;
struct _cl_command_queue;
struct _cl_mem;
struct _cl_program;
struct _cl_kernel;
struct _cl_event;
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace devferry::detail::opencl {

using PlatformId = _cl_platform_id*;
using DeviceId = _cl_device_id*;
using ContextId = _cl_context*;
using QueueId = _cl_command_queue*;
using MemId = _cl_mem*;
using ProgramId = _cl_program*;
using KernelId = _cl_kernel*;
using EventId = _cl_event*;
using Status = std::int32_t;
using Uint = std::uint32_t;
using Flags = std::uint64_t;
using Size = std::size_t;

// clang-format off
#define DEVFERRY_OPENCL_CONSTANTS(X) \
  X(Status, kSuccess, CL_SUCCESS, 0) \
  X(Status, kComplete, CL_COMPLETE, 0) \
  X(Status, kAllocationFailure, CL_MEM_OBJECT_ALLOCATION_FAILURE, -4) \
  X(Status, kOutOfResources, CL_OUT_OF_RESOURCES, -5) \
  X(Status, kOutOfHostMemory, CL_OUT_OF_HOST_MEMORY, -6) \
  X(Flags, kDeviceTypeGpu, CL_DEVICE_TYPE_GPU, 1 << 2) \
  X(Flags, kDeviceTypeAll, CL_DEVICE_TYPE_ALL, 0xFFFFFFFF) \
  X(Uint, kPlatformVersion, CL_PLATFORM_VERSION, 0x0901) \
  X(Uint, kPlatformName, CL_PLATFORM_NAME, 0x0902) \
  X(Uint, kDeviceType, CL_DEVICE_TYPE, 0x1000) \
  X(Uint, kDeviceMaxWorkItemSizes, CL_DEVICE_MAX_WORK_ITEM_SIZES, 0x1005) \
  X(Uint, kDeviceMaxMemAllocSize, CL_DEVICE_MAX_MEM_ALLOC_SIZE, 0x1010) \
  X(Uint, kDeviceSingleFpConfig, CL_DEVICE_SINGLE_FP_CONFIG, 0x101B) \
  X(Flags, kFpCorrectlyRoundedDivideSqrt, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, 1 << 7) \
  X(Uint, kDeviceCompilerAvailable, CL_DEVICE_COMPILER_AVAILABLE, 0x1028) \
  X(Uint, kDeviceName, CL_DEVICE_NAME, 0x102B) \
  X(Uint, kDriverVersion, CL_DRIVER_VERSION, 0x102D) \
  X(Uint, kDeviceVersion, CL_DEVICE_VERSION, 0x102F) \
  X(Uint, kDevicePlatform, CL_DEVICE_PLATFORM, 0x1031) \
  X(Uint, kDeviceHostUnifiedMemory, CL_DEVICE_HOST_UNIFIED_MEMORY, 0x1035) \
  X(Uint, kDeviceSvmCapabilities, CL_DEVICE_SVM_CAPABILITIES, 0x1053) \
  X(Flags, kSvmCoarseGrain, CL_DEVICE_SVM_COARSE_GRAIN_BUFFER, 1 << 0) \
  X(Flags, kSvmFineGrain, CL_DEVICE_SVM_FINE_GRAIN_BUFFER, 1 << 1) \
  X(Uint, kContextDevices, CL_CONTEXT_DEVICES, 0x1081) \
  X(Uint, kContextPlatform, CL_CONTEXT_PLATFORM, 0x1084) \
  X(Uint, kQueueContext, CL_QUEUE_CONTEXT, 0x1090) \
  X(Uint, kQueueDevice, CL_QUEUE_DEVICE, 0x1091) \
  X(Uint, kQueueProperties, CL_QUEUE_PROPERTIES, 0x1093) \
  X(Flags, kQueueOutOfOrder, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, 1 << 0) \
  X(Flags, kMemReadWrite, CL_MEM_READ_WRITE, 1 << 0) \
  X(Flags, kMemWriteOnly, CL_MEM_WRITE_ONLY, 1 << 1) \
  X(Flags, kMemReadOnly, CL_MEM_READ_ONLY, 1 << 2) \
  X(Flags, kMemHostWriteOnly, CL_MEM_HOST_WRITE_ONLY, 1 << 7) \
  X(Flags, kMemHostReadOnly, CL_MEM_HOST_READ_ONLY, 1 << 8) \
  X(Flags, kMemHostNoAccess, CL_MEM_HOST_NO_ACCESS, 1 << 9) \
  X(Flags, kMemUseHostPtr, CL_MEM_USE_HOST_PTR, 1 << 3) \
  X(Flags, kMemAllocHostPtr, CL_MEM_ALLOC_HOST_PTR, 1 << 4) \
  X(Flags, kMemSvmFineGrain, CL_MEM_SVM_FINE_GRAIN_BUFFER, 1 << 10) \
  X(Uint, kMemFlags, CL_MEM_FLAGS, 0x1101) \
  X(Uint, kMemSize, CL_MEM_SIZE, 0x1102) \
  X(Uint, kMemHostPtr, CL_MEM_HOST_PTR, 0x1103) \
  X(Uint, kMemContext, CL_MEM_CONTEXT, 0x1106) \
  X(Uint, kMemParent, CL_MEM_ASSOCIATED_MEMOBJECT, 0x1107) \
  X(Uint, kMemOffset, CL_MEM_OFFSET, 0x1108) \
  X(Uint, kMemUsesSvm, CL_MEM_USES_SVM_POINTER, 0x1109) \
  X(Flags, kMigrateWithoutContent, CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED, 1 << 1) \
  X(Flags, kMapRead, CL_MAP_READ, 1 << 0) \
  X(Flags, kMapWrite, CL_MAP_WRITE, 1 << 1) \
  X(Uint, kProgramDevices, CL_PROGRAM_DEVICES, 0x1163) \
  X(Uint, kProgramBinarySizes, CL_PROGRAM_BINARY_SIZES, 0x1165) \
  X(Uint, kProgramBinaries, CL_PROGRAM_BINARIES, 0x1166) \
  X(Uint, kProgramBuildLog, CL_PROGRAM_BUILD_LOG, 0x1183) \
  X(Uint, kKernelWorkGroupSize, CL_KERNEL_WORK_GROUP_SIZE, 0x11B0) \
  X(Uint, kEventStatus, CL_EVENT_COMMAND_EXECUTION_STATUS, 0x11D3)

// OpenCL 1.2.
#define DEVFERRY_OPENCL_FUNCTIONS(X) \
  X(clGetPlatformIDs, Status(Uint, PlatformId*, Uint*)) \
  X(clGetPlatformInfo, Status(PlatformId, Uint, Size, void*, Size*)) \
  X(clGetExtensionFunctionAddressForPlatform, void*(PlatformId, const char*)) \
  X(clGetDeviceIDs, Status(PlatformId, Flags, Uint, DeviceId*, Uint*)) \
  X(clGetDeviceInfo, Status(DeviceId, Uint, Size, void*, Size*)) \
  X(clCreateContext, ContextId(const std::intptr_t*, Uint, const DeviceId*, \
                               void (*)(const char*, const void*, Size, void*), void*, Status*)) \
  X(clGetContextInfo, Status(ContextId, Uint, Size, void*, Size*)) \
  X(clRetainContext, Status(ContextId)) \
  X(clReleaseContext, Status(ContextId)) \
  X(clCreateCommandQueue, QueueId(ContextId, DeviceId, Flags, Status*)) \
  X(clGetCommandQueueInfo, Status(QueueId, Uint, Size, void*, Size*)) \
  X(clRetainCommandQueue, Status(QueueId)) \
  X(clReleaseCommandQueue, Status(QueueId)) \
  X(clFlush, Status(QueueId)) \
  X(clFinish, Status(QueueId)) \
  X(clCreateBuffer, MemId(ContextId, Flags, Size, void*, Status*)) \
  X(clGetMemObjectInfo, Status(MemId, Uint, Size, void*, Size*)) \
  X(clSetMemObjectDestructorCallback, Status(MemId, void (*)(MemId, void*), void*)) \
  X(clRetainMemObject, Status(MemId)) \
  X(clReleaseMemObject, Status(MemId)) \
  X(clEnqueueReadBuffer, Status(QueueId, MemId, Uint, Size, Size, void*, DEVFERRY_OPENCL_EVENTS)) \
  X(clEnqueueWriteBuffer, Status(QueueId, MemId, Uint, Size, Size, const void*, \
                                 DEVFERRY_OPENCL_EVENTS)) \
  X(clEnqueueCopyBuffer, Status(QueueId, MemId, MemId, Size, Size, Size, DEVFERRY_OPENCL_EVENTS)) \
  X(clEnqueueReadBufferRect, Status(QueueId, MemId, Uint, DEVFERRY_OPENCL_RECT, void*, \
                                    DEVFERRY_OPENCL_EVENTS)) \
  X(clEnqueueWriteBufferRect, Status(QueueId, MemId, Uint, DEVFERRY_OPENCL_RECT, const void*, \
                                     DEVFERRY_OPENCL_EVENTS)) \
  X(clEnqueueCopyBufferRect, Status(QueueId, MemId, MemId, DEVFERRY_OPENCL_RECT, \
                                    DEVFERRY_OPENCL_EVENTS)) \
  X(clEnqueueFillBuffer, Status(QueueId, MemId, const void*, Size, Size, Size, \
                                DEVFERRY_OPENCL_EVENTS)) \
  X(clEnqueueMapBuffer, void*(QueueId, MemId, Uint, Flags, Size, Size, DEVFERRY_OPENCL_EVENTS, \
                              Status*)) \
  X(clEnqueueMigrateMemObjects, Status(QueueId, Uint, const MemId*, Flags, DEVFERRY_OPENCL_EVENTS)) \
  X(clEnqueueUnmapMemObject, Status(QueueId, MemId, void*, DEVFERRY_OPENCL_EVENTS)) \
  X(clEnqueueNDRangeKernel, Status(QueueId, KernelId, Uint, const Size*, const Size*, const Size*, \
                                   DEVFERRY_OPENCL_EVENTS)) \
  X(clEnqueueMarkerWithWaitList, Status(QueueId, DEVFERRY_OPENCL_EVENTS)) \
  X(clEnqueueBarrierWithWaitList, Status(QueueId, DEVFERRY_OPENCL_EVENTS)) \
  X(clCreateUserEvent, EventId(ContextId, Status*)) \
  X(clSetUserEventStatus, Status(EventId, Status)) \
  X(clGetEventInfo, Status(EventId, Uint, Size, void*, Size*)) \
  X(clWaitForEvents, Status(Uint, const EventId*)) \
  X(clReleaseEvent, Status(EventId)) \
  X(clCreateProgramWithSource, ProgramId(ContextId, Uint, const char**, const Size*, Status*)) \
  X(clCreateProgramWithBinary, ProgramId(ContextId, Uint, const DeviceId*, const Size*, \
                                         const unsigned char**, Status*, Status*)) \
  X(clBuildProgram, Status(ProgramId, Uint, const DeviceId*, const char*, \
                           void (*)(ProgramId, void*), void*)) \
  X(clGetProgramInfo, Status(ProgramId, Uint, Size, void*, Size*)) \
  X(clGetProgramBuildInfo, Status(ProgramId, DeviceId, Uint, Size, void*, Size*)) \
  X(clReleaseProgram, Status(ProgramId)) \
  X(clCreateKernel, KernelId(ProgramId, const char*, Status*)) \
  X(clGetKernelWorkGroupInfo, Status(KernelId, DeviceId, Uint, Size, void*, Size*)) \
  X(clSetKernelArg, Status(KernelId, Uint, Size, const void*)) \
  X(clReleaseKernel, Status(KernelId))

// OpenCL 2.0. These functions are null if the loader is older.
#define DEVFERRY_OPENCL_OPTIONAL_FUNCTIONS(X) \
  X(clSVMAlloc, void*(ContextId, Flags, Size, Uint)) \
  X(clSVMFree, void(ContextId, void*))

// Two origins, the region, then a row and a slice pitch for each side.
#define DEVFERRY_OPENCL_RECT const Size*, const Size*, const Size*, Size, Size, Size, Size
// The wait list, then the command's own event.
#define DEVFERRY_OPENCL_EVENTS Uint, const EventId*, EventId*
// clang-format on

#define DEVFERRY_DECLARE(type, name, official, value) inline constexpr type name = (value);
DEVFERRY_OPENCL_CONSTANTS(DEVFERRY_DECLARE)
#undef DEVFERRY_DECLARE

struct Api {
#define DEVFERRY_DECLARE(name, signature) std::add_pointer_t<signature> name = nullptr;
  DEVFERRY_OPENCL_FUNCTIONS(DEVFERRY_DECLARE)
  DEVFERRY_OPENCL_OPTIONAL_FUNCTIONS(DEVFERRY_DECLARE)
#undef DEVFERRY_DECLARE
};

/// Opens the ICD loader on first use. Throws `DeviceError` if it is not installed.
const Api& api();

/// False in a child process that was forked after `api()`, where any OpenCL call could hang.
bool is_driver_usable();

/// Throws `OutOfMemoryError` or `DeviceError`, naming `call`, unless `status` is success.
void check(Status status, const char* call);

/// Takes ownership of one reference to an OpenCL object.
template <class Object>
std::shared_ptr<Object> own(Object* object, Status (*release)(Object*)) {
  return {object, [release](Object* owned) {
            if (owned != nullptr && is_driver_usable()) release(owned);
          }};
}

}  // namespace devferry::detail::opencl
