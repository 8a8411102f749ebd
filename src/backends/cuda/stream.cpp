#include "backends/cuda/stream.hpp"

#include <atomic>
#include <map>
#include <utility>

#include "backends/cuda/exchange.hpp"
#include "backends/cuda/fence.hpp"
#include "backends/cuda/program.hpp"
#include "devferry/detail/small_vector.hpp"
#include "runtime/interruption.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace devferry::detail::cuda {
namespace {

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

class CudaStream : public Stream {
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
                                       launch.block[0], launch.block[1], launch.block[2],
                                       launch.shared_bytes, handle_, parameters.data(), nullptr),
               "launching a kernel");
  }

  void prefetch(Location start, std::int64_t nbytes, bool to_host) override {
    if (gpu_.attribute(kConcurrentManagedAccess) == 0) return;
    const Gpu::Current current(gpu_);
    gpu_.check(driver().cuMemPrefetchAsync(as_address(start.address), nbytes,
                                           to_host ? kCpuDevice : gpu_.device(), handle_),
               "prefetching");
  }

  bool can_wait(const Fence& fence) const override { return CudaFence::is_one(fence); }

  void wait(const std::shared_ptr<Fence>& fence) override {
    const Gpu::Current current(gpu_);
    gpu_.check(driver().cuStreamWaitEvent(handle_, CudaFence::event_of(*fence), 0),
               "waiting for an event");
  }

  std::shared_ptr<Fence> record() override {
    const Gpu::Current current(gpu_);
    auto fence = std::make_shared<CudaFence>(gpu_);
    gpu_.check(driver().cuEventRecord(CudaFence::event_of(*fence), handle_), "recording an event");
    return fence;
  }

  void synchronize() override {
    const Gpu::BesideCapture current(gpu_);
    gpu_.check(driver().cuStreamSynchronize(handle_), "work on the GPU");
  }

  void* native_handle() const override { return handle_; }

  // Every GPU's legacy stream has the same handle.
  const void* identity() const override {
    return handle_ == legacy_handle() ? static_cast<const void*>(&gpu_) : handle_;
  }

  bool is_capturing() override {
    const Gpu::Current current(gpu_);
    int status = kNotCapturing;
    const int result = driver().cuStreamIsCapturing(handle_, &status);
    // That is the legacy stream's answer while a stream that is ordered with it is being captured.
    if (result == kCaptureImplicit) return true;
    gpu_.check(result, "querying a stream");
    return status != kNotCapturing;
  }

 protected:
  Gpu& gpu() const { return gpu_; }

 private:
  Gpu& gpu_;
  CUstream_st* handle_;
  std::shared_ptr<const void> owner_;
};

std::atomic<bool (*)()> capture_probe{nullptr};

/// Takes fences and waits for a whole context. Everything else goes to its legacy stream.
class EveryStream final : public CudaStream {
 public:
  explicit EveryStream(Gpu& gpu) : CudaStream(gpu, legacy_handle(), nullptr) {}

  bool can_wait(const Fence& fence) const override {
    return has_context_events() && CudaStream::can_wait(fence);
  }

  void wait(const std::shared_ptr<Fence>& fence) override {
    const Gpu::Current current(gpu());
    gpu().check(driver().cuCtxWaitEvent(gpu().context(), CudaFence::event_of(*fence)),
                "making every stream wait");
  }

  std::shared_ptr<Fence> record() override {
    const Gpu::BesideCapture current(gpu());
    if (!has_context_events()) {
      run_unlocked([this] { gpu().check(driver().cuCtxSynchronize(), "work on the GPU"); });
      return CudaStream::record();
    }
    auto fence = std::make_shared<CudaFence>(gpu());
    const int result = driver().cuCtxRecordEvent(gpu().context(), CudaFence::event_of(*fence));
    if (result == kCaptureUnsupported) {
      fail<DeviceError>("this memory has to be ordered with every stream of ", gpu().spec(),
                        ", and one is under graph capture, which is now invalid; make this call ",
                        "before the capture or after it");
    }
    gpu().check(result, "recording an event for every stream");
    return fence;
  }

  // The legacy stream's identity is the address of the GPU.
  const void* identity() const override { return reinterpret_cast<const char*>(&gpu()) + 1; }

  bool is_capturing() override {
    const auto probe = capture_probe.load();
    return CudaStream::is_capturing() || (probe != nullptr && probe());
  }

 private:
  static bool has_context_events() {
    constexpr int kFirstVersion = 12050;
    return driver().version >= kFirstVersion && driver().cuCtxRecordEvent != nullptr;
  }
};

/// The streams that devferry has created and not yet destroyed.
struct OwnStreams {
  Mutex mutex;
  std::map<CUstream_st*, std::weak_ptr<CUstream_st>> all;
};

OwnStreams& own_streams() {
  static OwnStreams& instance = *new OwnStreams;
  return instance;
}

}  // namespace

std::unique_ptr<Stream> create_stream(Gpu& gpu) {
  const Gpu::BesideCapture current(gpu);
  CUstream_st* handle = nullptr;
  gpu.check(driver().cuStreamCreate(&handle, kStreamNonBlocking), "creating a stream");
  const auto destroy = [&gpu](CUstream_st* stream) {
    {
      const std::scoped_lock lock(own_streams().mutex);
      own_streams().all.erase(stream);
    }
    gpu.release(&DriverApi::cuStreamDestroy_v2, stream);
  };
  const std::shared_ptr<CUstream_st> owner(handle, destroy);
  const std::scoped_lock lock(own_streams().mutex);
  own_streams().all[handle] = owner;
  return wrap_stream(gpu, handle, owner);
}

std::shared_ptr<const void> find_own_stream(CUstream_st* handle) {
  const std::scoped_lock lock(own_streams().mutex);
  const auto found = own_streams().all.find(handle);
  return found != own_streams().all.end() ? found->second.lock() : nullptr;
}

void set_capture_probe(bool (*probe)()) { capture_probe = probe; }

std::unique_ptr<Stream> every_stream(Gpu& gpu) { return std::make_unique<EveryStream>(gpu); }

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
