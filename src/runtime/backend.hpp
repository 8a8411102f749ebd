#pragma once

// What a back end implements. It translates these calls to one vendor's API and nothing more: the
// core has validated, planned and ordered them, keeps operands alive, and never passes zero bytes.
// Failures throw `DeviceError`, `OutOfMemoryError` or `CompileError`. Destructors never throw.
// Every call may come from any thread, but one `Stream` is fed by one thread at a time.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "devferry/device.hpp"
#include "devferry/error.hpp"
#include "runtime/dialect.hpp"

namespace devferry::detail {

/// What a stream has to know about memory in order to move it.
enum class Residence : std::uint8_t {
  Pageable,  ///< Ordinary host memory, or another context's pinned memory.
  Pinned,
  Shared,
  Device,
};

/// One byte of memory. It has a handle, an address or both: a `cl_mem` is no pointer.
struct Location {
  void* handle = nullptr;
  std::int64_t offset = 0;       ///< From the start of `handle`; 0 without one.
  std::byte* address = nullptr;  ///< Of this very byte.
  Residence residence = Residence::Pageable;

  Location operator+(std::int64_t bytes) const {
    return {handle, handle != nullptr ? offset + bytes : 0,
            address != nullptr ? address + bytes : nullptr, residence};
  }
};

/// Memory as a back end hands it over.
struct Region {
  Location start = {};
  bool host_accessible = false;   ///< The host may dereference `start.address` when work has ended.
  bool kernel_accessible = true;  ///< The context's kernels can take it as an argument.
  bool host_transferable = true;  ///< If not, it is neither mapped nor sent to or from the host.
  bool zeroed = false;
  std::shared_ptr<const void> keeper = nullptr;  ///< Frees it. No work is pending by then.
};

/// `depth` slices of `height` rows of `width` bytes. Where there are several rows, a row pitch is
/// at least `width`. Where there are several slices, a slice pitch is a multiple of the row pitch
/// and at least `height` of them. The two sides share no byte, and one at least is on the device.
struct Transfer {
  struct Side {
    Location start = {};
    std::int64_t row_pitch = 0;
    std::int64_t slice_pitch = 0;
  };
  Side dst = {};
  Side src = {};
  std::int64_t width = 0;
  std::int64_t height = 1;
  std::int64_t depth = 1;

  bool is_linear() const { return height == 1 && depth == 1; }
};

class Context;
class DlpackRules;

/// Contiguous bytes between the device memory of two contexts that `Context::connect` has joined.
struct PeerTransfer {
  struct Side {
    Context* context = nullptr;
    Location start = {};
  };
  Side dst = {};
  Side src = {};
  std::int64_t nbytes = 0;
};

/// A point in a stream. Both calls throw `DeviceError` if the work before it failed.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual bool done() = 0;
  virtual void wait() = 0;
};

/// An entry point of a loaded program, which it keeps alive.
class Function {
 public:
  virtual ~Function() = default;
  /// The most threads that one block of it may have.
  virtual std::int64_t max_block_size() const = 0;
};

/// Compiled code, loaded into one context.
class Program {
 public:
  virtual ~Program() = default;
  virtual std::shared_ptr<Function> function(const std::string& name) = 0;
};

/// Bytes passed by value, or memory. For memory the kernel receives the start of the handle if
/// there is one, else the address, so callers pass `Location::offset` along in an argument of its
/// own.
struct Argument {
  std::span<const std::byte> value = {};
  std::optional<Location> memory = std::nullopt;
};

struct Launch {
  std::array<std::int64_t, 3> grid = {1, 1, 1};  ///< In blocks.
  std::array<std::int64_t, 3> block = {1, 1, 1};
  std::span<const Argument> arguments = {};  ///< Valid during the call only.
};

/// From a driver that does part of a transfer within the call, and cannot say how far it got.
class PartialTransfer : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

/// An in-order sequence of commands. Only `synchronize` has to block. A command that throws has not
/// been enqueued, and writes nothing, unless it throws `PartialTransfer`.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual void transfer(const Transfer& transfer) = 0;
  virtual void fill(Location start, std::int64_t nbytes, std::uint8_t value) = 0;
  virtual void launch(Function& function, const Launch& launch) = 0;

  /// `launch` on an idle stream that is synchronized next, so it may run on the calling thread.
  virtual void launch_blocking(Function& function, const Launch& launch) {
    this->launch(function, launch);
  }

  /// On a stream of either context.
  virtual void transfer_between_peers(const PeerTransfer& transfer);

  /// A hint to move shared memory to this stream's device, or to the host.
  virtual void prefetch(Location /*start*/, std::int64_t /*nbytes*/, bool /*to_host*/) {}

  /// Whether `call` is available. Without it the core waits for the stream and runs the job itself.
  virtual bool can_call() const { return false; }

  /// Runs `job` in stream order on a thread where it may block and use any driver. It never throws.
  virtual void call(std::function<void()> job);

  /// Holds later commands back until `fence`. Returns false if it is not one this driver knows.
  virtual bool wait(const std::shared_ptr<Fence>& fence) = 0;

  /// A fence behind everything so far, which will be reached without any further call.
  virtual std::shared_ptr<Fence> record() = 0;

  virtual void synchronize() = 0;

  /// The vendor's own stream or queue, if there is one.
  virtual void* native_handle() const { return nullptr; }
};

