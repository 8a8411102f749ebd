#pragma once

#include <atomic>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/driver.hpp"
#include "support/fork.hpp"

namespace devferry::detail::cuda {

/// A GPU and its primary context, which is the context that all libraries built on the CUDA runtime
/// use. The context is retained on first use and never released, because the last release would
/// reset it.
class Gpu {
 public:
  /// Makes the context current for a scope, and then restores the thread's previous context.
  class Current {
   public:
    explicit Current(Gpu& gpu);
    ~Current();
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;

   private:
    bool pushed_ = false;
  };

  /// For a scope with calls that allocate, free, query or wait. While any library captures a graph,
  /// the driver would by default refuse those calls and spoil the capture.
  class RelaxedCapture {
   public:
    RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
    ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
    RelaxedCapture(const RelaxedCapture&) = delete;
    RelaxedCapture& operator=(const RelaxedCapture&) = delete;

   private:
    int mode_ = kCaptureModeRelaxed;
  };

  /// Both of the above.
  class BesideCapture {
   public:
    explicit BesideCapture(Gpu& gpu) : current_(gpu) {}

   private:
    Current current_;
    RelaxedCapture relaxed_;
  };

  explicit Gpu(int ordinal);

  int ordinal() const { return ordinal_; }
  int device() const { return device_; }
  std::string spec() const;
  int attribute(int which) const;

  /// 90 for sm_90.
  int architecture() const { return architecture_; }

  CUctx_st* context();

  /// Throws `OutOfMemoryError` or `DeviceError` unless `result` is success.
  void check(int result, std::string_view action) const {
    if (result != kSuccess) report(result, action);
  }

  /// Releases `handle` by calling the given driver function. It is meant for destructors: it does
  /// nothing in a forked child, and it ignores failures, which mean that the context is broken or
  /// already destroyed.
  template <class... Handle>
  void release(int (*DriverApi::*function)(Handle...), Handle... handle) noexcept {
    if (generation_ != fork_generation()) return;
    if (driver().cuCtxPushCurrent_v2(context_.load()) != kSuccess) return;
    const RelaxedCapture relaxed;
    (driver().*function)(handle...);
    CUctx_st* popped = nullptr;
    driver().cuCtxPopCurrent_v2(&popped);
  }

  /// Events are reused, because every queued call records one. The context must be current.
  CUevent_st* take_event();
  void return_event(CUevent_st* event) noexcept;

 private:
  [[noreturn]] void report(int result, std::string_view action) const;

  int ordinal_;
  int device_ = 0;
  int architecture_ = 0;
  unsigned generation_ = fork_generation();
  std::atomic<CUctx_st*> context_ = nullptr;
  Mutex events_mutex_;
  std::vector<CUevent_st*> idle_events_;
};

/// All GPUs, ordered by ordinal. They live as long as the process. Throws the same errors as
/// `driver()`.
const std::vector<Gpu*>& gpus();

}  // namespace devferry::detail::cuda
