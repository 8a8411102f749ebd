#include "backends/sycl/extent.hpp"

#include "backends/opencl/query.hpp"

namespace devferry::detail::sycl {
namespace {

// From cl_intel_unified_shared_memory.
using AllocationQuery = opencl::Status(opencl::ContextId, const void*, opencl::Uint, Size, void*,
                                       Size*);
constexpr opencl::Uint kAllocationBase = 0x419B;
constexpr opencl::Uint kAllocationSize = 0x419C;

}  // namespace

std::optional<std::int64_t> bytes_left_at(const std::byte* address, ContextRef context,
                                          DeviceRef device) {
  if (api().native_context == nullptr || api().DPCTLDevice_GetBackend(device) != kOpenClBackend) {
    return std::nullopt;
  }
  using opencl::query;
  const opencl::Api& cl = opencl::api();
  const auto native = opencl::own(static_cast<opencl::ContextId>(api().native_context(context)),
                                  cl.clReleaseContext);
  const auto devices = opencl::query_list<opencl::DeviceId>(cl.clGetContextInfo, native.get(),
                                                            opencl::kContextDevices);
  auto* get = reinterpret_cast<AllocationQuery*>(cl.clGetExtensionFunctionAddressForPlatform(
      query<opencl::PlatformId>(cl.clGetDeviceInfo, devices.at(0), opencl::kDevicePlatform),
      "clGetMemAllocInfoINTEL"));
  if (get == nullptr) return std::nullopt;
  const auto* base = query<const std::byte*>(get, native.get(), address, kAllocationBase);
  const auto size = query<Size>(get, native.get(), address, kAllocationSize);
  return static_cast<std::int64_t>(size) - (address - base);
}

}  // namespace devferry::detail::sycl
