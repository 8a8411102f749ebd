#include "runtime/device_state.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "devferry/error.hpp"
#include "hostcopy/pages.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

// Further streams are freed after use, so that a burst of threads does not pin memory forever.
constexpr std::size_t kMaxIdleStreams = 4;

bool offers(const DeviceInfo& info, MemoryKind kind) {
  return std::ranges::find(info.kinds, kind) != info.kinds.end();
}

}  // namespace

Location BorrowedStream::host_staging(int slot, std::int64_t nbytes) {
  return reserve(host_.at(slot), nbytes, MemoryKind::Host);
}

Location BorrowedStream::device_staging(std::int64_t nbytes) {
  return reserve(device_, nbytes, MemoryKind::Device);
}

Location BorrowedStream::reserve(Staging& staging, std::int64_t nbytes, MemoryKind kind) {
  if (nbytes > staging.nbytes) {
    stream_->synchronize();
    staging = {};
    const auto size = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(nbytes)));
    if (offers(context_.info(), kind)) {
      staging = {context_.allocate(size, kind), size};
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
      is_cpu_(spec_ == "cpu") {}

bool DeviceState::has_kind(MemoryKind kind) const { return offers(info(), kind); }

void DeviceState::check_usable() const {
  if (!is_usable()) {
    fail<DeviceError>(spec_, " cannot be used after fork, because the parent process had opened ",
                      "its driver; start processes with the 'spawn' or 'forkserver' method");
  }
}

void DeviceState::with_borrowed_stream(FunctionRef<void(BorrowedStream&)> work) {
  check_usable();
  std::unique_ptr<BorrowedStream> borrowed;
  {
    const std::scoped_lock lock(idle_streams_mutex_);
    if (!idle_streams_.empty()) {
      borrowed = std::move(idle_streams_.back());
      idle_streams_.pop_back();
    }
  }
  if (!borrowed) borrowed = std::make_unique<BorrowedStream>(*context_);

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

  const std::scoped_lock lock(idle_streams_mutex_);
  if (idle_streams_.size() < kMaxIdleStreams) idle_streams_.push_back(std::move(borrowed));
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
