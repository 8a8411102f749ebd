#include "backends/sycl/api.hpp"

#include <unistd.h>

#include <vector>

#include "devferry/error.hpp"
#include "support/fork.hpp"
#include "support/package_roots.hpp"
#include "support/shared_library.hpp"
#include "support/text.hpp"

namespace devferry::detail::sycl {
namespace {

constexpr const char* kLibrary = "libDPCTLSyclInterface.so";

unsigned opened_in_generation = 0;

Api open_library() {
  // Prefer the library that `import dpctl` loads, so that devferry and dpctl share one SYCL
  // runtime.
  std::vector<std::string> candidates;
  for (const std::string& root : package_roots()) {
    const std::string path = concat(root, "/dpctl/", kLibrary);
    if (access(path.c_str(), F_OK) == 0) candidates.push_back(path);
  }
  candidates.emplace_back(kLibrary);
  const SharedLibrary library(candidates, "install dpctl with `pip install \"devferry[sycl]\"`");
  Api table;
#define DEVFERRY_GET(name, signature) table.name = library.get<signature>(#name);
  DEVFERRY_SYCL_FUNCTIONS(DEVFERRY_GET)
#undef DEVFERRY_GET
  table.native_context = library.find<void*(ContextRef)>("_ZNK4sycl3_V17context9getNativeEv");
  opened_in_generation = fork_generation();
  return table;
}

}  // namespace

const Api& api() {
  static Api table = open_library();
  return table;
}

bool is_runtime_usable() { return opened_in_generation == fork_generation(); }

void report_failure(const char* action) {
  fail<DeviceError>("SYCL failed at ", action, "; set DPCTL_VERBOSITY=error to have it print why");
}

}  // namespace devferry::detail::sycl
