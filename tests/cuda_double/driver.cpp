// Initialization, error names, and the controls that tests use.

#include "driver.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <string_view>

namespace cuda_double {
namespace {

struct Injection {
  CUresult code = CUDA_SUCCESS;
  int calls_to_spare = 0;
  int calls_to_fail = 0;  ///< If negative, all further calls fail.
};

struct Driver {
  Driver() {
    const char* text = std::getenv("CUDA_DOUBLE_FAIL");
    std::istringstream entries(text != nullptr ? text : "");
    for (std::string name, code; std::getline(entries, name, '=');) {
      std::getline(entries, code, ',');
      injections[name] = {static_cast<CUresult>(std::stoi(code)), 0, -1};
    }
  }

  std::mutex lock;
  std::atomic<pid_t> initialized_in = 0;
  std::map<std::string, Injection> injections;
  std::map<std::string, std::int64_t> counters;
  std::string last_violation;
};

void record_violation(const std::string& text) {
  ++counter("violations");
  immortal<Driver>().last_violation = text;
  std::fprintf(stderr, "CUDA double: %s\n", text.c_str());
}

void inject(const char* name) {
  auto& injections = immortal<Driver>().injections;
  const auto found = injections.find(name);
  if (found == injections.end()) return;
  Injection& injection = found->second;
  if (injection.calls_to_spare > 0) {
    --injection.calls_to_spare;
  } else if (injection.calls_to_fail != 0) {
    if (injection.calls_to_fail > 0) --injection.calls_to_fail;
    throw Outcome{injection.code};
  }
}

/// Imitates the real driver, which forks to run nvidia-modprobe if its device files are missing.
/// That runs the process's fork handlers from inside `cuInit`.
void run_helper_process() {
  const pid_t child = fork();
  if (child == 0) _exit(0);
  if (child > 0) waitpid(child, nullptr, 0);
}

struct ErrorText {
  CUresult code;
  const char* name;
  const char* description;
};

#define ERROR_TEXT(code, description) {CUDA_ERROR_##code, "CUDA_ERROR_" #code, description}
constexpr ErrorText kErrorTexts[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    ERROR_TEXT(INVALID_VALUE, "invalid argument"),
    ERROR_TEXT(OUT_OF_MEMORY, "out of memory"),
    ERROR_TEXT(NOT_INITIALIZED, "initialization error"),
    ERROR_TEXT(NO_DEVICE, "no device is detected"),
    ERROR_TEXT(INVALID_DEVICE, "invalid device ordinal"),
    ERROR_TEXT(INVALID_IMAGE, "kernel image is invalid"),
    ERROR_TEXT(INVALID_CONTEXT, "invalid device context"),
    ERROR_TEXT(NO_BINARY_FOR_GPU, "no kernel image for the device"),
    ERROR_TEXT(PEER_ACCESS_UNSUPPORTED, "peer access is not supported"),
    ERROR_TEXT(INVALID_PTX, "PTX compilation failed"),
    ERROR_TEXT(UNSUPPORTED_PTX_VERSION, "PTX from an unsupported toolchain"),
    ERROR_TEXT(INVALID_HANDLE, "invalid resource handle"),
    ERROR_TEXT(NOT_FOUND, "named symbol not found"),
    ERROR_TEXT(NOT_READY, "device not ready"),
    ERROR_TEXT(ILLEGAL_ADDRESS, "illegal memory access"),
    ERROR_TEXT(PEER_ACCESS_ALREADY_ENABLED, "peer access is already enabled"),
    ERROR_TEXT(MISALIGNED_ADDRESS, "misaligned address"),
    ERROR_TEXT(LAUNCH_FAILED, "unspecified launch failure"),
    ERROR_TEXT(UNKNOWN, "unknown error"),
};
#undef ERROR_TEXT

CUresult describe(CUresult code, const char* ErrorText::* field, const char** text) {
  *text = nullptr;
  for (const ErrorText& entry : kErrorTexts) {
    if (entry.code == code) *text = entry.*field;
  }
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

void require(bool condition, CUresult code, const char* rule) {
  if (!condition) throw Outcome{code, rule};
}

void raise_fault(Context& context, CUresult code, const std::string& rule) {
  context.fault = code;
  record_violation(rule);
}

void check_fault(const Context& context) {
  if (context.fault != CUDA_SUCCESS) throw Outcome{context.fault};
}

CUresult enter(const char* name, const std::function<void()>& body) {
  auto& driver = immortal<Driver>();
  const pid_t owner = driver.initialized_in;
  // Check this before locking, because a forked child may have inherited the mutex while locked.
  if (owner != 0 && owner != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  const std::scoped_lock locked(driver.lock);
  try {
    ++counter(name);
    inject(name);
    require(owner != 0 || std::string_view(name) == "cuInit", CUDA_ERROR_NOT_INITIALIZED,
            "cuInit has not been called");
    body();
    return CUDA_SUCCESS;
  } catch (const Outcome& outcome) {
    if (!outcome.broken_rule.empty()) record_violation(name + (": " + outcome.broken_rule));
    return outcome.code;
  }
}

std::int64_t setting(const char* name, std::int64_t fallback) {
  const char* text = std::getenv((std::string("CUDA_DOUBLE_") + name).c_str());
  return text != nullptr ? std::stoll(text) : fallback;
}

std::int64_t& counter(const std::string& name) { return immortal<Driver>().counters[name]; }

}  // namespace cuda_double

using namespace cuda_double;

CUresult cuInit(unsigned int flags) {
  return enter(__func__, [&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "flags must be 0");
    if (setting("DEVICES", 1) == 0) throw Outcome{CUDA_ERROR_NO_DEVICE};
    if (immortal<Driver>().initialized_in == 0) run_helper_process();
    immortal<Driver>().initialized_in = getpid();
  });
}

CUresult cuDriverGetVersion(int* version) {
  *version = static_cast<int>(setting("VERSION", 13000));
  return CUDA_SUCCESS;
}

// The real NVRTC calls this to reach the driver's private cache, and crashes if the function is
// missing.
CUresult cuGetExportTable(const void** table, const CUuuid* /*id*/) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetErrorName(CUresult code, const char** text) {
  return describe(code, &ErrorText::name, text);
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  return describe(code, &ErrorText::description, text);
}

// NOLINTBEGIN(readability-identifier-naming): named like the driver's own exports.
#pragma GCC visibility push(default)
extern "C" {

/// Lets `spare` calls of an entry point succeed, and then fails the next `count` calls, or all
/// further calls if `count` is negative.
void cudaDoubleFail(const char* entry_point, int code, int spare, int count) {
  const std::scoped_lock locked(immortal<Driver>().lock);
  immortal<Driver>().injections[entry_point] = {static_cast<CUresult>(code), spare, count};
}

/// The number of calls to the entry point `name` so far, or one of the statistics that docs/cuda.md
/// lists.
long long cudaDoubleCount(const char* name) {
  const std::scoped_lock locked(immortal<Driver>().lock);
  return counter(name);
}

/// The last rule that a caller broke. The string stays valid until the next violation.
const char* cudaDoubleLastViolation() {
  const std::scoped_lock locked(immortal<Driver>().lock);
  return immortal<Driver>().last_violation.c_str();
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
