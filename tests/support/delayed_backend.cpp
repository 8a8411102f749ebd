#include "delayed_backend.hpp"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "backends/cpu/compiler.hpp"
#include "backends/cpu/dialect.hpp"
#include "backends/cpu/program.hpp"
#include "devferry/error.hpp"
#include "runtime/registry.hpp"
#include "runtime/worker.hpp"

namespace devferry::testing {
namespace {

using detail::Fence;
using detail::Location;
using detail::Transfer;

// Far longer than a caller needs to get from enqueueing work to looking at its result.
constexpr std::chrono::microseconds kDelay{500};
constexpr int kStaleByte = 0xA5;

void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "delayed back end: the core broke a rule: %s\n", rule);
  std::abort();
}

/// One allocation. The handle in a `Location` points to it.
struct Block {
  Block(int device, std::int64_t size)
      : device(device), size(size), bytes(std::make_unique_for_overwrite<std::byte[]>(size)) {
    std::memset(bytes.get(), kStaleByte, size);
    delayed_controls().live_bytes += size;
  }
  ~Block() {
    require(pending == 0, "memory is freed only after its work");
    delayed_controls().live_bytes -= size;
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  int device;
  std::int64_t size;
  std::unique_ptr<std::byte[]> bytes;
  std::atomic<int> pending{0};
};

void count_pending(const Location& location, int change) {
  if (location.handle != nullptr) static_cast<Block*>(location.handle)->pending += change;
}

class DelayedFence final : public Fence {
 public:
  DelayedFence(std::shared_ptr<Fence> reached, bool failed)
      : reached_(std::move(reached)), failed_(failed) {}

  bool done() override {
    if (!reached_->done()) return false;
    if (failed_) throw DeviceError("injected transfer failure");
    return true;
  }

  void wait() override {
    reached_->wait();
    done();
  }

 private:
  std::shared_ptr<Fence> reached_;
  bool failed_;
};

class DelayedStream final : public detail::Stream {
 public:
  explicit DelayedStream(int device) : device_(device) {}

  void transfer(const Transfer& transfer) override {
    require(transfer.width > 0 && transfer.height > 0 && transfer.depth > 0, "no empty transfers");
    require(transfer.dst.start.handle != nullptr || transfer.src.start.handle != nullptr,
            "one side of a transfer is on the device");
    std::byte* dst = resolve(transfer.dst, transfer);
    const std::byte* src = resolve(transfer.src, transfer);
    ++delayed_controls().transfers;
    delayed_controls().transferred_bytes += transfer.width * transfer.height * transfer.depth;
    if (delayed_controls().fail_next_transfer.exchange(false)) {
      failed_ = true;
      return;
    }
    run_later(transfer, [=] {
      for (std::int64_t z = 0; z < transfer.depth; ++z) {
        for (std::int64_t y = 0; y < transfer.height; ++y) {
          std::memcpy(dst + (z * transfer.dst.slice_pitch) + (y * transfer.dst.row_pitch),
                      src + (z * transfer.src.slice_pitch) + (y * transfer.src.row_pitch),
                      transfer.width);
        }
      }
    });
  }

  void fill(Location start, std::int64_t nbytes, std::uint8_t value) override {
    const Transfer row{{start}, {}, nbytes};
    run_later(row, [=, dst = resolve(row.dst, row)] { std::memset(dst, value, nbytes); });
  }

  void launch(detail::Function& function, const detail::Launch& launch) override {
    std::vector arguments(launch.arguments.begin(), launch.arguments.end());
    std::vector<Location> operands;
    for (detail::Argument& argument : arguments) {
      if (!argument.memory) continue;
      require(argument.memory->address == nullptr, "a kernel takes no host memory");
      if (argument.memory->handle == nullptr) continue;
      const Block& block = *static_cast<Block*>(argument.memory->handle);
      require(block.device == device_, "a kernel touches its own device's memory only");
      count_pending(operands.emplace_back(*argument.memory), 1);
      argument.memory->address = block.bytes.get();
    }
    call([operands, job = launcher_.prepare(function, {launch.grid, launch.block, arguments})] {
      job();
      for (const Location& operand : operands) count_pending(operand, -1);
    });
  }

  bool can_call() const override { return true; }

