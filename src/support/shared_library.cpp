#include "support/shared_library.hpp"

#include <dlfcn.h>

#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::detail {

SharedLibrary::SharedLibrary(const std::vector<std::string>& candidates,
                             const std::string& remedy) {
  std::string first_reason;
  for (const std::string& candidate : candidates) {
    handle_ = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) {
      name_ = candidate;
      return;
    }
    const char* reason = dlerror();
    if (first_reason.empty() && reason != nullptr) first_reason = reason;
  }
  fail<DeviceError>(first_reason, "; ", remedy);
}

void* SharedLibrary::address_of(const char* symbol, bool required) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr && required) {
    fail<DeviceError>(name_, " has no ", symbol, "; install a newer version");
  }
  return address;
}

}  // namespace devferry::detail