/// What the core plans by.
struct DeviceInfo {
  std::string backend = {};
  int index = 0;
  std::string name = {};
  bool is_gpu = false;
  std::vector<MemoryKind> kinds = {};
  std::int64_t max_allocation = 0;
  std::int64_t alignment = 1;  ///< Of every allocation.

  /// Its memory is the host's, so that `Context::map` is cheap and beats a transfer.
  bool shares_host_memory = false;
  /// Large transfers of pageable memory go faster through the core's pinned staging.
  bool stages_pageable = false;
  /// Rows narrower than this go faster through a kernel than in a pitched transfer. On PoCL a
  /// kernel wins for rows of 8 bytes and loses from 64.
  std::int64_t wide_row = 64;

  /// What its compiler takes. Null if it runs no kernels.
  const Dialect* dialect = nullptr;
  /// A binary that was built under another `Context::binary_key` may run here, and `Context::load`
  /// can tell whether it does. The core tries such binaries when there is no compiler.
  bool checks_foreign_binaries = false;
  /// The driver builds more code for each block shape at launch, which later binaries include.
  bool compiles_at_launch = false;
  std::array<std::int64_t, 3> max_grid = {};
  std::array<std::int64_t, 3> max_block = {};
};

/// Someone else's memory, as its driver describes it.
struct AdoptedRegion {
  Region region = {};
  MemoryKind kind = MemoryKind::Device;
};

/// One device in one vendor context. Creating one is cheap: the vendor's context may be made on
/// first use. Streams, regions and programs keep alive whatever of it they need.
class Context {
 public:
  virtual ~Context() = default;

  virtual const DeviceInfo& info() const = 0;

  /// `kind` is one of `info().kinds`, and `nbytes` at most `info().max_allocation`.
  virtual Region allocate(std::int64_t nbytes, MemoryKind kind) = 0;

  /// Describes `nbytes` at a raw address. Throws `std::invalid_argument` if the driver can tell
  /// that they are not this context's.
  virtual AdoptedRegion adopt(std::byte* address, std::int64_t nbytes) = 0;

  virtual std::unique_ptr<Stream> create_stream() = 0;

  /// Whether the driver takes this transfer of several rows. It takes every linear one.
  virtual bool accepts(const Transfer& /*transfer*/) const { return true; }

  /// Whether the driver has pinned this host memory, for whichever context or library.
  virtual bool has_pinned(const std::byte* /*address*/, std::int64_t /*nbytes*/) { return false; }

  /// Prepares for `PeerTransfer`s with `other`, and for streams of each to wait for the other's
  /// fences. Returns false if the driver has no such transfers.
  virtual bool connect(Context& /*other*/) { return false; }

  /// Lends the host `nbytes` that it cannot otherwise reach, until the result is dropped. Called
  /// only if `info().shares_host_memory`, with one of this context's streams, which is idle.
  virtual std::shared_ptr<std::byte> map(Stream& stream, Location start, std::int64_t nbytes,
                                         bool writable);

  /// How its memory and streams are named in DLPack. By default only what the host can reach is.
  virtual const DlpackRules& dlpack_rules() const;

  /// Whether `compile` is available on this machine. May open the compiler to find out.
  virtual bool can_compile() { return false; }

  /// Names the architecture and driver: contexts with equal keys can load each other's binaries.
  /// Empty if what `compile` returns is not worth keeping.
  virtual std::string binary_key() { return {}; }

  /// Source in `info().dialect` to bytes for `load`. Throws `CompileError` with the build log.
  virtual std::string compile(const std::string& source, std::span<const std::string> options);

  /// Throws `CompileError` if the driver refuses the bytes.
  virtual std::shared_ptr<Program> load(const std::string& binary);
};

/// One vendor API.
struct Backend {
  std::string name;
  /// Opens the driver and returns a context for each device, in index order. Throws `DeviceError`
  /// with the reason and remedy if there is none. Called at most once.
  std::function<std::vector<std::shared_ptr<Context>>()> discover;
  /// The DLPack device types that it imports. Known here, so that no other driver has to be opened.
  std::vector<std::int32_t> dlpack_types = {};
  /// Its devices' dialect. Known here, so that a kernel's `language` is checked without a driver.
  const Dialect* dialect = nullptr;
};

/// The back ends of this build, `cpu` first, then in the order in which a default GPU is chosen.
std::vector<Backend> builtin_backends();

}  // namespace devferry::detail