  void call(std::function<void()> job) override {
    worker_.post([job = std::move(job), due = std::chrono::steady_clock::now() + kDelay] {
      std::this_thread::sleep_until(due);
      while (delayed_controls().paused) std::this_thread::sleep_for(kDelay);
      job();
    });
  }

  std::shared_ptr<Fence> record() override {
    return std::make_shared<DelayedFence>(worker_.fence(), std::exchange(failed_, false));
  }

  void synchronize() override { record()->wait(); }

 private:
  std::byte* resolve(const Transfer::Side& side, const Transfer& transfer) const {
    require(transfer.height == 1 || side.row_pitch >= transfer.width, "rows do not overlap");
    require(transfer.depth == 1 || (side.slice_pitch % side.row_pitch == 0 &&
                                    side.slice_pitch >= side.row_pitch * transfer.height),
            "slices are whole rows apart and do not overlap");
    if (side.start.handle == nullptr) return side.start.address;
    const Block& block = *static_cast<Block*>(side.start.handle);
    const std::int64_t end = side.start.offset + ((transfer.depth - 1) * side.slice_pitch) +
                             ((transfer.height - 1) * side.row_pitch) + transfer.width;
    require(block.device == device_, "a stream touches its own device's memory only");
    require(side.start.offset >= 0 && end <= block.size, "transfers stay inside their buffer");
    return block.bytes.get() + side.start.offset;
  }

  void run_later(const Transfer& operands, std::function<void()> work) {
    count_pending(operands.dst.start, 1);
    count_pending(operands.src.start, 1);
    call([operands, work = std::move(work)] {
      work();
      count_pending(operands.dst.start, -1);
      count_pending(operands.src.start, -1);
    });
  }

  int device_;
  bool failed_ = false;
  detail::cpu::Launcher launcher_;
  detail::Worker worker_;
};

/// The CPU's dialect under a language name that the core has never heard of.
const detail::Dialect& dialect() {
  static const detail::Dialect own = [] {
    detail::Dialect renamed = detail::cpu::kDialect;
    renamed.language = "delayed";
    return renamed;
  }();
  return own;
}

class DelayedContext final : public detail::Context {
 public:
  explicit DelayedContext(int index)
      : info_{.backend = "delayed",
              .index = index,
              .name = "Delayed test device",
              .kinds = {MemoryKind::Device},
              .max_allocation = std::int64_t{8} << 30,
              .dialect = &dialect(),
              .max_grid = {detail::cpu::kMaxGridExtent, 65535, 65535},
              .max_block = {1024, 1024, 64}} {}

  const detail::DeviceInfo& info() const override { return info_; }

  detail::Region allocate(std::int64_t nbytes, MemoryKind kind) override {
    require(nbytes > 0 && kind == MemoryKind::Device, "allocations are of an offered kind");
    const auto block = std::make_shared<Block>(info_.index, nbytes);
    return {.start = {.handle = block.get(), .residence = detail::Residence::Device},
            .keeper = block};
  }

  detail::AdoptedRegion adopt(std::byte* /*address*/, std::int64_t /*nbytes*/) override {
    throw std::invalid_argument("memory of a delayed device has no address");
  }

  std::unique_ptr<detail::Stream> create_stream() override {
    return std::make_unique<DelayedStream>(info_.index);
  }

  // User kernels run as host code. `can_compile` stays false, so that copies never use kernels.
  std::string binary_key() override { return "delayed|" + detail::cpu::instruction_set(); }
  std::string compile(const std::string& source, std::span<const std::string> options) override {
    return detail::cpu::compile(source, options);
  }
  std::shared_ptr<detail::Program> load(const std::string& binary) override {
    return detail::cpu::load_program(binary);
  }

 private:
  detail::DeviceInfo info_;
};

std::vector<std::shared_ptr<detail::Context>> discover() {
  return {std::make_shared<DelayedContext>(0), std::make_shared<DelayedContext>(1)};
}

// Registers the back end for the Python tests. The development build links this file into the
// extension module.
[[maybe_unused]] const bool kRegisteredOnLoad = [] {
  if (std::getenv("DEVFERRY_TEST_BACKEND") != nullptr) register_delayed_backend();
  return true;
}();

}  // namespace

DelayedControls& delayed_controls() {
  static DelayedControls controls;
  return controls;
}

void register_delayed_backend() {
  static std::once_flag once;
  std::call_once(once, [] { detail::register_backend({"delayed", discover, {}, &dialect()}); });
}

}  // namespace devferry::testing
