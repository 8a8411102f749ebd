#include "backends/sycl/sycl.hpp"

#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "backends/opencl/loader.hpp"
#include "devferry/error.hpp"
#include "support/shared_library.hpp"
#include "support/text.hpp"

namespace devferry::detail::sycl {
namespace {

/// devferry's own contexts, one per device in index order, followed by the imported contexts.
struct KnownContexts {
  Mutex mutex;
  std::vector<std::weak_ptr<SyclContext>> all;
};

KnownContexts& known_contexts() {
  static KnownContexts& instance = *new KnownContexts;
  return instance;
}

[[noreturn]] void report_no_device() {
  if (const char* selector = std::getenv("ONEAPI_DEVICE_SELECTOR")) {
    fail<DeviceError>("ONEAPI_DEVICE_SELECTOR=", selector, " leaves SYCL no device with unified ",
                      "shared memory; unset it");
  }
  const std::optional<std::filesystem::path> runtime = opencl::find_wheel_runtime();
  if (!runtime) {
    fail<DeviceError>("SYCL found no device with unified shared memory; install a GPU driver, or ",
                      "`pip install intel-opencl-rt` for the CPU");
  }
  // The OpenCL loader silently skips a driver that fails to load, so load it here to get the
  // reason.
  const SharedLibrary loads({runtime->string()},
                            "if that is about libstdc++, name a newer one in LD_PRELOAD");
  if (const char* vendors = std::getenv("OCL_ICD_VENDORS")) {
    fail<DeviceError>("OCL_ICD_VENDORS=", vendors, " hides Intel's CPU runtime; unset it, or put ",
                      "an .icd file there that holds the line ", runtime->string());
  }
  fail<DeviceError>("another library started the OpenCL loader without Intel's CPU runtime; call ",
                    "devferry.devices() before it does, or start Python with OCL_ICD_FILENAMES=",
                    runtime->string(), " (for Debian's loader, put that path in the file ",
                    "/etc/OpenCL/vendors/intel-cpu.icd)");
}

/// Whether `part` is `whole` or one of its sub-devices.
bool is_part_of(DeviceHandle part, DeviceRef whole) {
  while (part && !api().DPCTLDevice_AreEq(part.get(), whole)) {
    part = own(api().DPCTLDevice_GetParentDevice(part.get()), api().DPCTLDevice_Delete);
  }
  return part != nullptr;
}

}  // namespace

std::vector<DeviceHandle> take_devices(DeviceListRef list) {
  const auto owned = own(list, api().DPCTLDeviceVector_Delete, "listing devices");
  std::vector<DeviceHandle> listed(api().DPCTLDeviceVector_Size(list));
  for (Size i = 0; i < listed.size(); ++i) {
    listed[i] =
        own(api().DPCTLDeviceVector_GetAt(list, i), api().DPCTLDevice_Delete, "listing devices");
  }
  return listed;
}

std::vector<std::shared_ptr<Context>> discover() {
  std::vector<DeviceHandle> listed;
  const auto list = api().DPCTLDeviceMgr_GetDevices;
  opencl::start_loader([&] { listed = take_devices(list(kAllBackends | kAllDeviceTypes)); });
  std::vector<std::shared_ptr<Context>> found;
  int position = -1;
  for (const DeviceHandle& device : listed) {
    ++position;
    if (!api().DPCTLDevice_HasAspect(device.get(), kDeviceAllocations)) continue;
    auto context = std::make_shared<SyclContext>(device, static_cast<int>(found.size()), position);
    found.push_back(context);
    const std::scoped_lock lock(known_contexts().mutex);
    known_contexts().all.push_back(context);
  }
  if (found.empty()) report_no_device();
  return found;
}

std::shared_ptr<SyclContext> context_for(ContextRef native, const DeviceHandle& device) {
  const std::scoped_lock lock(known_contexts().mutex);
  std::vector<std::weak_ptr<SyclContext>>& all = known_contexts().all;
  std::erase_if(all, [](const auto& known) { return known.expired(); });
  std::shared_ptr<SyclContext> root;
  for (const std::weak_ptr<SyclContext>& known : all) {
    std::shared_ptr<SyclContext> candidate = known.lock();
    if (!candidate) continue;
    if (api().DPCTLDevice_AreEq(candidate->device(), device.get()) &&
        api().DPCTLContext_AreEq(candidate->context().get(), native)) {
      return candidate;
    }
    if (!root && is_part_of(device, candidate->device())) root = std::move(candidate);
  }
  if (!root) fail<std::invalid_argument>("that SYCL device has no unified shared memory");
  auto imported = std::make_shared<SyclContext>(
      device, root->info().index, root->position(),
      own(api().DPCTLContext_Copy(native), api().DPCTLContext_Delete, "retaining a context"));
  all.push_back(imported);
  return imported;
}

}  // namespace devferry::detail::sycl
