#include "backends/cuda/stream.hpp"

#include <utility>

#include "backends/cuda/program.hpp"
#include "devferry/detail/small_vector.hpp"

namespace devferry::detail::cuda {
namespace {

class CudaFence final : public Fence {
 public:
  explicit CudaFence(Gpu& gpu) : gpu_(gpu), event_(gpu.take_event()) {}
  ~CudaFence() override { gpu_.return_event(event_); }
  CudaFence(const CudaFence&) = delete;
  CudaFence& operator=(const CudaFence&) = delete;

  CUevent_st* event() const { return event_; }

  bool done() override {
    const Gpu::Current current(gpu_);
    const int result = driver().cuEventQuery(event_);
    if (result == kNotReady) return false;
    gpu_.check(result, "queued work");
    return true;
  }

  void wait() override {
    const Gpu::Current current(gpu_);
    gpu_.check(driver().cuEventSynchronize(event_), "queued work");
  }

 private:
  Gpu& gpu_;
  CUevent_st* event_;
};

/// The pitch to give the driver. If each slice has only one row, the slice pitch serves as the row
/// pitch.
std::int64_t pitch_of(const Transfer::Side& side, const Transfer& transfer) {
  return transfer.height == 1 ? side.slice_pitch : side.row_pitch;
}

template <class Side>
Side describe(const Transfer::Side& side, const Transfer& transfer) {
  Side result;
  result.pitch = pitch_of(side, transfer);
  if (side.start.residence == Residence::Pageable) {
    result.memory_type = kHostMemory;
    result.host = side.start.address;
  } else {
    result.memory_type = kUnifiedMemory;
    result.device = as_address(side.start.address);
  }
  if constexpr (requires { result.slice_rows; }) {
    result.slice_rows = side.slice_pitch / side.row_pitch;
  }
  return result;
}

class CudaStream final : public Stream {
 public:
  CudaStream(Gpu& gpu, CUstream_st* handle, std::shared_ptr<const void> owner)
      : gpu_(gpu), handle_(handle), owner_(std::move(owner)) {}

  void transfer(const Transfer& transfer) override {
    const Gpu::Current current(gpu_);
    const auto width = static_cast<std::size_t>(transfer.width);
    const auto height = static_cast<std::size_t>(transfer.height);
    const auto depth = static_cast<std::size_t>(transfer.depth);
    int result = kSuccess;
    if (transfer.is_linear()) {
      result = driver().cuMemcpyAsync(as_address(transfer.dst.start.address),
                                      as_address(transfer.src.start.address), width, handle_);
    } else if (height == 1 || depth == 1) {
      const Copy2D copy = {describe<Copy2D::Side>(transfer.src, transfer),
                           describe<Copy2D::Side>(transfer.dst, transfer), width, height * depth};
      result = driver().cuMemcpy2DAsync_v2(&copy, handle_);
    } else {
      const Copy3D copy = {describe<Copy3D::Side>(transfer.src, transfer),
                           describe<Copy3D::Side>(transfer.dst, transfer), width, height, depth};
      result = driver().cuMemcpy3DAsync_v2(&copy, handle_);
    }
    try {
      gpu_.check(result, "a transfer");
    } catch (const DeviceError& error) {
      throw PartialTransfer(error.what());  // The driver may stage a transfer piece by piece.
    }
  }

  void transfer_between_peers(const PeerTransfer& transfer) override {
    const Gpu::Current current(gpu_);
    const auto context_of = [](const PeerTransfer::Side& side) {
      return gpus()[side.context->info().index]->context();
    };
    gpu_.check(
        driver().cuMemcpyPeerAsync(as_address(transfer.dst.start.address), context_of(transfer.dst),
                                   as_address(transfer.src.start.address), context_of(transfer.src),
                                   transfer.nbytes, handle_),
        "a transfer between GPUs");
  }

  void fill(Location start, std::int64_t nbytes, std::uint8_t value) override {
    const Gpu::Current current(gpu_);
    gpu_.check(driver().cuMemsetD8Async(as_address(start.address), value, nbytes, handle_),
               "filling memory");
  }

  void launch(Function& function, const Launch& launch) override {
    CUfunc_st* const kernel = handle_for(function, launch.arguments);
    SmallVector<void*, 16> parameters;
    for (const Argument& argument : launch.arguments) {
      const void* value = argument.value.data();
      if (argument.memory) value = static_cast<const void*>(&argument.memory->address);
      parameters.push_back(const_cast<void*>(value));
    }
    const Gpu::Current current(gpu_);
    gpu_.check(driver().cuLaunchKernel(kernel, launch.grid[0], launch.grid[1], launch.grid[2],
                                       launch.block[0], launch.block[1], launch.block[2], 0,
                                       handle_, parameters.data(), nullptr),
               "launching a kernel");
  }

  void prefetch(Location start, std::int64_t nbytes, bool to_host) override {
    if (gpu_.attribute(kConcurrentManagedAccess) == 0) return;
    const Gpu::Current current(gpu_);
    gpu_.check(driver().cuMemPrefetchAsync(as_address(start.address), nbytes,
                                           to_host ? kCpuDevice : gpu_.device(), handle_),
               "prefetching");
  }

  bool wait(const std::shared_ptr<Fence>& fence) override {
    const auto* known = dynamic_cast<const CudaFence*>(fence.get());
    if (known == nullptr) return false;
    const Gpu::Current current(gpu_);
    gpu_.check(driver().cuStreamWaitEvent(handle_, known->event(), 0), "waiting for an event");
    return true;
  }

  std::shared_ptr<Fence> record() override {
    const Gpu::Current current(gpu_);
    auto fence = std::make_shared<CudaFence>(gpu_);
    gpu_.check(driver().cuEventRecord(fence->event(), handle_), "recording an event");
    return fence;
  }

  void synchronize() override {
    const Gpu::Current current(gpu_);
    gpu_.check(driver().cuStreamSynchronize(handle_), "work on the GPU");
  }

  void* native_handle() const override { return handle_; }

 private:
  Gpu& gpu_;
  CUstream_st* handle_;
  std::shared_ptr<const void> owner_;
};

}  // namespace

std::unique_ptr<Stream> create_stream(Gpu& gpu) {
  const Gpu::Current current(gpu);
  CUstream_st* handle = nullptr;
  gpu.check(driver().cuStreamCreate(&handle, kStreamNonBlocking), "creating a stream");
  const auto destroy = [&gpu](CUstream_st* stream) {
    gpu.release(&DriverApi::cuStreamDestroy_v2, stream);
  };
  return wrap_stream(gpu, handle, std::shared_ptr<CUstream_st>(handle, destroy));
}

std::unique_ptr<Stream> wrap_stream(Gpu& gpu, CUstream_st* handle,
                                    std::shared_ptr<const void> owner) {
  return std::make_unique<CudaStream>(gpu, handle, std::move(owner));
}

bool accepts(const Transfer& transfer, std::int64_t max_pitch) {
  const auto on_host = [](const Transfer::Side& side) {
    return side.start.residence == Residence::Pageable || side.start.residence == Residence::Pinned;
  };
  // For a copy within a GPU, the driver may reject any pitch that it did not choose itself.
  return (on_host(transfer.dst) || on_host(transfer.src)) &&
         pitch_of(transfer.dst, transfer) <= max_pitch &&
         pitch_of(transfer.src, transfer) <= max_pitch;
}

}  // namespace devferry::detail::cuda
