#include "backends/opencl/api.hpp"

#include "devferry/error.hpp"
#include "support/fork.hpp"
#include "support/shared_library.hpp"
#include "support/text.hpp"

namespace devferry::detail::opencl {
namespace {

unsigned opened_in_generation = 0;

Api open_loader() {
  const SharedLibrary loader({"libOpenCL.so.1", "libOpenCL.so"},
                             "install an OpenCL loader and driver, such as Debian's "
                             "ocl-icd-libopencl1 and pocl-opencl-icd");
  Api table;
#define DEVFERRY_GET(name, signature) table.name = loader.get<signature>(#name);
#define DEVFERRY_FIND(name, signature) table.name = loader.find<signature>(#name);
  DEVFERRY_OPENCL_FUNCTIONS(DEVFERRY_GET)
  DEVFERRY_OPENCL_OPTIONAL_FUNCTIONS(DEVFERRY_FIND)
#undef DEVFERRY_GET
#undef DEVFERRY_FIND
  opened_in_generation = fork_generation();
  return table;
}

}  // namespace

const Api& api() {
  static Api table = open_loader();
  return table;
}

bool driver_is_ours() { return opened_in_generation == fork_generation(); }

void check(Status status, const char* call) {
  if (status == kSuccess) return;
  if (status == kAllocationFailure || status == kOutOfHostMemory) {
    fail<OutOfMemoryError>(call, " ran out of memory (OpenCL error ", status, ")");
  }
  fail<DeviceError>(call, " failed with OpenCL error ", status,
                    status == kOutOfResources ? " (out of resources, or a kernel faulted)" : "");
}

}  // namespace devferry::detail::opencl
