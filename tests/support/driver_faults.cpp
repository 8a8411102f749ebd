// Makes any one call of a real driver fail, and counts the objects that the driver has handed out.
// It replaces the entries of a back end's table of functions. Python tests reach it through ctypes.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <type_traits>

#include "backends/cuda/driver.hpp"
#include "backends/opencl/api.hpp"
#include "backends/sycl/api.hpp"

namespace devferry::testing {
namespace {

/// Describes how the hook treats one driver function.
struct Role {
  const char* name = nullptr;
  int error = 0;             ///< The status to fail with.
  bool may_fail = true;      ///< False for releases, whose failure nobody could act on.
  bool runs_anyway = false;  ///< Set for waits, which in reality fail only after the work ends.
  int objects_made = 0;      ///< The change in live objects: negative for a release.
};

std::atomic<std::int64_t> calls_to_spare{-1};
std::atomic<const char*> failed_call{nullptr};
std::atomic<std::int64_t> live_objects{0};
std::atomic<std::int64_t> user_events{0};

template <auto Member, class Function>
struct Hook;

template <auto Member, class Result, class... Arguments>
struct Hook<Member, Result (*)(Arguments...)> {
  static inline Result (*real)(Arguments...) = nullptr;
  static inline Role role;

  /// The last argument of type `T`, or null.
  template <class T>
  static T last_of(Arguments... arguments) {
    T found = nullptr;
    [[maybe_unused]] const auto look = [&]<class Argument>(Argument argument) {
      if constexpr (std::is_same_v<Argument, T>) found = argument;
    };
    (look(arguments), ...);
    return found;
  }

  static Result fail(Arguments... arguments) {
    failed_call = role.name;
    if (role.runs_anyway) real(arguments...);
    if constexpr (std::is_pointer_v<Result>) {
      if (auto* status = last_of<detail::opencl::Status*>(arguments...)) *status = role.error;
      return nullptr;
    } else {
      return static_cast<Result>(role.error);
    }
  }

  static Result call(Arguments... arguments) {
    if (role.may_fail && calls_to_spare-- == 0) return fail(arguments...);
    const bool makes_event = last_of<detail::opencl::EventId*>(arguments...) != nullptr;
    live_objects += role.objects_made + (makes_event ? 1 : 0);
    if (std::string_view(role.name) == "clCreateUserEvent") ++user_events;
    return real(arguments...);
  }
};

template <auto Member, class Table>
void hook(const Table& table, const Role& role) {
  auto& entry = const_cast<Table&>(table).*Member;
  using Replacement = Hook<Member, std::remove_reference_t<decltype(entry)>>;
  if (entry == nullptr || Replacement::real != nullptr) return;
  Replacement::real = entry;
  Replacement::role = role;
  entry = Replacement::call;
}

bool has_any(std::string_view name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](auto part) { return name.find(part) != name.npos; });
}

Role opencl_role(const char* name) {
  if (has_any(name, {"Release", "Free", "Unmap"})) return {name, 0, false, false, -1};
  return {name, detail::opencl::kOutOfResources, !has_any(name, {"SetUserEventStatus"}),
          has_any(name, {"clWait", "clFinish", "clFlush"}),
          has_any(name, {"Create", "Retain", "Alloc", "MapBuffer"}) ? 1 : 0};
}

/// Events are not counted, because the back end keeps a pool of them. Pushing or popping a context
/// never fails, nor does changing the capture mode, because every release does those.
Role cuda_role(const char* name) {
  constexpr int kUnknownError = 999;
  if (has_any(name, {"Free", "StreamDestroy", "Unload"})) return {name, 0, false, false, -1};
  return {name, kUnknownError,
          !has_any(name, {"Destroy", "PushCurrent", "PopCurrent", "CaptureMode", "GetError"}),
          has_any(name, {"Synchronize"}), has_any(name, {"Alloc", "StreamCreate", "Load"}) ? 1 : 0};
}

/// dpctl can report a failure only by returning a null object or an unknown event status, so only
/// those calls may fail.
Role sycl_role(const char* name, bool returns_object) {
  if (has_any(name, {"Delete", "free"})) return {name, 0, false, false, -1};
  return {name, 0, returns_object || has_any(name, {"ExecutionStatus"}), false,
          returns_object ? 1 : 0};
}

void hook_opencl() {
  using namespace detail::opencl;
#define DEVFERRY_HOOK(name, ...) hook<&Api::name>(api(), opencl_role(#name));
  DEVFERRY_OPENCL_FUNCTIONS(DEVFERRY_HOOK)
  DEVFERRY_OPENCL_OPTIONAL_FUNCTIONS(DEVFERRY_HOOK)
#undef DEVFERRY_HOOK
}

void hook_cuda() {
  using namespace detail::cuda;
#define DEVFERRY_HOOK(name, ...) hook<&DriverApi::name>(driver(), cuda_role(#name));
  DEVFERRY_CUDA_FUNCTIONS(DEVFERRY_HOOK)
#undef DEVFERRY_HOOK
}

template <class Result, class... Arguments>
bool returns_pointer(Result (* /*function*/)(Arguments...)) {
  return std::is_pointer_v<Result>;
}

void hook_sycl() {
  using namespace detail::sycl;
#define DEVFERRY_HOOK(name, ...) \
  hook<&Api::name>(api(), sycl_role(#name, returns_pointer(api().name)));
  DEVFERRY_SYCL_FUNCTIONS(DEVFERRY_HOOK)
#undef DEVFERRY_HOOK
}

}  // namespace
}  // namespace devferry::testing

#pragma GCC visibility push(default)
extern "C" {

/// Call this while the driver is idle, and before making the objects that are to be counted.
void devferry_hook_driver(const char* backend) {
  using namespace devferry::testing;
  const std::string_view name = backend;
  if (name == "opencl") hook_opencl();
  if (name == "cuda") hook_cuda();
  if (name == "sycl") hook_sycl();
}

/// Lets `spare` calls through and fails the next.
void devferry_fail_after(std::int64_t spare) {
  devferry::testing::failed_call = nullptr;
  devferry::testing::calls_to_spare = spare;
}

/// Stops failing. Returns the name of the call that failed, or null if none was reached.
const char* devferry_stop_failing() {
  devferry::testing::calls_to_spare = -1;
  return devferry::testing::failed_call;
}

std::int64_t devferry_user_events() { return devferry::testing::user_events; }

std::int64_t devferry_live_driver_objects() { return devferry::testing::live_objects; }
}
#pragma GCC visibility pop
