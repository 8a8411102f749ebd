#include "grid.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <csignal>

#include "memory.hpp"

// NOLINTBEGIN(cert-err52-cpp,modernize-avoid-setjmp-longjmp): the jumps switch between fibers.
// `swapcontext` would make a system call for each.

namespace cuda_double {
namespace {

constexpr std::size_t kStackBytes = std::size_t{1} << 20;
constexpr std::array<int, 5> kSignals = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};

/// Runs threads of a block, one after the other, until one of them stops at a barrier.
struct Fiber {
  void* stack = nullptr;
  bool started = false;
  std::jmp_buf resume_point = {};
  Index3 thread_index = {};
  int barrier_site = -1;  ///< The barrier that it is waiting at, or -1.
};

/// The launch in progress. The driver's lock makes it the only one.
struct Scheduler {
  Context* context = nullptr;
  Grid grid;
  pthread_t host_thread = {};
  unsigned int threads_started = 0;
  bool backwards = false;
  Fiber* running = nullptr;
  std::jmp_buf resume_point = {};
  sigjmp_buf fault_point = {};
  CUresult fault_code = CUDA_SUCCESS;
  const char* fault_rule = nullptr;
  std::array<Fiber, kMaxBlockThreads> fibers;
  /// A fixed size, because a signal handler fills it. A plan's kernel may touch thousands.
  std::array<Allocation*, 16384> exposed = {};
  std::size_t exposed_count = 0;
  std::array<struct sigaction, kSignals.size()> displaced_handlers = {};

  unsigned int block_size() const { return grid.threads.x * grid.threads.y * grid.threads.z; }
};

Scheduler& scheduler() { return immortal<Scheduler>(); }

Index3 unflatten(std::uint64_t index, Index3 shape) {
  return {static_cast<unsigned int>(index % shape.x),
          static_cast<unsigned int>(index / shape.x % shape.y),
          static_cast<unsigned int>(index / shape.x / shape.y)};
}

[[noreturn]] void abandon_launch(CUresult code, const char* rule) {
  scheduler().fault_code = code;
  scheduler().fault_rule = rule;
  siglongjmp(scheduler().fault_point, 1);
}

[[gnu::noinline]] void suspend(int barrier_site) {
  Fiber& fiber = *scheduler().running;
  fiber.barrier_site = barrier_site;
  if (_setjmp(fiber.resume_point) == 0) _longjmp(scheduler().resume_point, 1);
}

[[noreturn]] void fiber_main() {
  Scheduler& s = scheduler();
  for (;;) {
    while (s.threads_started < s.block_size()) {
      const unsigned int turn = s.threads_started++;
      s.running->thread_index =
          unflatten(s.backwards ? s.block_size() - 1 - turn : turn, s.grid.threads);
      s.grid.state->thread_index = s.running->thread_index;
      s.grid.kernel->run(s.grid.arguments);
    }
    suspend(-1);
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  if (fiber.stack == nullptr) {
    fiber.stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  }
  fiber.started = true;
  ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {fiber.stack, 0, kStackBytes};
  entry.uc_link = nullptr;
  makecontext(&entry, fiber_main, 0);
  setcontext(&entry);
}

[[gnu::noinline]] void resume(Fiber& fiber) {
  scheduler().running = &fiber;
  scheduler().grid.state->thread_index = fiber.thread_index;
  if (_setjmp(scheduler().resume_point) != 0) return;
  if (!fiber.started) start(fiber);
  _longjmp(fiber.resume_point, 1);
}

void run_block() {
  Scheduler& s = scheduler();
  s.threads_started = 0;
  std::size_t used = 0;
  while (s.threads_started < s.block_size()) resume(s.fibers.at(used++));
  for (int site = 0; site >= 0;) {
    site = -1;
    for (std::size_t i = 0; i < used; ++i) {
      Fiber& fiber = s.fibers.at(i);
      if (fiber.barrier_site < 0) continue;
      if (site >= 0 && fiber.barrier_site != site) {
        abandon_launch(CUDA_ERROR_LAUNCH_FAILED, "threads of a block wait at different barriers");
      }
      site = fiber.barrier_site;
      resume(fiber);
    }
  }
}

void restore_handlers() {
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals.at(i), &scheduler().displaced_handlers.at(i), nullptr);
  }
}

/// Handles a signal during a launch. An allocation is made accessible when the kernel first touches
/// it, so it does not matter how the kernel got the address.
void on_signal(int signal, siginfo_t* info, void* /*registers*/) {
  Scheduler& s = scheduler();
  if (pthread_equal(pthread_self(), s.host_thread) == 0) {
    // Another thread crashed. On return it faults again, and the original handler runs.
    restore_handlers();
    return;
  }
  if (signal == SIGILL || signal == SIGTRAP) {
    abandon_launch(CUDA_ERROR_MISALIGNED_ADDRESS,
                   "a misaligned access, an index outside a fixed-size array, or a trap");
  }
  if (signal == SIGFPE) abandon_launch(CUDA_ERROR_LAUNCH_FAILED, "an undefined integer division");
  Allocation* block = find_allocation(info->si_addr).get();
  if (block == nullptr || !block->is_reachable_from(*s.context)) {
    abandon_launch(CUDA_ERROR_ILLEGAL_ADDRESS, "an access outside this device's memory");
  }
  if ((block->access() & PROT_WRITE) == 0 &&
      std::count(s.exposed.begin(), s.exposed.begin() + s.exposed_count, block) > 0) {
    abandon_launch(CUDA_ERROR_ILLEGAL_ADDRESS, "a write to a read-only mapping");
  }
  if (s.exposed_count == s.exposed.size()) {
    abandon_launch(CUDA_ERROR_LAUNCH_FAILED, "more allocations than the double can track");
  }
  block->expose(block->start(), block->size(), true);
  s.exposed.at(s.exposed_count++) = block;
}

void run_blocks() {
  Scheduler& s = scheduler();
  if (sigsetjmp(s.fault_point, 1) != 0) {
    for (Fiber& fiber : s.fibers) fiber.started = false;
    return;
  }
  const Index3 blocks = s.grid.blocks;
  for (std::uint64_t i = 0; i < std::uint64_t{blocks.x} * blocks.y * blocks.z; ++i) {
    s.grid.state->block_index = unflatten(i, blocks);
    s.backwards = i % 2 == 1;
    run_block();
  }
}

}  // namespace

void run_grid(Context& context, const Grid& grid) {
  Scheduler& s = scheduler();
  s.context = &context;
  s.grid = grid;
  s.host_thread = pthread_self();
  s.fault_rule = nullptr;
  s.exposed_count = 0;
  *grid.state = {{}, {}, grid.threads, grid.blocks, suspend};

  struct sigaction handler = {};
  handler.sa_sigaction = on_signal;
  handler.sa_flags = SA_SIGINFO;
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals.at(i), &handler, &s.displaced_handlers.at(i));
  }
  run_blocks();
  restore_handlers();

  for (std::size_t i = 0; i < s.exposed_count; ++i) {
    const Allocation& block = *s.exposed.at(i);
    if (!block.has_intact_margins()) {
      s.fault_code = CUDA_ERROR_ILLEGAL_ADDRESS;
      s.fault_rule = "a write just outside an allocation";
    }
    block.expose(block.start(), block.size(), false);
  }
  if (s.fault_rule != nullptr) {
    raise_fault(context, s.fault_code, std::string(grid.kernel->name) + ": " + s.fault_rule);
  }
}

}  // namespace cuda_double

// NOLINTEND(cert-err52-cpp,modernize-avoid-setjmp-longjmp)
