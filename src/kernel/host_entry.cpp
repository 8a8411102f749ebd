#include "kernel/host_entry.hpp"

#include "kernel/source_scan.hpp"
#include "runtime/host_abi.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

// Blocks are numbered with the inner axis running fastest.
constexpr std::string_view kCommon = R"(
#ifndef DV_INNER_AXIS
#define DV_INNER_AXIS 0
#endif
enum { dv_inner = DV_INNER_AXIS, dv_middle = dv_inner == 1 ? 0 : 1 };
enum { dv_outer = 3 - dv_inner - dv_middle };

static inline dv_thread_state dv_block_state(const dv_launch* launch, dv_i64 number) {
  dv_thread_state state = {
      .block_dim = {launch->block[0], launch->block[1], launch->block[2]},
      .grid_dim = {launch->grid[0], launch->grid[1], launch->grid[2]}};
  state.block[dv_inner] = number % launch->grid[dv_inner];
  number /= launch->grid[dv_inner];
  state.block[dv_middle] = number % launch->grid[dv_middle];
  state.block[dv_outer] = number / launch->grid[dv_middle];
  return state;
}

static inline void dv_enter(dv_thread_state* state, int axis, dv_i64 position) {
  state->thread[axis] = position - state->block[axis] * state->block_dim[axis];
  state->position[axis] = position;
}
)";

// Runs a kernel without barriers, whose threads are the iterations of a loop nest. If the kernel
// does not depend on block boundaries, neighbouring blocks are merged into long rows, which helps
// vectorization, and whole rows are merged into planes, which helps the prefetcher. If there are
// several rows per worker, no row is split between two workers. If the source defines
// `dv_active_range`, threads outside that range are skipped.
constexpr std::string_view kLoops = R"(
static inline dv_i64 dv_least(dv_i64 a, dv_i64 b) { return a < b ? a : b; }

static inline void dv_run(const dv_launch* launch, const dv_arguments* arguments, dv_i64 first,
                          dv_i64 last, char* stacks) {
  dv_i64 active_begin[3] = {0, 0, 0};
  dv_i64 active_end[3] = {__LONG_MAX__, __LONG_MAX__, __LONG_MAX__};
  dv_narrow(active_begin, active_end, arguments);
  const dv_i64 width = launch->grid[dv_inner];
  if (dv_joins_blocks && launch->grid[dv_middle] * launch->grid[dv_outer] >= 4 * launch->workers) {
    first -= first % width;
    last -= last % width;
  }
  for (dv_i64 number = first, run = 1; number < last; number += run) {
    dv_thread_state state = dv_block_state(launch, number);
    dv_i64 joined[3] = {1, 1, 1};
    if (dv_joins_blocks) {
      joined[dv_inner] = dv_least(width - state.block[dv_inner], last - number);
      if (joined[dv_inner] == width) {
        joined[dv_middle] =
            dv_least(state.grid_dim[dv_middle] - state.block[dv_middle], (last - number) / width);
      }
      run = joined[dv_inner] * joined[dv_middle];
    }
    dv_i64 begin[3], end[3];
    for (int axis = 0; axis < 3; ++axis) {
      begin[axis] = state.block[axis] * state.block_dim[axis];
      end[axis] = begin[axis] + joined[axis] * state.block_dim[axis];
      if (begin[axis] < active_begin[axis]) begin[axis] = active_begin[axis];
      if (end[axis] > active_end[axis]) end[axis] = active_end[axis];
    }
    for (dv_i64 outer = begin[dv_outer]; outer < end[dv_outer]; ++outer) {
      dv_enter(&state, dv_outer, outer);
      for (dv_i64 middle = begin[dv_middle]; middle < end[dv_middle]; ++middle) {
        dv_enter(&state, dv_middle, middle);
        for (dv_i64 inner = begin[dv_inner]; inner < end[dv_inner]; ++inner) {
          dv_enter(&state, dv_inner, inner);
          dv_call(&state, arguments);
        }
      }
    }
  }
}
)";

