#include "backends/cpu/program.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>
#include <vector>

#include "backends/cpu/compiler.hpp"
#include "devferry/error.hpp"
#include "devferry/layout.hpp"
#include "runtime/host_abi.hpp"
#include "support/arithmetic.hpp"
#include "support/files.hpp"
#include "support/text.hpp"
#include "threads/thread_pool.hpp"

namespace devferry::detail::cpu {
namespace {

/// The stack size of one kernel thread: the kernel's frame, room for the C library and a signal
/// handler, and five extra cache lines so that the tops of neighbouring stacks fall into different
/// cache sets.
constexpr std::int64_t kStackBytes = kMaxFrameBytes + (32 * kKiB) + 320;

/// A launch is split into this many pieces per worker, which is enough to balance the load when
/// blocks differ in cost.
constexpr std::int64_t kPiecesPerWorker = 16;

class HostFunction final : public Function {
 public:
  HostFunction(const HostEntry& entry, std::shared_ptr<void> library)
      : entry_(entry), library_(std::move(library)) {}

  std::int64_t max_block_size() const override { return kMaxBlockSize; }
  const HostEntry& entry() const { return entry_; }

 private:
  HostEntry entry_;
  std::shared_ptr<void> library_;
};

class HostProgram final : public Program {
 public:
  explicit HostProgram(void* library) : library_(library, dlclose) {}

  std::shared_ptr<Function> function(const std::string& name) override {
    const void* entry = dlsym(library_.get(), concat(kHostEntryPrefix, name).c_str());
    if (entry == nullptr) fail<CompileError>("the program has no kernel named '", name, "'");
    return std::make_shared<HostFunction>(*static_cast<const HostEntry*>(entry), library_);
  }

 private:
  std::shared_ptr<void> library_;
};

/// A path to `descriptor` that differs on every call. The dynamic loader identifies a library by
/// its path, but descriptor numbers are reused. So the path encodes a serial number in binary,
/// using the no-op components "/" and "./".
std::string unique_path(int descriptor) {
  static std::atomic<std::uint64_t> count = 0;
  std::string path = "/proc/self/fd/";
  for (std::uint64_t serial = ++count; serial != 0; serial /= 2) {
    path += serial % 2 == 0 ? "/" : "./";
  }
  return concat(path, descriptor);
}

/// A launch with its own copy of the arguments.
class Job {
 public:
  Job(const HostEntry& entry, const Launch& launch) : entry_(entry) {
    std::int64_t size = 0;
    for (const Argument& argument : launch.arguments) size += slot_words(argument);
    words_.resize(size);
    std::uint64_t* slot = words_.data();
    for (const Argument& argument : launch.arguments) {
      if (argument.memory) {
        *slot = reinterpret_cast<std::uintptr_t>(argument.memory->address);
      } else {
        std::memcpy(slot, argument.value.data(), argument.value.size());
      }
      addresses_.push_back(slot);
      slot += slot_words(argument);
    }
    blocks_ = launch.grid[0] * launch.grid[1] * launch.grid[2];
    launch_ = {launch.grid, launch.block, addresses_.data(), kStackBytes,
               std::min<std::int64_t>(thread_count(), blocks_)};
  }

  std::int64_t stack_bytes() const {
    const std::int64_t threads = launch_.block[0] * launch_.block[1] * launch_.block[2];
    return entry_.needs_stacks != 0 ? launch_.workers * threads * kStackBytes : 0;
  }

  void run(std::byte* stacks) const {
    const std::int64_t piece = ceil_div(blocks_, launch_.workers * kPiecesPerWorker);
    std::atomic<std::int64_t> next = 0;
    parallel_for(launch_.workers, [&](std::int64_t worker) {
      std::byte* own = stacks + (worker * (stack_bytes() / launch_.workers));
      for (std::int64_t first = next.fetch_add(piece); first < blocks_;
           first = next.fetch_add(piece)) {
        entry_.run(&launch_, first, std::min(first + piece, blocks_), own);
      }
    });
  }

 private:
  static std::int64_t slot_words(const Argument& argument) {
    return argument.memory ? 1 : ceil_div(std::ssize(argument.value), sizeof(std::uint64_t));
  }

  HostEntry entry_;
  std::vector<std::uint64_t> words_;
  std::vector<const void*> addresses_;
  HostLaunch launch_;
  std::int64_t blocks_ = 0;
};

/// The address range of the calling thread's stack. Empty if the C library cannot report it.
ByteRange stack_of_this_thread() {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return {};
  void* lowest = nullptr;
  std::size_t nbytes = 0;
  pthread_attr_getstack(&attributes, &lowest, &nbytes);
  pthread_attr_destroy(&attributes);
  const auto begin = reinterpret_cast<std::intptr_t>(lowest);
  return {begin, begin + static_cast<std::int64_t>(nbytes)};
}

}  // namespace

bool has_stack_for_kernels() {
  thread_local const ByteRange kStack = stack_of_this_thread();
  // The caller may be a coroutine that runs on a separate stack, outside that range.
  const auto here = reinterpret_cast<std::intptr_t>(__builtin_frame_address(0));
  return here > kStack.begin + (2 * kStackBytes) && here < kStack.end;
}

std::shared_ptr<Program> load_program(const std::string& binary) {
  // Load from an in-memory file, because the temporary folder may be full or forbid execution.
  const int file = memfd_create("devferry-kernel", MFD_CLOEXEC);
  if (file < 0 || !write_all(file, binary)) {
    const std::string reason = std::generic_category().message(errno);
    if (file >= 0) close(file);
    fail<DeviceError>("cpu cannot load a kernel: ", reason);
  }
  void* library = dlopen(unique_path(file).c_str(), RTLD_NOW | RTLD_LOCAL);
  close(file);
  if (library == nullptr) fail<CompileError>("the loader refused the binary: ", dlerror());
  return std::make_shared<HostProgram>(library);
}

std::function<void()> Launcher::prepare(Function& function, const Launch& launch) {
  auto job = std::make_shared<const Job>(static_cast<HostFunction&>(function).entry(), launch);
  if (job->stack_bytes() > stacks_size_) reserve_stacks(job->stack_bytes());
  return [job = std::move(job), stacks = stacks_] { job->run(stacks.get()); };
}

void Launcher::reserve_stacks(std::int64_t nbytes) {
  // Only the top page or two of each stack is ever touched.
  void* start = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    fail<OutOfMemoryError>("cannot reserve ", nbytes,
                           " bytes of stacks for a kernel with barriers; use smaller blocks");
  }
  madvise(start, nbytes, MADV_NOHUGEPAGE);
  stacks_ = {static_cast<std::byte*>(start), [nbytes](std::byte* bytes) { munmap(bytes, nbytes); }};
  stacks_size_ = nbytes;
}

}  // namespace devferry::detail::cpu
