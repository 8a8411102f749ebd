#pragma once

// The interface that a back end implements. A back end only translates these calls to one vendor's
// API. The core has already validated, planned and ordered them, keeps operands alive, and never
// passes zero bytes. Failures throw `DeviceError`, `OutOfMemoryError` or `CompileError`.
// Destructors never throw. Any call may come from any thread, but only one thread at a time submits
// to a given `Stream`.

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
#include "support/files.hpp"

namespace devferry::detail {

/// Where memory resides, which a stream has to know in order to copy it.
enum class Residence : std::uint8_t {
  Pageable,  ///< Ordinary host memory, or another context's pinned memory.
  Pinned,
  Shared,
  Device,
};

/// The location of one byte. It has a handle, an address or both, because some memory, such as a
/// `cl_mem`, has no pointer.
struct Location {
  void* handle = nullptr;
  std::int64_t offset = 0;       ///< From the start of `handle`; 0 without one.
  std::byte* address = nullptr;  ///< The address of this byte, with `offset` already applied.
  Residence residence = Residence::Pageable;

  Location operator+(std::int64_t bytes) const {
    return {handle, handle != nullptr ? offset + bytes : 0,
            address != nullptr ? address + bytes : nullptr, residence};
  }
};

class Sharers;

/// A block of memory that a back end has allocated or adopted.
struct Region {
  Location start = {};
  bool host_accessible = false;   ///< The host may dereference `start.address` when work has ended.
  bool kernel_accessible = true;  ///< The context's kernels can take it as an argument.
  /// If false, it is never mapped or transferred to or from the host.
  bool host_transferable = true;
  bool zeroed = false;
  /// Releasing this frees the memory. No work is pending on the memory by then.
  std::shared_ptr<const void> keeper = nullptr;
  /// Other libraries' use of the block. The core sets this. On `cpu` it is usually null.
  std::shared_ptr<Sharers> sharers = nullptr;
  /// The core sets this too. See `Mirror::shift`.
  std::int64_t mirror_shift = 0;
};

/// A copy of `depth` slices of `height` rows of `width` bytes. If there are several rows, each row
/// pitch is at least `width`. If there are several slices, each slice pitch is a multiple of the
/// row pitch and at least `height` times the row pitch. The source and destination share no byte,
/// and at least one of them is on the device.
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

/// A contiguous copy between the device memory of two contexts that `Context::connect` has
/// connected.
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

using Fences = std::vector<std::shared_ptr<Fence>>;

/// An entry point of a loaded program. It keeps the program alive.
class Function {
 public:
  virtual ~Function() = default;
  /// The maximum number of threads per block for this function.
  virtual std::int64_t max_block_size() const = 0;
};

/// Compiled code, loaded into one context.
class Program {
 public:
  virtual ~Program() = default;
  virtual std::shared_ptr<Function> function(const std::string& name) = 0;
};

/// A kernel argument: either bytes passed by value, or memory. For memory, the kernel receives the
/// start of the handle if there is one, and otherwise the address. Callers therefore pass
/// `Location::offset` as a separate argument.
struct Argument {
  std::span<const std::byte> value = {};
  std::optional<Location> memory = std::nullopt;
  /// If positive, the argument is neither: it is shared memory of this size for each block. See
  /// `Dialect::passes_shared_memory`.
  std::int64_t shared_bytes = 0;
};

/// What CUDA allows a kernel that does not ask for more.
inline constexpr std::int64_t kMaxDynamicSharedBytes = std::int64_t{48} * 1024;

struct Launch {
  std::array<std::int64_t, 3> grid = {1, 1, 1};  ///< In blocks.
  std::array<std::int64_t, 3> block = {1, 1, 1};
  std::span<const Argument> arguments = {};  ///< Valid during the call only.
  std::int64_t shared_bytes = 0;             ///< The dynamic shared memory of each block.
};

/// Thrown when a transfer fails in a driver that does part of the copy during the call and cannot
/// report how much it wrote.
class PartialTransfer : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

/// An in-order sequence of commands. Only `synchronize` has to block. If a command throws, it has
/// not been enqueued and has written nothing, unless the exception is `PartialTransfer`.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual void transfer(const Transfer& transfer) = 0;
  virtual void fill(Location start, std::int64_t nbytes, std::uint8_t value) = 0;
  virtual void launch(Function& function, const Launch& launch) = 0;

