#include "backends/cpu/dialect.hpp"

#include <array>

namespace devferry::detail::cpu {
namespace {

// `dv_launch` and `dv_entry` are the types of host_abi.hpp. One system thread runs a whole block,
// so a block's shared memory is thread-local.
constexpr std::string_view kDefinitions = R"(
typedef signed char dv_i8;
typedef long dv_i64;
typedef unsigned long dv_u64;
typedef struct {
  dv_i64 grid[3], block[3];
  const void* const* arguments;
  dv_i64 stack_bytes, workers;
} dv_launch;
typedef struct {
  void (*run)(const dv_launch*, dv_i64, dv_i64, char*);
  dv_i64 needs_stacks;
} dv_entry;
typedef struct {
  dv_i64 thread[3], block[3], block_dim[3], grid_dim[3], position[3];
  struct dv_fiber* fiber;
} dv_thread_state;
typedef const dv_thread_state* dv_thread;
#define DV_ON_HOST
#define DV_IN_RANGE(condition, value) (value)
#define DV_KERNEL static inline
#define DV_FUNCTION static inline
#define DV_GLOBAL
#define DV_SHARED static __thread
#define DV_IN_SHARED
#define DV_CONSTANT static const
#define DV_IN_CONSTANT const
#define DV_THREAD_IDX(axis) (dv_self->thread[axis])
#define DV_BLOCK_IDX(axis) (dv_self->block[axis])
#define DV_BLOCK_DIM(axis) (dv_self->block_dim[axis])
#define DV_GRID_DIM(axis) (dv_self->grid_dim[axis])
#define DV_GRID(axis) (dv_self->position[axis])
#define DV_MATH32(name) __builtin_##name##f
#define DV_MATH64(name) __builtin_##name
#define DV_INFINITY __builtin_inff()
#define DV_NAN __builtin_nanf("")
)";

constexpr auto kNativeAtomics = std::to_array<NativeAtomic>({
    {"add", "i32 u32 i64 u64", "__atomic_fetch_add(p, value, __ATOMIC_RELAXED)"},
    {"sub", "i32 u32 i64 u64", "__atomic_fetch_sub(p, value, __ATOMIC_RELAXED)"},
    {"and", "i32 u32 i64 u64", "__atomic_fetch_and(p, value, __ATOMIC_RELAXED)"},
    {"or", "i32 u32 i64 u64", "__atomic_fetch_or(p, value, __ATOMIC_RELAXED)"},
    {"xor", "i32 u32 i64 u64", "__atomic_fetch_xor(p, value, __ATOMIC_RELAXED)"},
});

// `dv_dynamic_shared` has the size `kMaxDynamicSharedBytes`.
constexpr auto kOnDemand = std::to_array<OnDemand>({
    {"DV_POPCOUNT", "#define DV_POPCOUNT(x) __builtin_popcountl(x)\n"},
    {"DV_LEADING_ZEROS",
     "DV_FUNCTION int DV_LEADING_ZEROS(dv_u64 x) { return x == 0 ? 64 : __builtin_clzl(x); }\n"},
    {"DV_FENCE", R"(
#define DV_FENCE(scope) dv_fence_##scope()
#define dv_fence_block() __atomic_signal_fence(__ATOMIC_SEQ_CST)
#define dv_fence_device() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define dv_fence_system() __atomic_thread_fence(__ATOMIC_SEQ_CST)
)"},
    {"DV_DYNAMIC_SHARED_PARAMETER", R"(
static __thread __attribute__((aligned(16))) dv_u8 dv_dynamic_shared[48 * 1024];
#define DV_DYNAMIC_SHARED_PARAMETER dv_i64 DV_DYNAMIC_SHARED_BYTES
#define DV_DYNAMIC_SHARED dv_dynamic_shared
)"},
});

}  // namespace

constinit const Dialect kDialect = {
    .definitions = kDefinitions,
    .no_fusing_option = "-ffp-contract=off",
    .atomics = {.native = kNativeAtomics,
                .compare_and_swap_32 = "__sync_val_compare_and_swap",
                .compare_and_swap_64 = "__sync_val_compare_and_swap"},
    .on_demand = kOnDemand,
    .is_host_code = true,
};

}  // namespace devferry::detail::cpu
