#include "backends/opencl/loader.hpp"

#include <cstdlib>
#include <fstream>
#include <string>
#include <system_error>

#include "devferry/error.hpp"
#include "support/fork.hpp"
#include "support/package_roots.hpp"
#include "support/text.hpp"

namespace devferry::detail::opencl {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVendors = "OCL_ICD_VENDORS";

/// While it exists, points `OCL_ICD_VENDORS` at a temporary folder that lists the system's drivers
/// and `runtime`. If the folder cannot be created, the loader's configuration is left unchanged.
class ScopedVendorsOverride {
 public:
  explicit ScopedVendorsOverride(const fs::path& runtime) {
    std::error_code ignored;
    std::string pattern = fs::temp_directory_path(ignored) / "devferry-icd-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) return;
    folder_ = pattern;
    const char* moved = std::getenv("OPENCL_VENDOR_PATH");
    const fs::path system = moved != nullptr ? moved : "/etc/OpenCL/vendors";
    for (const fs::directory_entry& entry : fs::directory_iterator(system, ignored)) {
      fs::create_symlink(fs::absolute(entry.path()), folder_ / entry.path().filename(), ignored);
    }
    std::ofstream(folder_ / "devferry-intel-cpu.icd") << runtime.string() << '\n';
    setenv(kVendors, folder_.c_str(), 1);
  }

  ~ScopedVendorsOverride() {
    if (folder_.empty()) return;
    unsetenv(kVendors);
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  ScopedVendorsOverride(const ScopedVendorsOverride&) = delete;
  ScopedVendorsOverride& operator=(const ScopedVendorsOverride&) = delete;

 private:
  fs::path folder_;
};

}  // namespace

std::optional<fs::path> find_wheel_runtime() {
  for (const std::string& root : package_roots()) {
    std::error_code missing;
    if (!fs::exists(fs::path(root) / "dpctl", missing)) continue;
    fs::path runtime = fs::canonical(fs::path(root) / "../../libintelocl.so", missing);
    if (!missing) return runtime;
  }
  return std::nullopt;
}

void start_loader(FunctionRef<void()> list_devices) {
  static Mutex& mutex = *new Mutex;
  static std::optional<unsigned> started_in;
  const std::scoped_lock lock(mutex);
  if (started_in && *started_in != fork_generation()) {
    fail<DeviceError>("it cannot be used after fork, because the parent process had opened the ",
                      "OpenCL drivers; start processes with the 'spawn' or 'forkserver' method");
  }
  const std::optional<fs::path> runtime = find_wheel_runtime();
  std::optional<ScopedVendorsOverride> setting;
  if (runtime && std::getenv(kVendors) == nullptr) setting.emplace(*runtime);
  list_devices();
  started_in = fork_generation();
}

}  // namespace devferry::detail::opencl
