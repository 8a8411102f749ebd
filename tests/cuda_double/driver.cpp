// Initialization, error names, and the controls that tests use.

#include "driver.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <sstream>
#include <string_view>

namespace cuda_double {
namespace {

using Counters = std::map<std::string, std::int64_t>;

constexpr std::chrono::seconds kLongestBlock{10};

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
  std::set<std::string> blocked;
  std::condition_variable block_lifted;
  Counters counters;
  /// Each transfer in flight holds a reference. A reset replaces it, which forgets those transfers.
  std::shared_ptr<void> transfer_token = std::make_shared<char>();
  std::vector<std::unique_ptr<Counters>> thread_counters;
  std::string last_violation;
};

/// The driver owns these, because a thread may still call it after its thread-local destructors.
Counters& counters_here() {
  thread_local Counters* const counters =
      immortal<Driver>().thread_counters.emplace_back(std::make_unique<Counters>()).get();
  return *counters;
}

void record_violation(const std::string& text) {
  tally("violations");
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

/// Sleeps without the lock while a test blocks this entry point. If the test cannot lift the block,
/// because this caller holds the GIL for example, that is a violation instead of a hang.
void sleep_while_blocked(const char* name, std::unique_lock<std::mutex>& locked) {
  auto& driver = immortal<Driver>();
  const auto lifted = [&] { return !driver.blocked.contains(name); };
  if (lifted()) return;
  tally("blocked_calls");
  if (driver.block_lifted.wait_for(locked, kLongestBlock, lifted)) return;
  record_violation(std::string(name) + ": the block on this call was never lifted");
  driver.blocked.erase(name);
  driver.block_lifted.notify_all();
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
    ERROR_TEXT(ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    ERROR_TEXT(NOT_FOUND, "named symbol not found"),
    ERROR_TEXT(NOT_READY, "device not ready"),
    ERROR_TEXT(ILLEGAL_ADDRESS, "illegal memory access"),
    ERROR_TEXT(PEER_ACCESS_ALREADY_ENABLED, "peer access is already enabled"),
    ERROR_TEXT(HOST_MEMORY_ALREADY_REGISTERED, "the memory is already registered"),
    ERROR_TEXT(HOST_MEMORY_NOT_REGISTERED, "the memory is not registered"),
    ERROR_TEXT(MISALIGNED_ADDRESS, "misaligned address"),
    ERROR_TEXT(LAUNCH_FAILED, "unspecified launch failure"),
    ERROR_TEXT(NOT_SUPPORTED, "operation not supported"),
    ERROR_TEXT(STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    ERROR_TEXT(STREAM_CAPTURE_INVALIDATED, "a previous error invalidated the capture"),
    ERROR_TEXT(STREAM_CAPTURE_MERGE, "operation would merge separate capture sequences"),
    ERROR_TEXT(STREAM_CAPTURE_UNMATCHED, "the capture was not begun in this stream"),
    ERROR_TEXT(STREAM_CAPTURE_UNJOINED, "capturing stream has unjoined work"),
    ERROR_TEXT(STREAM_CAPTURE_ISOLATION, "dependency on uncaptured work in another stream"),
    ERROR_TEXT(STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capturing stream"),
    ERROR_TEXT(CAPTURED_EVENT, "the event was last recorded in a capturing stream"),
    ERROR_TEXT(STREAM_CAPTURE_WRONG_THREAD, "the capture was begun on another thread"),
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
  std::unique_lock locked(driver.lock);
  try {
    tally(name);
    sleep_while_blocked(name, locked);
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

void tally(const std::string& name, std::int64_t amount) {
  counter(name) += amount;
  counters_here()[name] += amount;
}

std::shared_ptr<void> start_transfer() {
  auto token = immortal<Driver>().transfer_token;
  std::int64_t& most = counter("most_transfers_in_flight");
  most = std::max<std::int64_t>(most, token.use_count() - 1);
  return token;
}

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
  *version = driver_version();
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

/// Like `cudaDoubleCount`, for what the calling thread alone has done.
long long cudaDoubleCountHere(const char* name) {
  const std::scoped_lock locked(immortal<Driver>().lock);
  return counters_here()[name];
}

/// Sets `most_transfers_in_flight` to 0. Transfers that are already enqueued no longer count.
void cudaDoubleResetTransfers() {
  const std::scoped_lock locked(immortal<Driver>().lock);
  immortal<Driver>().transfer_token = std::make_shared<char>();
  counter("most_transfers_in_flight") = 0;
}

/// Makes calls of an entry point sleep before they do anything, or lets them go on.
void cudaDoubleBlock(const char* entry_point, int blocked) {
  auto& driver = immortal<Driver>();
  const std::scoped_lock locked(driver.lock);
  if (blocked != 0) {
    driver.blocked.insert(entry_point);
  } else {
    driver.blocked.erase(entry_point);
    driver.block_lifted.notify_all();
  }
}

/// The last rule that a caller broke. The string stays valid until the next violation.
const char* cudaDoubleLastViolation() {
  const std::scoped_lock locked(immortal<Driver>().lock);
  return immortal<Driver>().last_violation.c_str();
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