// In a kernel with barriers, the threads of a block are fibers linked in a ring, and each barrier
// switches to the next fiber. A switch saves three registers, and declares all the others as
// clobbered.
constexpr std::string_view kFiberSwitch = R"(
typedef struct dv_fiber {
  void *stack, *resume, *frame;
  struct dv_fiber *next, *previous, *scheduler;
  const void* arguments;
  dv_thread_state state;
} dv_fiber;

static inline __attribute__((always_inline)) void dv_switch(dv_fiber* from, dv_fiber* to) {
#ifdef __x86_64__
  __asm__ volatile(
      "leaq 1f(%%rip), %%rax; movq %%rsp, (%0); movq %%rax, 8(%0); movq %%rbp, 16(%0);"
      "movq (%1), %%rsp; movq 16(%1), %%rbp; jmp *8(%1); 1:"
      : "+S"(from), "+D"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
        "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15",
#ifdef __AVX512F__
        "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25",
        "xmm26", "xmm27", "xmm28", "xmm29", "xmm30", "xmm31", "k0", "k1", "k2", "k3", "k4", "k5",
        "k6", "k7",
#endif
        "cc", "memory");
#else
  register dv_fiber* target __asm__("x0") = to;
  register dv_fiber* source __asm__("x1") = from;
  __asm__ volatile(
      "mov x2, sp\n adr x3, 1f\n stp x2, x3, [%1]\n str x29, [%1, 16]\n"
      "ldp x2, x16, [%0]\n ldr x29, [%0, 16]\n mov sp, x2\n br x16\n 1: hint 36"
      : "+r"(target), "+r"(source)
      :
      : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15",
        "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28",
        "x30", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12",
        "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25",
        "v26", "v27", "v28", "v29", "v30", "v31", "cc", "memory");
#endif
}

#define DV_BARRIER() dv_switch(dv_self->fiber, dv_self->fiber->next)
)";

constexpr std::string_view kFibers = R"(
static __attribute__((flatten, noinline)) void dv_start(dv_fiber* self) {
  const dv_thread_state state = self->state;
  const dv_arguments arguments = *(const dv_arguments*)self->arguments;
  dv_call(&state, &arguments);
  self->previous->next = self->next;
  self->next->previous = self->previous;
  dv_switch(self, self->next == self ? self->scheduler : self->next);
}

static inline void dv_run(const dv_launch* launch, const dv_arguments* arguments, dv_i64 first,
                          dv_i64 last, char* stacks) {
  for (dv_i64 number = first; number < last; ++number) {
    dv_thread_state state = dv_block_state(launch, number);
    dv_fiber scheduler;
    dv_fiber* newest = &scheduler;
    char* top = stacks;
    for (dv_i64 z = 0; z < state.block_dim[2]; ++z) {
      dv_enter(&state, 2, state.block[2] * state.block_dim[2] + z);
      for (dv_i64 y = 0; y < state.block_dim[1]; ++y) {
        dv_enter(&state, 1, state.block[1] * state.block_dim[1] + y);
        for (dv_i64 x = 0; x < state.block_dim[0]; ++x) {
          dv_enter(&state, 0, state.block[0] * state.block_dim[0] + x);
          top += launch->stack_bytes;
          dv_fiber* fiber = state.fiber = (dv_fiber*)(top - 256);
          fiber->stack = fiber;
#ifdef __x86_64__
          fiber->stack = (char*)fiber - 8; /* As if a call had pushed its return address. */
#endif
          fiber->resume = (void*)dv_start;
          fiber->frame = 0;
          fiber->previous = newest;
          fiber->scheduler = &scheduler;
          fiber->arguments = arguments;
          fiber->state = state;
          newest = newest->next = fiber;
        }
      }
    }
    newest->next = scheduler.next;
    newest->next->previous = newest;
    dv_switch(&scheduler, newest->next);
  }
}
_Static_assert(sizeof(dv_fiber) <= 256, "a fiber fits above its stack");
)";

