#pragma once

// The part of dpctl's C library that devferry uses, declared here so that building needs no SYCL
// compiler or header. The lists are macros so that a test can compare them with dpctl's headers.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

struct DPCTLOpaqueSyclContext;
struct DPCTLOpaqueSyclDevice;
struct DPCTLOpaqueSyclDeviceSelector;
struct DPCTLOpaqueSyclEvent;
struct DPCTLOpaqueSyclKernel;
struct DPCTLOpaqueSyclKernelBundle;
struct DPCTLOpaqueSyclQueue;
struct DPCTLOpaqueSyclRawKernelArg;
struct DPCTLOpaqueSyclUSM;
struct DPCTLDeviceVector;

namespace devferry::detail::sycl {

using ContextRef = DPCTLOpaqueSyclContext*;
using DeviceRef = DPCTLOpaqueSyclDevice*;
using SelectorRef = DPCTLOpaqueSyclDeviceSelector*;
using EventRef = DPCTLOpaqueSyclEvent*;
using KernelRef = DPCTLOpaqueSyclKernel*;
using BundleRef = DPCTLOpaqueSyclKernelBundle*;
using QueueRef = DPCTLOpaqueSyclQueue*;
using RawArgumentRef = DPCTLOpaqueSyclRawKernelArg*;
using UsmRef = DPCTLOpaqueSyclUSM*;
using DeviceListRef = DPCTLDeviceVector*;
using Size = std::size_t;
/// Any of dpctl's enumerations.
using Enum = std::uint32_t;

/// dpctl's `MDLocalAccessor`: the type and shape of an argument in local memory.
struct LocalAccessor {
  Size rank;
  Enum type;
  Size extent0, extent1, extent2;
};

// clang-format off
#define DEVFERRY_SYCL_CONSTANTS(X) \
  X(kUsmUnknown, DPCTL_USM_UNKNOWN, 0) \
  X(kUsmDevice, DPCTL_USM_DEVICE, 1) \
  X(kUsmShared, DPCTL_USM_SHARED, 2) \
  X(kUsmHost, DPCTL_USM_HOST, 3) \
  X(kOpenClBackend, DPCTL_OPENCL, 1 << 18) \
  X(kAllBackends, DPCTL_ALL_BACKENDS, 31 << 16) \
  X(kAllDeviceTypes, DPCTL_ALL, 63) \
  X(kPointerArgument, DPCTL_VOID_PTR, 10) \
  X(kLocalArgument, DPCTL_LOCAL_ACCESSOR, 11) \
  X(kUint64Type, DPCTL_UINT64_T, 7) \
  X(kRawArgument, DPCTL_RAW_KERNEL_ARG, 13) \
  X(kDeviceAllocations, usm_device_allocations, 12) \
  X(kHostAllocations, usm_host_allocations, 13) \
  X(kSharedAllocations, usm_shared_allocations, 14) \
  X(kInOrder, DPCTL_IN_ORDER, 1 << 1) \
  X(kUnknownStatus, DPCTL_UNKNOWN_STATUS, 0) \
  X(kComplete, DPCTL_COMPLETE, 3)

#define DEVFERRY_SYCL_FUNCTIONS(X) \
  X(DPCTLCString_Delete, void(const char*)) \
  X(DPCTLSize_t_Array_Delete, void(Size*)) \
  X(DPCTLDeviceMgr_GetDevices, DeviceListRef(int)) \
  X(DPCTLDeviceMgr_GetCachedContext, ContextRef(DeviceRef)) \
  X(DPCTLDeviceVector_Size, Size(DeviceListRef)) \
  X(DPCTLDeviceVector_GetAt, DeviceRef(DeviceListRef, Size)) \
  X(DPCTLDeviceVector_Delete, void(DeviceListRef)) \
  X(DPCTLFilterSelector_Create, SelectorRef(const char*)) \
  X(DPCTLDeviceSelector_Delete, void(SelectorRef)) \
  X(DPCTLDevice_CreateFromSelector, DeviceRef(SelectorRef)) \
  X(DPCTLDevice_GetParentDevice, DeviceRef(DeviceRef)) \
  X(DPCTLDevice_AreEq, bool(DeviceRef, DeviceRef)) \
  X(DPCTLDevice_HasAspect, bool(DeviceRef, Enum)) \
  X(DPCTLDevice_IsCPU, bool(DeviceRef)) \
  X(DPCTLDevice_IsGPU, bool(DeviceRef)) \
  X(DPCTLDevice_GetBackend, Enum(DeviceRef)) \
  X(DPCTLDevice_GetName, const char*(DeviceRef)) \
  X(DPCTLDevice_GetMaxMemAllocSize, std::uint64_t(DeviceRef)) \
  X(DPCTLDevice_GetMaxWorkItemSizes3d, Size*(DeviceRef)) \
  X(DPCTLDevice_Delete, void(DeviceRef)) \
  X(DPCTLContext_Copy, ContextRef(ContextRef)) \
  X(DPCTLContext_AreEq, bool(ContextRef, ContextRef)) \
  X(DPCTLContext_GetDevices, DeviceListRef(ContextRef)) \
  X(DPCTLContext_Delete, void(ContextRef)) \
  X(DPCTLQueue_Create, QueueRef(ContextRef, DeviceRef, void (*)(int), int)) \
  X(DPCTLQueue_Copy, QueueRef(QueueRef)) \
  X(DPCTLQueue_GetContext, ContextRef(QueueRef)) \
  X(DPCTLQueue_GetDevice, DeviceRef(QueueRef)) \
  X(DPCTLQueue_IsInOrder, bool(QueueRef)) \
  X(DPCTLQueue_Memcpy, EventRef(QueueRef, void*, const void*, Size)) \
  X(DPCTLQueue_Memset, EventRef(QueueRef, void*, std::uint8_t, Size)) \
  X(DPCTLQueue_Prefetch, EventRef(QueueRef, const void*, Size)) \
  X(DPCTLQueue_SubmitNDRange, EventRef(KernelRef, QueueRef, void**, const Enum*, Size, \
                                       const Size*, const Size*, Size, const EventRef*, Size)) \
  X(DPCTLQueue_SubmitBarrierForEvents, EventRef(QueueRef, const EventRef*, Size)) \
  X(DPCTLQueue_Wait, void(QueueRef)) \
  X(DPCTLQueue_Delete, void(QueueRef)) \
  X(DPCTLEvent_GetCommandExecutionStatus, Enum(EventRef)) \
  X(DPCTLEvent_Wait, void(EventRef)) \
  X(DPCTLEvent_Delete, void(EventRef)) \
  X(DPCTLaligned_alloc_device, UsmRef(Size, Size, QueueRef)) \
  X(DPCTLaligned_alloc_shared, UsmRef(Size, Size, QueueRef)) \
  X(DPCTLaligned_alloc_host, UsmRef(Size, Size, QueueRef)) \
  X(DPCTLfree_with_context, void(UsmRef, ContextRef)) \
  X(DPCTLUSM_GetPointerType, Enum(UsmRef, ContextRef)) \
  X(DPCTLUSM_GetPointerDevice, DeviceRef(UsmRef, ContextRef)) \
  X(DPCTLKernelBundle_CreateFromOCLSource, BundleRef(ContextRef, DeviceRef, const char*, \
                                                     const char*)) \
  X(DPCTLKernelBundle_GetKernel, KernelRef(BundleRef, const char*)) \
  X(DPCTLKernelBundle_Delete, void(BundleRef)) \
  X(DPCTLKernel_GetWorkGroupSize, Size(KernelRef)) \
  X(DPCTLKernel_Delete, void(KernelRef)) \
  X(DPCTLRawKernelArg_Available, bool()) \
  X(DPCTLRawKernelArg_Create, RawArgumentRef(void*, Size)) \
  X(DPCTLRawKernelArg_Delete, void(RawArgumentRef))
// clang-format on

#define DEVFERRY_DECLARE(name, official, value) inline constexpr Enum name = (value);
DEVFERRY_SYCL_CONSTANTS(DEVFERRY_DECLARE)
#undef DEVFERRY_DECLARE

struct Api {
#define DEVFERRY_DECLARE(name, signature) std::add_pointer_t<signature> name = nullptr;
  DEVFERRY_SYCL_FUNCTIONS(DEVFERRY_DECLARE)
#undef DEVFERRY_DECLARE
  /// The SYCL library's own `sycl::context::getNative`, which retains its result. May be null.
  void* (*native_context)(ContextRef) = nullptr;
};

using ContextHandle = std::shared_ptr<DPCTLOpaqueSyclContext>;
using DeviceHandle = std::shared_ptr<DPCTLOpaqueSyclDevice>;
using EventHandle = std::shared_ptr<DPCTLOpaqueSyclEvent>;
using QueueHandle = std::shared_ptr<DPCTLOpaqueSyclQueue>;

/// Opens the library on first use. Throws `DeviceError` if it is not installed.
const Api& api();

/// False in a child process that was forked after `api()`, where any SYCL call could hang.
bool is_runtime_usable();

/// Throws `DeviceError`, naming `action`. dpctl reports a failure only as a null result, with no
/// details.
[[noreturn]] void report_failure(const char* action);

/// Takes ownership of an object that dpctl returned. A null object gives a null handle.
template <class Object>
std::shared_ptr<Object> own(Object* object, void (*release)(Object*)) {
  if (object == nullptr) return nullptr;
  return {object, [release](Object* owned) {
            if (is_runtime_usable()) release(owned);
          }};
}

/// Like the overload above, but reports a null object as a failure of `action`.
template <class Object>
std::shared_ptr<Object> own(Object* object, void (*release)(Object*), const char* action) {
  if (object == nullptr) report_failure(action);
  return own(object, release);
}

}  // namespace devferry::detail::sycl
