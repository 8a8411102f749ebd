#include "runtime/device_state.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "devferry/error.hpp"
#include "hostcopy/pages.hpp"
#include "runtime/shareable/arena.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

// Enough for a checkpoint's threads, with one stream each and one more for a staged copy. Further
// streams are freed after use, so that a burst of threads does not pin memory forever.
constexpr std::size_t kMaxIdleStreams = 16;
// Enough for a loop that uploads one batch while another library computes on the one before.
constexpr std::int64_t kSpareBlocks = 3;

}  // namespace

BorrowedStream::BorrowedStream(DeviceState& device)
    : device_(device), stream_(device.context().create_stream()) {}

Location BorrowedStream::host_staging(int slot, std::int64_t nbytes) {
  return reserve(host_.at(slot), nbytes, MemoryKind::Host);
}

Location BorrowedStream::device_staging(std::int64_t nbytes) {
  return reserve(on_device_, nbytes, MemoryKind::Device);
}

Location BorrowedStream::reserve(Staging& staging, std::int64_t nbytes, MemoryKind kind) {
  if (nbytes > staging.nbytes) {
    stream_->synchronize();
    staging = {};
    const auto size = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(nbytes)));
    if (device_.has_kind(kind)) {
      try {
        staging = {device_.context().allocate(size, kind), size};
      } catch (const OutOfMemoryError&) {
        device_.trim();
        staging = {device_.context().allocate(size, kind), size};
      }
    } else {
      const std::shared_ptr<std::byte> bytes = hostcopy::allocate_host(size).bytes;
      staging = {{.start = {.address = bytes.get()}, .keeper = bytes}, size};
    }
  }
  return staging.region.start;
}

DeviceState::DeviceState(std::shared_ptr<Context> context)
    : context_(std::move(context)),
      spec_(info().backend == "cpu" ? "cpu" : concat(info().backend, ':', info().index)),
      is_cpu_(spec_ == "cpu") {
  if (is_cpu_) return;
  for (const auto& [kind, held] : {std::pair{MemoryKind::Device, info().device_cache_bytes},
                                   {MemoryKind::Shared, 0},
                                   {MemoryKind::Host, info().host_cache_bytes}}) {
    caches_.at(static_cast<int>(kind)) =
        make_cache(kind, {.held = held, .spare_blocks = kSpareBlocks});
  }
}

std::shared_ptr<BlockCache> DeviceState::make_cache(MemoryKind kind,
                                                    BlockCache::Limits limits) const {
  return std::make_shared<BlockCache>(context_, spec_, kind, limits);
}

void DeviceState::trim() {
  for (const std::shared_ptr<BlockCache>& cache : caches_) {
    if (cache) cache->trim();
  }
  Arena::trim_for(*this);
  std::vector<std::unique_ptr<BorrowedStream>> idle;  // Destroyed after the lock is released.
  const std::scoped_lock lock(idle_streams_mutex_);
  if (is_usable()) idle.swap(idle_streams_);
}

bool DeviceState::has_kind(MemoryKind kind) const {
  return std::ranges::count(info().kinds, kind) > 0;
}

void DeviceState::check_usable() const {
  if (!is_usable()) {
    fail<DeviceError>(spec_, " cannot be used after fork, because the parent process had opened ",
                      "its driver; start processes with the 'spawn' or 'forkserver' method");
  }
}

std::unique_ptr<BorrowedStream> DeviceState::borrow_stream() {
  check_usable();
  {
    const std::scoped_lock lock(idle_streams_mutex_);
    if (!idle_streams_.empty()) {
      std::unique_ptr<BorrowedStream> borrowed = std::move(idle_streams_.back());
      idle_streams_.pop_back();
      return borrowed;
    }
  }
  return std::make_unique<BorrowedStream>(*this);
}

void DeviceState::give_back(std::unique_ptr<BorrowedStream> borrowed) {
  const std::scoped_lock lock(idle_streams_mutex_);
  if (idle_streams_.size() < kMaxIdleStreams) idle_streams_.push_back(std::move(borrowed));
}

void DeviceState::with_borrowed_stream(FunctionRef<void(BorrowedStream&)> work) {
  std::unique_ptr<BorrowedStream> borrowed = borrow_stream();
  try {
    work(*borrowed);
  } catch (...) {
    // Wait, because the commands already enqueued still use the caller's operands.
    try {
      borrowed->stream().synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first failure says more.
    }
    throw;
  }
  borrowed->stream().synchronize();
  give_back(std::move(borrowed));
}

std::shared_ptr<Function> DeviceState::builtin_function(const std::string& key,
                                                        const std::string& name,
                                                        FunctionRef<std::string()> source) {
  const std::scoped_lock lock(functions_mutex_);
  std::shared_ptr<Function>& function = functions_[key];
  if (!function) function = context().load(context().compile(source(), {}))->function(name);
  return function;
}

}  // namespace devferry::detail