/// Whether the kernel can observe how its threads are divided into blocks.
bool observes_blocks(std::string_view source) {
  return mentions(source, "DV_THREAD_IDX") || mentions(source, "DV_BLOCK_IDX") ||
         mentions(source, "DV_SHARED") || mentions(source, "DV_DYNAMIC_SHARED");
}

/// The C types of the arguments that the kernel function receives.
std::vector<std::string> argument_types(const Specialization& specialization, bool boundscheck) {
  std::vector<std::string> types;
  for (const Parameter& parameter : specialization.signature.parameters) {
    if (parameter.form != Parameter::Form::Number) {
      types.emplace_back("void*");
      if (parameter.form == Parameter::Form::Array) {
        types.push_back(concat("dv_layout", parameter.rank));
      }
    } else if (parameter.letter == 'b') {
      types.emplace_back("dv_bool");
    } else if (is_half(parameter)) {
      types.emplace_back("dv_u16");
    } else {
      types.push_back(concat("dv_", parameter.letter, 8 * parameter.dtype.itemsize()));
    }
  }
  if (specialization.has_dynamic_shared) types.emplace_back("dv_i64");
  if (boundscheck) types.emplace_back("void*");
  return types;
}

}  // namespace

std::string host_prologue(std::string_view source, const std::string& name, bool has_parameters) {
  std::string text(has_barriers(source) ? kFiberSwitch : "");
  for (const std::string& other : portable_kernel_names(source)) {
    if (other == name) continue;
    text += concat("#define ", other, "(...) dv_unused_", other,
                   "(dv_thread dv_self, ##__VA_ARGS__)\n");
  }
  return concat(text, "#define ", name, "(...) dv_body(dv_thread dv_self",
                has_parameters ? ", __VA_ARGS__" : "", ")\n");
}

std::string host_epilogue(const Specialization& specialization, bool boundscheck) {
  const std::string& source = specialization.source;
  std::string members;
  std::string passed;
  std::string copies;
  const std::vector<std::string> types = argument_types(specialization, boundscheck);
  for (std::size_t i = 0; i < types.size(); ++i) {
    members += concat(types[i], " dv_", i, "; ");
    passed += concat(", arguments->dv_", i);
    copies += concat("  arguments.dv_", i, " = *(const __typeof__(", types[i],
                     ")*)launch->arguments[", i, "];\n");
  }
  const bool uses_fibers = has_barriers(source);
  const std::string narrowing =
      mentions(source, "dv_active_range") ? concat("dv_active_range(begin, end", passed, ");") : "";

  std::string text = concat("\n#line 1 \"<entry point>\"\n", kCommon);
  text += concat("typedef struct { ", members, "} dv_arguments;\n");
  text += concat("static inline void dv_call(dv_thread state, const dv_arguments* arguments) {\n",
                 "  dv_body(state", passed, ");\n}\n");
  text += concat("static inline void dv_narrow(dv_i64* begin, dv_i64* end, ",
                 "const dv_arguments* arguments) {\n  ", narrowing, "\n}\n");
  text += concat("enum { dv_joins_blocks = ", observes_blocks(source) ? 0 : 1, " };\n");
  text += uses_fibers ? kFibers : kLoops;
  text += concat("static __attribute__((flatten)) void dv_blocks(const dv_launch* launch, ",
                 "dv_i64 first, dv_i64 last, char* stacks) {\n  dv_arguments arguments;\n", copies,
                 "  dv_run(launch, &arguments, first, last, stacks);\n}\n");
  return concat(text, "const dv_entry ", kHostEntryPrefix, specialization.name, " = {dv_blocks, ",
                uses_fibers ? 1 : 0, "};\n");
}

}  // namespace devferry::detail
