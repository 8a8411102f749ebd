#include "backends/cuda/driver.hpp"

#include <dlfcn.h>

#include "devferry/error.hpp"
#include "support/shared_library.hpp"
#include "support/text.hpp"

namespace devferry::detail::cuda {
namespace {

constexpr int kOldestVersion = 12000;

void initialize(const Driver& api, std::string_view path) {
  const int result = api.cuInit(0);
  if (result == kStubLibrary) {
    fail<DeviceError>(path, " is the CUDA toolkit's stub, not a driver; install the NVIDIA driver ",
                      "and take the stubs folder off LD_LIBRARY_PATH");
  }
  if (result == kNoDevice) {
    fail<DeviceError>("the NVIDIA driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  if (result == kNotInitialized) {
    fail<DeviceError>("the NVIDIA driver cannot start, as happens after fork if the parent had ",
                      "used CUDA; start processes with the 'spawn' or 'forkserver' method");
  }
  if (result != kSuccess) {
    fail<DeviceError>("the NVIDIA driver cannot start: ", api.describe(result),
                      "; check that nvidia-smi works");
  }
}

Driver open_driver() {
  const SharedLibrary library({"libcuda.so.1"}, "install the NVIDIA driver, 525 or newer");
  Driver api;
  DEVFERRY_CUDA_FUNCTIONS(DEVFERRY_BIND_FUNCTION)
  DEVFERRY_LATER_CUDA_FUNCTIONS(DEVFERRY_BIND_IF_PRESENT)

  Dl_info origin = {};
  dladdr(reinterpret_cast<void*>(api.cuInit), &origin);
  const std::filesystem::path path =
      origin.dli_fname != nullptr ? origin.dli_fname : "libcuda.so.1";
  api.folder = path.parent_path();

  initialize(api, path.native());
  api.cuDriverGetVersion(&api.version);
  if (api.version < kOldestVersion) {
    fail<DeviceError>("the NVIDIA driver is for CUDA ", api.version / 1000,
                      "; install version 525 or newer, for CUDA 12");
  }
  return api;
}

}  // namespace

std::string Driver::describe(int result) const {
  const char* name = nullptr;
  const char* meaning = nullptr;
  const bool known =
      cuGetErrorName(result, &name) == kSuccess && cuGetErrorString(result, &meaning) == kSuccess;
  std::string text = known ? concat(name, " (", meaning, ')') : concat("CUDA error ", result);
  if (is_sticky(result)) {
    text += "; a kernel has faulted, and the GPU is unusable until this process exits";
  }
  return text;
}

const Driver& driver() {
  // Never destroyed: buffers may be freed by later static destructors.
  static const Driver& instance = *new Driver(open_driver());
  return instance;
}

bool is_sticky(int result) {
  return result == kIllegalAddress || result == kLaunchTimeout || result == kAssert ||
         (result >= kHardwareStackError && result <= kLaunchFailed);
}

}  // namespace devferry::detail::cuda