  /// Like `launch`, but the stream is idle and the caller will synchronize it next, so the kernel
  /// may run on the calling thread.
  virtual void launch_blocking(Function& function, const Launch& launch) {
    this->launch(function, launch);
  }

  /// May be called on a stream of either of the two contexts.
  virtual void transfer_between_peers(const PeerTransfer& transfer);

  /// A hint to move shared memory to this stream's device, or to the host.
  virtual void prefetch(Location /*start*/, std::int64_t /*nbytes*/, bool /*to_host*/) {}

  /// Whether `call` is available. Without it, a queue runs jobs on the thread that feeds its
  /// stream.
  virtual bool can_call() const { return false; }

  /// Runs `job` in stream order, on a thread where it may block and use any driver. The job never
  /// throws.
  virtual void call(std::function<void()> job);

  /// Whether `wait` takes this fence.
  virtual bool can_wait(const Fence& /*fence*/) const { return false; }

  /// Makes later commands wait for `fence`.
  virtual void wait(const std::shared_ptr<Fence>& fence);

  /// Records a fence after all the commands so far. It must be reached without any further call,
  /// such as a flush.
  virtual std::shared_ptr<Fence> record() = 0;

  virtual void synchronize() = 0;

  /// The vendor's own stream or queue, if there is one.
  virtual void* native_handle() const { return nullptr; }

  /// Wrappers of one vendor's stream have the same identity, if the back end can tell.
  virtual const void* identity() const {
    return native_handle() != nullptr ? native_handle() : this;
  }

  /// Whether commands and fences would now go into another library's graph, or spoil that graph,
  /// instead of running.
  virtual bool is_capturing() { return false; }
};

using Streams = std::vector<std::shared_ptr<Stream>>;

/// Streams that stand for other libraries' work, if the vendor has them. Any thread may record a
/// fence in them, or make them wait, at any time.
struct CommonStreams {
  /// What those libraries use unless they are told otherwise. A fence in it comes after their work
  /// on every such stream.
  std::shared_ptr<Stream> by_default = nullptr;
  /// All streams of the context. A fence in it spoils any graph capture, and `is_capturing` cannot
  /// see every one. So none is recorded by the way, as when the user merely drops something.
  std::shared_ptr<Stream> every = nullptr;
};

/// How far a context can use some host memory directly.
enum class Pinning : std::uint8_t { None, ForTransfers, ForKernels };

/// The `DeviceInfo::wide_row` of a device behind a bus. Short rows waste time on the bus, and
/// packing them on the device first costs only a small part of the transfer time.
inline constexpr std::int64_t kWideRowOverBus = 1024;

/// The properties of a device that the core uses for planning.
struct DeviceInfo {
  std::string backend = {};
  int index = 0;
  std::string name = {};
  bool is_gpu = false;
  std::vector<MemoryKind> kinds = {};
  std::int64_t max_allocation = 0;
  std::int64_t alignment = 1;  ///< The alignment that every allocation has.

  /// The device's memory is host memory, so `Context::map` is cheap and faster than a transfer.
  bool shares_host_memory = false;
  /// Large transfers of pageable memory go faster through the core's pinned staging.
  bool stages_pageable = false;
  /// A transfer of pageable memory waits in the call, unless it is a small upload.
  bool blocks_on_pageable = false;
  /// How many bytes of freed device memory, and of freed pinned memory, to keep for reuse.
  std::int64_t device_cache_bytes = 0;
  std::int64_t host_cache_bytes = 0;
  /// Rows narrower than this go faster through a kernel than in a pitched transfer. On PoCL a
  /// kernel wins for rows of 8 bytes and loses from 64.
  std::int64_t wide_row = 64;

  /// The C dialect that the device's compiler accepts. Null if the device cannot run kernels.
  const Dialect* dialect = nullptr;
  /// A binary that was built under another `Context::binary_key` may run here, and `Context::load`
  /// can tell whether it does. The core tries such binaries when there is no compiler.
  bool checks_foreign_binaries = false;
  /// The driver compiles more code at launch for each block shape, and binaries retrieved later
  /// include that code.
  bool compiles_at_launch = false;
  std::array<std::int64_t, 3> max_grid = {};
  std::array<std::int64_t, 3> max_block = {};
};

