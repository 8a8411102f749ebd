#pragma once

// State and helpers shared by all entry points of the driver double. One lock guards all of the
// state.

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace cuda_double {

inline constexpr std::size_t kMaxPitch = 2147483647;
inline constexpr int kMaxBlockThreads = 1024;

struct Stream;

/// A device and its primary context, which is the only context that it has.
struct Context {
  int ordinal = 0;
  int architecture = 0;  ///< 80 for sm_80.
  int retained = 0;
  CUresult fault = CUDA_SUCCESS;  ///< Sticky: once set, it is never cleared.
  std::size_t bytes_in_use = 0;
  std::vector<const Context*> peers = {};  ///< Contexts whose memory its kernels may access.
  std::shared_ptr<Stream> legacy_stream = nullptr;
  std::map<std::thread::id, std::shared_ptr<Stream>> per_thread_streams = {};
  /// Internal streams, for the commands of `cuCtxRecordEvent` and of `cuCtxWaitEvent`.
  std::shared_ptr<Stream> records = nullptr;
  std::shared_ptr<Stream> waits = nullptr;
  /// Every stream that is still in use or has pending work.
  std::vector<std::shared_ptr<Stream>> streams = {};
};

/// Thrown to make an entry point return a result other than success.
struct Outcome : std::exception {
  explicit Outcome(CUresult code, std::string broken_rule = {})
      : code(code), broken_rule(std::move(broken_rule)) {}

  CUresult code;
  std::string broken_rule;  ///< Empty if a correct caller can get this result too.
};

/// Unless `condition` holds, fails the call with `code` and records that the caller broke `rule`.
void require(bool condition, CUresult code, const char* rule);

/// Records that enqueued work broke `rule` after its call had returned, and sets the context's
/// sticky fault to `code`.
void raise_fault(Context& context, CUresult code, const std::string& rule);

/// Runs an entry point's body under the lock, after the checks that all entry points share.
CUresult enter(const char* name, const std::function<void()>& body);

/// The calling thread's context. Refuses the call if there is none, or if it has faulted.
Context& current_context();

Context& primary_context(CUdevice device);

/// The retained context behind a handle.
Context& context_of(CUcontext handle);

/// Ends the call with the context's sticky fault, if it has one.
void check_fault(const Context& context);

/// The environment variable `CUDA_DOUBLE_<name>` as a number.
std::int64_t setting(const char* name, std::int64_t fallback);

inline int driver_version() { return static_cast<int>(setting("VERSION", 13000)); }

/// Names a device in all processes, whatever its ordinal is in each.
inline int serial_number(const Context& device) {
  return device.ordinal + static_cast<int>(setting("FIRST_DEVICE", 0));
}

/// A statistic that tests read with `cudaDoubleCount`.
std::int64_t& counter(const std::string& name);

/// Adds to a statistic, and to the calling thread's share of it, which `cudaDoubleCountHere` reads.
void tally(const std::string& name, std::int64_t amount = 1);

/// Records that this call would block the host on real hardware.
inline void count_host_wait() { tally("host_waits"); }

/// Counts one transfer as in flight for as long as the result lives.
std::shared_ptr<void> start_transfer();

/// A default-constructed `T` that outlives static destructors, which may still call the driver.
template <class T>
T& immortal() {
  static T* const instance = new T();
  return *instance;
}

/// The live objects behind one kind of opaque handle. No handle value is used twice.
template <class Handle, class Object>
class Handles {
 public:
  Handle add(std::shared_ptr<Object> object) {
    next_ += alignof(std::max_align_t);
    objects_.emplace(next_, std::move(object));
    return reinterpret_cast<Handle>(next_);
  }

  const std::shared_ptr<Object>& get(Handle handle) const {
    const auto found = objects_.find(reinterpret_cast<std::uintptr_t>(handle));
    require(found != objects_.end(), CUDA_ERROR_INVALID_HANDLE, "unknown or destroyed handle");
    return found->second;
  }

  std::shared_ptr<Object> remove(Handle handle) {
    auto object = get(handle);
    objects_.erase(reinterpret_cast<std::uintptr_t>(handle));
    return object;
  }

 private:
  std::uintptr_t next_ = std::uintptr_t{1} << 40;
  std::map<std::uintptr_t, std::shared_ptr<Object>> objects_;
};

}  // namespace cuda_double
