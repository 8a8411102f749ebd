#include "backends/opencl/dialect.hpp"

#include <array>

namespace devferry::detail::opencl {
namespace {

// Intel's compiler for CPUs has a bug: when a pointer stays live across a barrier, the compiler
// forgets that it points into a shared array. The bug does not occur if the array's address
// escapes, so `DV_SHARED` adds an annotation that makes it escape.
constexpr std::string_view kDefinitions = R"(
typedef char dv_i8;
typedef long dv_i64;
typedef ulong dv_u64;
typedef uint4 dv_u128;
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#else
#define DV_LACKS_F64
#endif
#ifdef POCL_DEVICE_ADDRESS_BITS
#define DV_WANTS_ONE_BARRIER
#endif
#if defined(__INTEL_LLVM_COMPILER) && defined(cl_intel_vec_len_hint)
#define DV_ON_INTEL_CPU
#define DV_SHARED __attribute__((annotate("escapes"))) __local
#else
#define DV_SHARED __local
#endif
#define DV_KERNEL __kernel
#define DV_FUNCTION static inline
#define DV_GLOBAL __global
#define DV_IN_SHARED __local
#define DV_CONSTANT __constant
#define DV_IN_CONSTANT __constant
#define DV_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define DV_THREAD_IDX(axis) ((dv_i64)get_local_id(axis))
#define DV_BLOCK_IDX(axis) ((dv_i64)get_group_id(axis))
#define DV_BLOCK_DIM(axis) ((dv_i64)get_local_size(axis))
#define DV_GRID_DIM(axis) ((dv_i64)get_num_groups(axis))
#define DV_GRID(axis) ((dv_i64)get_global_id(axis))
#define DV_MATH32(name) name
#define DV_MATH64(name) name
#define DV_INFINITY INFINITY
#define DV_NAN NAN
)";

// The same compiler has a second bug: it gives some values that stay live across a barrier to the
// wrong thread, namely negated floats and the results of branches. So no value may stay live:
// - Variables that are `DV_KEPT` escape, and so stay in memory. The compiler's vector code for
//   such variables is slower than its scalar code, hence the vector length of 1.
// - A thread's position is read through a volatile, so that nothing computed from it is reused.
// - Functions are always inlined, because barriers in other functions go wrong as well.
// Turning optimization off does not help, because the compiler then fuses products and sums.
constexpr std::string_view kBarrierWorkarounds = R"(
#ifdef DV_ON_INTEL_CPU
#pragma OPENCL EXTENSION cl_intel_vec_len_hint : enable
#undef DV_KERNEL
#undef DV_KEPT
#undef DV_FUNCTION
#undef DV_THREAD_IDX
#undef DV_GRID
#define DV_KERNEL __attribute__((intel_vec_len_hint(1))) __kernel
#define DV_KEPT __attribute__((annotate("escapes")))
#define DV_FUNCTION static inline __attribute__((always_inline))
#define DV_THREAD_IDX(axis) ({ volatile dv_i64 dv_position = get_local_id(axis); dv_position; })
#define DV_GRID(axis) ({ volatile dv_i64 dv_position = get_global_id(axis); dv_position; })
#endif
)";

constexpr auto kNativeAtomics = std::to_array<NativeAtomic>({
    {"add", "i32 u32", "atomic_add(p, value)"},
    {"add", "i64 u64", "atom_add(p, value)"},
    {"min", "i32 u32", "atomic_min(p, value)"},
    {"max", "i32 u32", "atomic_max(p, value)"},
    {"sub", "i32 u32", "atomic_sub(p, value)"},
    {"sub", "i64 u64", "atom_sub(p, value)"},
    {"and", "i32 u32", "atomic_and(p, value)"},
    {"or", "i32 u32", "atomic_or(p, value)"},
    {"xor", "i32 u32", "atomic_xor(p, value)"},
});

// OpenCL 1.2 has no fence between work-groups: `mem_fence` may order memory within one only. So
// the drivers whose compilers offer a stronger fence use that.
constexpr auto kOnDemand = std::to_array<OnDemand>({
    {"DV_POPCOUNT", "#define DV_POPCOUNT(x) popcount((dv_u64)(x))\n"},
    {"DV_LEADING_ZEROS", "#define DV_LEADING_ZEROS(x) clz((dv_u64)(x))\n"},
    {"DV_FENCE", R"(
#if defined(POCL_DEVICE_ADDRESS_BITS) || defined(DV_ON_INTEL_CPU) || defined(__AMDGCN__)
#define DV_FENCE(scope) __sync_synchronize()
#elif defined(__NV_CL_C_VERSION)
#define DV_FENCE(scope) asm volatile("membar.sys;" ::: "memory")
#else
#define DV_FENCE(scope) mem_fence(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif
)"},
    {"DV_DYNAMIC_SHARED_PARAMETER", R"(
#define DV_DYNAMIC_SHARED_PARAMETER dv_i64 DV_DYNAMIC_SHARED_BYTES, __local dv_u128* dv_dynamic_shared
#define DV_DYNAMIC_SHARED ((__local dv_u8*)dv_dynamic_shared)
)"},
});

}  // namespace

constinit const Dialect kDialect = {
    .language = "opencl",
    .definitions = kDefinitions,
    .barrier_workarounds = kBarrierWorkarounds,
    .no_fusing_pragma = "#pragma OPENCL FP_CONTRACT OFF\n",
    .atomics = {.native = kNativeAtomics,
                .compare_and_swap_32 = "atomic_cmpxchg",
                .compare_and_swap_64 = "atom_cmpxchg",
                .enable_64_bits = "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable\n",
                .plain_read_is_race = true},
    .on_demand = kOnDemand,
    .passes_shared_memory = true,
};

}  // namespace devferry::detail::opencl