/// Memory that devferry did not allocate, as described by its driver.
struct AdoptedRegion {
  Region region = {};
  MemoryKind kind = MemoryKind::Device;
};

/// Names one piece of hardware, the same in every process.
using DeviceIdentity = std::array<char, 16>;

/// A device's own memory, in allocations that other processes can map.
class ExportableMemory {
 public:
  virtual ~ExportableMemory() = default;

  virtual DeviceIdentity identity() = 0;

  /// The size of an allocation is a multiple of this.
  virtual std::int64_t granularity() = 0;

  /// The memory lives until every copy of this descriptor, and every mapping, is gone.
  virtual Descriptor allocate(std::int64_t nbytes) = 0;

  /// Gives a whole allocation, from any process, a device address until the result is released.
  virtual std::shared_ptr<std::byte> map(int descriptor, std::int64_t nbytes, bool readonly) = 0;
};

/// Whole pages of host memory, for a device to use as memory of `kind`.
struct HostPages {
  std::byte* start = nullptr;
  std::int64_t nbytes = 0;
  MemoryKind kind = MemoryKind::Device;
  bool readonly = false;
  /// Keeps them valid. It may be released on any thread.
  std::shared_ptr<const void> keeper = nullptr;
};

/// One device in one vendor context. Creating one is cheap, because the vendor's context may be
/// created on first use. Streams, regions and programs keep alive the parts of the context that
/// they need.
class Context {
 public:
  virtual ~Context() = default;

  virtual const DeviceInfo& info() const = 0;

  /// `kind` is one of `info().kinds`, and `nbytes` at most `info().max_allocation`.
  virtual Region allocate(std::int64_t nbytes, MemoryKind kind) = 0;

  /// Describes `nbytes` at a raw address. Throws `std::invalid_argument` if the driver can tell
  /// that the memory does not belong to this context.
  virtual AdoptedRegion adopt(std::byte* address, std::int64_t nbytes) = 0;

  virtual std::unique_ptr<Stream> create_stream() = 0;

  virtual CommonStreams common_streams() { return {}; }

  /// Whether the driver supports this multi-row transfer. Linear transfers are always supported.
  virtual bool accepts(const Transfer& /*transfer*/) const { return true; }

  /// Whether the driver has pinned this host memory, for any context or library.
  virtual Pinning pinning_of(const std::byte* /*address*/, std::int64_t /*nbytes*/) {
    return Pinning::None;
  }

  /// Prepares for `PeerTransfer`s with `other`, and for streams of each to wait for the other's
  /// fences. Returns false if the driver has no such transfers.
  virtual bool connect(Context& /*other*/) { return false; }

  /// Maps `nbytes` that the host cannot otherwise access, until the result is released. Called only
  /// if `info().shares_host_memory`. `stream` belongs to this context and is idle.
  virtual std::shared_ptr<std::byte> map(Stream& stream, Location start, std::int64_t nbytes,
                                         bool writable);

  /// A region that is `pages` themselves, and not a copy. Called only if
  /// `info().shares_host_memory`.
  virtual Region use_host_memory(HostPages pages);

  /// Null unless the device's own memory can be shared between processes.
  virtual ExportableMemory* exportable_memory() { return nullptr; }

  /// How DLPack describes this context's memory and streams. The default rules cover only
  /// host-accessible memory.
  virtual const DlpackRules& dlpack_rules() const;

  /// Whether `compile` is available on this machine. May open the compiler to find out.
  virtual bool can_compile() { return false; }

  /// Identifies the architecture and driver. Contexts with equal keys can load each other's
  /// binaries. Empty if the output of `compile` is not worth caching.
  virtual std::string binary_key() { return {}; }

  /// Compiles source in `info().dialect` to a binary for `load`. Throws `CompileError` with the
  /// build log.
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
  /// The DLPack device types that this back end imports. They are listed here so that an import
  /// does not have to open any other driver.
  std::vector<std::int32_t> dlpack_types = {};
  /// The dialect of this back end's devices. It is given here so that a kernel's `language` can be
  /// checked without opening a driver.
  const Dialect* dialect = nullptr;
};

/// The back ends of this build, `cpu` first, then in the order in which a default GPU is chosen.
std::vector<Backend> builtin_backends();

}  // namespace devferry::detail
