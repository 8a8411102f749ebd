#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/backend.hpp"
#include "runtime/block_cache.hpp"
#include "support/fork.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

class DeviceState;

/// A stream that a blocking call borrows from a device, with staging memory that is kept for reuse.
class BorrowedStream {
 public:
  /// The number of pieces of host staging. While the host works on one, the link has the next one
  /// at hand as soon as it has finished another.
  static constexpr int kSlots = 3;

  explicit BorrowedStream(DeviceState& device);

  Stream& stream() { return *stream_; }

  /// Host staging memory, pinned if the device supports that. Growing it waits for the stream.
  Location host_staging(int slot, std::int64_t nbytes);
  std::int64_t host_staging_bytes(int slot) const { return host_.at(slot).nbytes; }

  /// Device staging memory. One buffer is enough, because the stream uses it in order.
  Location device_staging(std::int64_t nbytes);

 private:
  struct Staging {
    Region region;
    std::int64_t nbytes = 0;
  };
  Location reserve(Staging& staging, std::int64_t nbytes, MemoryKind kind);

  DeviceState& device_;
  std::unique_ptr<Stream> stream_;
  std::array<Staging, kSlots> host_;
  Staging on_device_;
};

/// The core's state for one `Context`. A `Device` handle points to this.
class DeviceState {
 public:
  explicit DeviceState(std::shared_ptr<Context> context);

  const std::string& spec() const { return spec_; }
  const DeviceInfo& info() const { return context_->info(); }
  bool is_cpu() const { return is_cpu_; }
  bool has_kind(MemoryKind kind) const;

  /// False in a forked child, for a driver that the parent had opened.
  bool is_usable() const { return is_cpu_ || generation_ == fork_generation(); }

  /// Throws `DeviceError` unless `is_usable()`.
  void check_usable() const;

  /// Calls `check_usable()`, then returns the context.
  Context& context() const {
    check_usable();
    return *context_;
  }

  /// The cache that allocations of `kind` come from. Null on `cpu`, which allocates directly.
  BlockCache* cache(MemoryKind kind) const { return caches_.at(static_cast<int>(kind)).get(); }
  std::shared_ptr<BlockCache> make_cache(MemoryKind kind, BlockCache::Limits limits) const;

  /// Frees the blocks that are kept for reuse, and the idle streams with their staging.
  void trim();

  /// An idle stream. Give it back once it is idle again, or drop it if it has failed.
  std::unique_ptr<BorrowedStream> borrow_stream();
  void give_back(std::unique_ptr<BorrowedStream> borrowed);

  /// Runs `work` with an idle stream, and waits for that stream even if `work` throws.
  void with_borrowed_stream(FunctionRef<void(BorrowedStream&)> work);

  /// The entry point `name` of one of devferry's own programs, built from `source()` the first time
  /// that `key` is seen.
  std::shared_ptr<Function> builtin_function(const std::string& key, const std::string& name,
                                             FunctionRef<std::string()> source);

 private:
  std::shared_ptr<Context> context_;
  std::string spec_;
  bool is_cpu_;
  unsigned generation_ = fork_generation();
  std::array<std::shared_ptr<BlockCache>, 3> caches_;  ///< By `MemoryKind`.

  Mutex idle_streams_mutex_;
  std::vector<std::unique_ptr<BorrowedStream>> idle_streams_;
  Mutex functions_mutex_;
  std::map<std::string, std::shared_ptr<Function>> functions_;
};

}  // namespace devferry::detail
