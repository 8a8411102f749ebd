#include "backends/cpu/cpu.hpp"

#include <sys/sysinfo.h>

#include <fstream>
#include <string>
#include <utility>

#include "backends/cpu/compiler.hpp"
#include "backends/cpu/dialect.hpp"
#include "backends/cpu/program.hpp"
#include "devferry/error.hpp"
#include "hostcopy/pages.hpp"
#include "runtime/worker.hpp"
#include "support/text.hpp"

namespace devferry::detail::cpu {
namespace {

std::string processor_name() {
  std::ifstream cpuinfo("/proc/cpuinfo");
  for (std::string line; std::getline(cpuinfo, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

std::int64_t installed_memory() {
  struct sysinfo system{};
  sysinfo(&system);
  return static_cast<std::int64_t>((system.totalram + system.totalswap) * system.mem_unit);
}

/// A thread that runs jobs. The core copies host memory itself, so it sends no transfers or fills.
class CpuStream final : public Stream {
 public:
  void transfer(const Transfer& /*transfer*/) override {
    fail<DeviceError>("cpu has no transfers");
  }
  void fill(Location /*start*/, std::int64_t /*nbytes*/, std::uint8_t /*value*/) override {
    fail<DeviceError>("cpu has no fills");
  }
  void launch(Function& function, const Launch& launch) override {
    worker_.post(launcher_.prepare(function, launch));
  }
  /// Runs the kernel on the calling thread if its stack has room, because a round trip to the
  /// worker thread takes longer than a small kernel.
  void launch_blocking(Function& function, const Launch& launch) override {
    if (has_stack_for_kernels()) {
      launcher_.prepare(function, launch)();
    } else {
      this->launch(function, launch);
    }
  }

  bool can_call() const override { return true; }
  void call(std::function<void()> job) override { worker_.post(std::move(job)); }
  std::shared_ptr<Fence> record() override { return worker_.fence(); }
  void synchronize() override { worker_.fence()->wait(); }

 private:
  Launcher launcher_;
  Worker worker_;
};

class CpuContext final : public Context {
 public:
  const DeviceInfo& info() const override { return info_; }

  Region allocate(std::int64_t nbytes, MemoryKind /*kind*/) override {
    hostcopy::HostBlock block = hostcopy::allocate_host(nbytes);
    return {.start = {.address = block.bytes.get()},
            .host_accessible = true,
            .zeroed = block.zeroed,
            .keeper = std::move(block.bytes)};
  }

  AdoptedRegion adopt(std::byte* address, std::int64_t /*nbytes*/) override {
    return {{.start = {.address = address}, .host_accessible = true}};
  }

  Region use_host_memory(HostPages pages) override {
    return {.start = {.address = pages.start},
            .host_accessible = true,
            .keeper = std::move(pages.keeper)};
  }

  std::unique_ptr<Stream> create_stream() override { return std::make_unique<CpuStream>(); }

  bool can_compile() override { return has_compiler(); }
  std::string binary_key() override { return "cpu|" + instruction_set(); }
  std::string compile(const std::string& source, std::span<const std::string> options) override {
    return cpu::compile(source, options);
  }
  std::shared_ptr<Program> load(const std::string& binary) override { return load_program(binary); }

 private:
  DeviceInfo info_{.backend = "cpu",
                   .name = processor_name(),
                   .kinds = {MemoryKind::Device, MemoryKind::Shared, MemoryKind::Host},
                   .max_allocation = installed_memory(),
                   .alignment = hostcopy::kHostAlignment,
                   .shares_host_memory = true,
                   .dialect = &kDialect,
                   .max_grid = {kMaxGridExtent, kMaxGridExtent, kMaxGridExtent},
                   .max_block = {kMaxBlockSize, kMaxBlockSize, kMaxBlockSize}};
};

}  // namespace

std::vector<std::shared_ptr<Context>> discover() { return {std::make_shared<CpuContext>()}; }

}  // namespace devferry::detail::cpu
