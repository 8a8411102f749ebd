#pragma once

#include "backends/cuda/gpu.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail::cuda {

/// An event, which whoever creates the fence then records.
class CudaFence final : public Fence {
 public:
  /// The GPU's context must be current.
  explicit CudaFence(Gpu& gpu) : gpu_(gpu), event_(gpu.take_event()) {}
  ~CudaFence() override { gpu_.return_event(event_); }
  CudaFence(const CudaFence&) = delete;
  CudaFence& operator=(const CudaFence&) = delete;

  static bool is_one(const Fence& fence) {
    return dynamic_cast<const CudaFence*>(&fence) != nullptr;
  }
  static CUevent_st* event_of(const Fence& fence) {
    return static_cast<const CudaFence&>(fence).event_;
  }

  bool done() override {
    const Gpu::BesideCapture current(gpu_);
    const int result = driver().cuEventQuery(event_);
    if (result == kNotReady) return false;
    gpu_.check(result, "queued work");
    return true;
  }

  void wait() override {
    const Gpu::BesideCapture current(gpu_);
    gpu_.check(driver().cuEventSynchronize(event_), "queued work");
  }

 private:
  Gpu& gpu_;
  CUevent_st* event_;
};

}  // namespace devferry::detail::cuda
