#include "backends/cuda/gpu.hpp"

#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::detail::cuda {
namespace {

constexpr std::size_t kMaxIdleEvents = 256;

std::vector<Gpu*> find_gpus() {
  int count = 0;
  if (const int result = driver().cuDeviceGetCount(&count); result != kSuccess) {
    fail<DeviceError>("the NVIDIA driver cannot list its GPUs: ", driver().describe(result));
  }
  if (count == 0) fail<DeviceError>("the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES");
  std::vector<Gpu*> all(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) all[ordinal] = new Gpu(ordinal);
  return all;
}

}  // namespace

Gpu::Current::Current(Gpu& gpu) {
  CUctx_st* wanted = gpu.context();
  CUctx_st* found = nullptr;
  gpu.check(driver().cuCtxGetCurrent(&found), "finding the current context");
  if (found == wanted) return;
  gpu.check(driver().cuCtxPushCurrent_v2(wanted), "entering the context");
  pushed_ = true;
}

Gpu::Current::~Current() {
  CUctx_st* popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent_v2(&popped);
}

Gpu::Gpu(int ordinal) : ordinal_(ordinal) {
  check(driver().cuDeviceGet(&device_, ordinal), "opening the device");
  architecture_ = (10 * attribute(kCapabilityMajor)) + attribute(kCapabilityMinor);
  idle_events_.reserve(kMaxIdleEvents);
}

std::string Gpu::spec() const { return concat("cuda:", ordinal_); }

int Gpu::attribute(int which) const {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, device_), "querying the device");
  return value;
}

CUctx_st* Gpu::context() {
  CUctx_st* context = context_.load();
  if (context == nullptr) {
    // Threads that race here get the same context.
    check(driver().cuDevicePrimaryCtxRetain(&context, device_), "creating the context");
    context_ = context;
  }
  return context;
}

CUevent_st* Gpu::take_event() {
  CUevent_st* event = nullptr;
  {
    const std::scoped_lock lock(events_mutex_);
    if (!idle_events_.empty()) {
      event = idle_events_.back();
      idle_events_.pop_back();
      return event;
    }
  }
  check(driver().cuEventCreate(&event, kEventDisableTiming), "creating an event");
  return event;
}

void Gpu::return_event(CUevent_st* event) noexcept {
  {
    const std::scoped_lock lock(events_mutex_);
    if (idle_events_.size() < kMaxIdleEvents) {
      idle_events_.push_back(event);
      return;
    }
  }
  release(&DriverApi::cuEventDestroy_v2, event);
}

void Gpu::report(int result, std::string_view action) const {
  const std::string message = concat(spec(), ": ", action, " failed: ", driver().describe(result));
  if (result == kOutOfMemory) throw OutOfMemoryError(message);
  throw DeviceError(message);
}

const std::vector<Gpu*>& gpus() {
  static const std::vector<Gpu*>& all = *new std::vector<Gpu*>(find_gpus());
  return all;
}

}  // namespace devferry::detail::cuda
