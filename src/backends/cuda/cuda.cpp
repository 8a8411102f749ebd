#include "backends/cuda/cuda.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <set>

#include "backends/cuda/compiler.hpp"
#include "backends/cuda/dialect.hpp"
#include "backends/cuda/dlpack.hpp"
#include "backends/cuda/exportable.hpp"
#include "backends/cuda/gpu.hpp"
#include "backends/cuda/memory.hpp"
#include "backends/cuda/program.hpp"
#include "backends/cuda/stream.hpp"
#include "devferry/error.hpp"
#include "support/arithmetic.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace devferry::detail::cuda {
namespace {

/// `DEVFERRY_CUDA_CACHE_BYTES`. A bad value is reported by allocations. An error during discovery
/// would only hide the GPUs, and programs would quietly run on another device.
class CacheSetting {
 public:
  CacheSetting() {
    const char* setting = std::getenv("DEVFERRY_CUDA_CACHE_BYTES");
    text_ = setting != nullptr ? setting : "";
    const char* end = text_.data() + text_.size();
    if (std::from_chars(text_.data(), end, bytes_).ptr != end) bytes_ = -1;
  }

  std::int64_t bytes_or(std::int64_t by_default) const { return bytes_ >= 0 ? bytes_ : by_default; }

  void check() const {
    if (text_.empty() || bytes_ >= 0) return;
    fail<DeviceError>("DEVFERRY_CUDA_CACHE_BYTES must be a whole number of bytes, not '", text_,
                      "'");
  }

 private:
  std::string text_;
  std::int64_t bytes_ = -1;
};

DeviceInfo describe(const Gpu& gpu, const CacheSetting& cache) {
  std::array<char, 256> name = {};
  gpu.check(driver().cuDeviceGetName(name.data(), name.size() - 1, gpu.device()),
            "querying the device");
  std::size_t own_bytes = 0;
  gpu.check(driver().cuDeviceTotalMem_v2(&own_bytes, gpu.device()), "querying the device");
  const std::int64_t host_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  DeviceInfo info = {
      .backend = "cuda",
      .index = gpu.ordinal(),
      .name = name.data(),
      .is_gpu = true,
      .kinds = {MemoryKind::Device, MemoryKind::Shared, MemoryKind::Host},
      // Managed and pinned memory may exceed the GPU's own.
      .max_allocation = static_cast<std::int64_t>(own_bytes) + host_bytes,
      .alignment = 256,
      .stages_pageable = true,
      .blocks_on_pageable = true,
      // Other libraries cannot reclaim what devferry keeps, so it keeps only a small share.
      .device_cache_bytes = cache.bytes_or(static_cast<std::int64_t>(own_bytes) / 16),
      .host_cache_bytes = cache.bytes_or(std::min(host_bytes / 16, 1024 * kMiB)),
      .wide_row = kWideRowOverBus,
      .dialect = &kDialect,
      // Another driver's cubin, or an older GPU's PTX, may run here.
      .checks_foreign_binaries = true,
      .max_grid = {gpu.attribute(kMaxGridDimX), gpu.attribute(kMaxGridDimY),
                   gpu.attribute(kMaxGridDimZ)},
      .max_block = {gpu.attribute(kMaxBlockDimX), gpu.attribute(kMaxBlockDimY),
                    gpu.attribute(kMaxBlockDimZ)},
  };
  if (gpu.attribute(kManagedMemory) == 0) std::erase(info.kinds, MemoryKind::Shared);
  return info;
}

/// Enables direct transfers between the two GPUs if the hardware supports them. A failure is
/// harmless: either access is already enabled, or the driver will copy through the host.
void try_enable_peer_access(Gpu& gpu, Gpu& peer) {
  int possible = 0;
  driver().cuDeviceCanAccessPeer(&possible, gpu.device(), peer.device());
  if (possible == 0) return;
  const Gpu::Current current(gpu);
  driver().cuCtxEnablePeerAccess(peer.context(), 0);
}

class CudaContext final : public Context {
 public:
  explicit CudaContext(Gpu& gpu)
      : gpu_(gpu), info_(describe(gpu, cache_setting_)), max_pitch_(gpu.attribute(kMaxPitch)) {}

  const DeviceInfo& info() const override { return info_; }

  Region allocate(std::int64_t nbytes, MemoryKind kind) override {
    cache_setting_.check();
    return cuda::allocate(gpu_, nbytes, kind);
  }

  AdoptedRegion adopt(std::byte* address, std::int64_t nbytes) override {
    return cuda::adopt(gpu_, address, nbytes);
  }

  std::unique_ptr<Stream> create_stream() override { return cuda::create_stream(gpu_); }

  CommonStreams common_streams() override { return common_streams_; }

  bool accepts(const Transfer& transfer) const override {
    return cuda::accepts(transfer, max_pitch_);
  }

  Pinning pinning_of(const std::byte* address, std::int64_t nbytes) override {
    return cuda::pinning_of(gpu_, address, nbytes);
  }

  bool connect(Context& other) override {
    const auto* peer = dynamic_cast<CudaContext*>(&other);
    if (peer == nullptr) return false;
    const std::scoped_lock lock(mutex_);
    if (connected_.insert(peer).second) {
      try_enable_peer_access(gpu_, peer->gpu_);
      try_enable_peer_access(peer->gpu_, gpu_);
    }
    return true;
  }

  ExportableMemory* exportable_memory() override { return exportable_memory_.get(); }

  const DlpackRules& dlpack_rules() const override { return cuda::dlpack_rules(); }

  bool can_compile() override { return compiler().has_value(); }

  std::string binary_key() override {
    return concat("cuda sm_", gpu_.architecture(), " driver ", driver().version);
  }

  std::string compile(const std::string& source, std::span<const std::string> options) override {
    const std::optional<Compiler>& found = compiler();
    if (!found) {
      fail<CompileError>("compiling for ", gpu_.spec(), " needs NVRTC, and none was found for sm_",
                         gpu_.architecture(), " and a CUDA ", driver().version / 1000,
                         " driver; install it with: pip install 'devferry[cuda]'");
    }
    return found->compile(source, options).encode();
  }

  std::shared_ptr<Program> load(const std::string& binary) override {
    return cuda::load(gpu_, Binary::decode(binary));
  }

 private:
  const std::optional<Compiler>& compiler() {
    const std::scoped_lock lock(mutex_);
    if (!searched_for_compiler_) compiler_ = Compiler::find(gpu_.architecture());
    searched_for_compiler_ = true;
    return compiler_;
  }

  Gpu& gpu_;
  CacheSetting cache_setting_;
  DeviceInfo info_;
  std::int64_t max_pitch_;
  std::unique_ptr<ExportableMemory> exportable_memory_ = make_exportable_memory(gpu_);
  // A fence in the legacy stream also comes after the blocking streams and the per-thread ones.
  CommonStreams common_streams_ = {wrap_stream(gpu_, legacy_handle(), nullptr), every_stream(gpu_)};

  Mutex mutex_;
  std::set<const CudaContext*> connected_;
  bool searched_for_compiler_ = false;
  std::optional<Compiler> compiler_;
};

}  // namespace

std::vector<std::shared_ptr<Context>> discover() {
  std::vector<std::shared_ptr<Context>> contexts;
  for (Gpu* gpu : gpus()) contexts.push_back(std::make_shared<CudaContext>(*gpu));
  return contexts;
}

}  // namespace devferry::detail::cuda
