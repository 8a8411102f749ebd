#include "backends/opencl/opencl.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "backends/opencl/context.hpp"
#include "backends/opencl/loader.hpp"
#include "backends/opencl/query.hpp"
#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::detail::opencl {
namespace {

/// devferry's own contexts, one per device in index order, followed by the imported contexts.
struct Contexts {
  Mutex mutex;
  std::vector<std::weak_ptr<OpenClContext>> all;
};

Contexts& contexts() {
  static Contexts& instance = *new Contexts;
  return instance;
}

/// `clGetPlatformIDs` and `clGetDeviceIDs` both report an empty list as an error.
template <class Id, class Lister, class... Keys>
std::vector<Id> list_ids(Lister lister, Keys... keys) {
  Uint count = 0;
  if (lister(keys..., 0, nullptr, &count) != kSuccess) return {};
  std::vector<Id> ids(count);
  if (count > 0) check(lister(keys..., count, ids.data(), nullptr), "listing OpenCL devices");
  return ids;
}

/// Intel's CPU runtime comes last, so that installing it for SYCL renumbers no other device.
std::vector<PlatformId> list_platforms() {
  std::vector<PlatformId> platforms;
  start_loader([&] { platforms = list_ids<PlatformId>(api().clGetPlatformIDs); });
  std::stable_partition(platforms.begin(), platforms.end(), [](PlatformId platform) {
    return query_text(api().clGetPlatformInfo, platform, kPlatformName) != "Intel(R) OpenCL";
  });
  return platforms;
}

}  // namespace

std::shared_ptr<OpenClContext> context_for(ContextId native, DeviceId device) {
  if (device == nullptr) {
    device = query_list<DeviceId>(api().clGetContextInfo, native, kContextDevices).at(0);
  }
  const std::scoped_lock lock(contexts().mutex);
  std::erase_if(contexts().all, [](const auto& known) { return known.expired(); });
  int index = -1;
  for (const std::weak_ptr<OpenClContext>& known : contexts().all) {
    std::shared_ptr<OpenClContext> context = known.lock();
    if (!context || context->device() != device) continue;
    if (context->uses(native)) return context;
    index = context->info().index;
  }
  if (index < 0) fail<std::invalid_argument>("memory of OpenCL sub-devices cannot be imported");
  check(api().clRetainContext(native), "clRetainContext");
  auto imported =
      std::make_shared<OpenClContext>(device, index, own(native, api().clReleaseContext));
  contexts().all.push_back(imported);
  return imported;
}

std::vector<std::shared_ptr<Context>> discover() {
  std::vector<std::shared_ptr<Context>> found;
  for (PlatformId platform : list_platforms()) {
    for (DeviceId device : list_ids<DeviceId>(api().clGetDeviceIDs, platform, kDeviceTypeAll)) {
      auto context = std::make_shared<OpenClContext>(device, static_cast<int>(found.size()));
      const std::scoped_lock lock(contexts().mutex);
      contexts().all.push_back(context);
      found.push_back(std::move(context));
    }
  }
  if (found.empty()) {
    fail<DeviceError>("the OpenCL loader found no device; install a driver, such as Debian's ",
                      "pocl-opencl-icd, or check OCL_ICD_VENDORS");
  }
  return found;
}

ImportedBuffer import_buffer(MemId buffer, DeviceId device) {
  const auto get = api().clGetMemObjectInfo;
  const auto nbytes = static_cast<std::int64_t>(query<Size>(get, buffer, kMemSize));
  // A sub-buffer is described as a range of its parent, so that overlap with its sibling
  // sub-buffers is detected.
  auto* parent = query<MemId>(get, buffer, kMemParent);
  const auto offset = static_cast<std::int64_t>(query<Size>(get, buffer, kMemOffset));
  MemId root = parent != nullptr ? parent : buffer;
  std::shared_ptr<OpenClContext> context =
      context_for(query<ContextId>(get, buffer, kMemContext), device);
  // devferry identifies memory by its address if it has one, so the import must recover that
  // address.
  if (std::optional<AdoptedRegion> addressed = context->find_by_handle(root)) {
    addressed->region.start = addressed->region.start + offset;
    return {std::move(context), *std::move(addressed), nbytes};
  }
  // Commands are enqueued on the parent buffer, so the parent's flags apply. A copy may need to
  // both read and write, on the device or from the host. So any restriction on kernel access rules
  // out kernels, and any restriction on host access rules out host transfers.
  const auto flags = query<Flags>(get, root, kMemFlags);
  AdoptedRegion memory{{.start = {.handle = root, .residence = Residence::Device},
                        .kernel_accessible = (flags & (kMemReadOnly | kMemWriteOnly)) == 0,
                        .host_transferable = (flags & (kMemHostReadOnly | kMemHostWriteOnly |
                                                       kMemHostNoAccess)) == 0}};
  // Before OpenCL 2.0 this query fails, which leaves `uses_svm` at 0.
  Uint uses_svm = 0;
  get(root, kMemUsesSvm, sizeof(uses_svm), &uses_svm, nullptr);
  if (uses_svm != 0) {
    memory.region.start = {root, 0, query<std::byte*>(get, root, kMemHostPtr), Residence::Shared};
    memory.kind = MemoryKind::Shared;
  }
  memory.region.start = memory.region.start + offset;
  check(api().clRetainMemObject(root), "clRetainMemObject");
  memory.region.keeper = own(root, api().clReleaseMemObject);
  return {std::move(context), std::move(memory), nbytes};
}

}  // namespace devferry::detail::opencl
