#include "backends/opencl/api.hpp"

#include <array>
#include <string>
#include <utility>

#include "devferry/error.hpp"
#include "support/fork.hpp"
#include "support/shared_library.hpp"
#include "support/text.hpp"

namespace devferry::detail::opencl {
namespace {

unsigned opened_in_generation = 0;

// The error codes that devferry's calls can return.
constexpr std::array<std::pair<Status, const char*>, 32> kStatusNames{{
    {-1, "CL_DEVICE_NOT_FOUND"},
    {-2, "CL_DEVICE_NOT_AVAILABLE"},
    {-3, "CL_COMPILER_NOT_AVAILABLE"},
    {-4, "CL_MEM_OBJECT_ALLOCATION_FAILURE"},
    {-5, "CL_OUT_OF_RESOURCES"},
    {-6, "CL_OUT_OF_HOST_MEMORY"},
    {-7, "CL_PROFILING_INFO_NOT_AVAILABLE"},
    {-11, "CL_BUILD_PROGRAM_FAILURE"},
    {-12, "CL_MAP_FAILURE"},
    {-13, "CL_MISALIGNED_SUB_BUFFER_OFFSET"},
    {-14, "CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST"},
    {-30, "CL_INVALID_VALUE"},
    {-33, "CL_INVALID_DEVICE"},
    {-34, "CL_INVALID_CONTEXT"},
    {-36, "CL_INVALID_COMMAND_QUEUE"},
    {-38, "CL_INVALID_MEM_OBJECT"},
    {-42, "CL_INVALID_BINARY"},
    {-43, "CL_INVALID_BUILD_OPTIONS"},
    {-45, "CL_INVALID_PROGRAM_EXECUTABLE"},
    {-46, "CL_INVALID_KERNEL_NAME"},
    {-48, "CL_INVALID_KERNEL"},
    {-49, "CL_INVALID_ARG_INDEX"},
    {-50, "CL_INVALID_ARG_VALUE"},
    {-51, "CL_INVALID_ARG_SIZE"},
    {-52, "CL_INVALID_KERNEL_ARGS"},
    {-53, "CL_INVALID_WORK_DIMENSION"},
    {-54, "CL_INVALID_WORK_GROUP_SIZE"},
    {-55, "CL_INVALID_WORK_ITEM_SIZE"},
    {-58, "CL_INVALID_EVENT"},
    {-59, "CL_INVALID_OPERATION"},
    {-61, "CL_INVALID_BUFFER_SIZE"},
    {-63, "CL_INVALID_GLOBAL_WORK_SIZE"},
}};

std::string describe(Status status) {
  for (const auto& [code, name] : kStatusNames) {
    if (code == status) return concat("OpenCL error ", status, ", ", name);
  }
  return concat("OpenCL error ", status);
}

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

bool is_driver_usable() { return opened_in_generation == fork_generation(); }

void check(Status status, const char* call) {
  if (status == kSuccess) return;
  if (status == kAllocationFailure || status == kOutOfHostMemory) {
    fail<OutOfMemoryError>(call, " ran out of memory (", describe(status), ")");
  }
  fail<DeviceError>(call, " failed with ", describe(status),
                    status == kOutOfResources ? " (or a kernel faulted)" : "");
}

}  // namespace devferry::detail::opencl
