#include "runtime/dialect.hpp"

#include "support/text.hpp"

namespace devferry::detail {
namespace {

// Intel's compiler for CPUs forgets that an address which it keeps over a barrier leads into a
// shared array, unless the source lets that array's address escape. An annotation does so.
constexpr std::string_view kOpenCl = R"(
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

// It also gives some values that it keeps over a barrier to the wrong thread: negated floats, and
// results of branches. So it must have none to keep. Variables that are `DV_KEPT` escape and stay
// in memory, where its vector code is slower than its scalar code. Nothing that is computed from a
// volatile position can be reused. Barriers in functions that are not inlined go wrong as well.
// Turning optimization off is no cure: that fuses products and sums.
constexpr std::string_view kOpenClWithBarriers = R"(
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

constexpr std::string_view kCuda = R"(
typedef signed char dv_i8;
typedef long long dv_i64;
typedef unsigned long long dv_u64;
typedef uint4 dv_u128;
#define DV_KERNEL extern "C" __global__
#define DV_FUNCTION static __device__ inline
#define DV_GLOBAL
#define DV_SHARED __shared__
#define DV_IN_SHARED
#define DV_CONSTANT __device__ const
#define DV_IN_CONSTANT const
#define DV_BARRIER() __syncthreads()
#define DV_ALONG(triple, axis) ((dv_i64)((axis) == 0 ? triple.x : (axis) == 1 ? triple.y : triple.z))
#define DV_THREAD_IDX(axis) DV_ALONG(threadIdx, axis)
#define DV_BLOCK_IDX(axis) DV_ALONG(blockIdx, axis)
#define DV_BLOCK_DIM(axis) DV_ALONG(blockDim, axis)
#define DV_GRID_DIM(axis) DV_ALONG(gridDim, axis)
#define DV_GRID(axis) (DV_BLOCK_IDX(axis) * DV_BLOCK_DIM(axis) + DV_THREAD_IDX(axis))
#define DV_MATH32(name) name##f
#define DV_MATH64(name) name
#define DV_INFINITY (1.0f / 0.0f)
#define DV_NAN (0.0f / 0.0f)
)";

// A device knows which thread is running, so there `dv_self` carries nothing.
constexpr std::string_view kAnyDevice = R"(
typedef int dv_thread;
enum { dv_self };
#define DV_IN_RANGE(condition, value) (condition)
#define DV_THREAD_X DV_THREAD_IDX(0)
#define DV_BLOCK_X DV_BLOCK_IDX(0)
#define DV_BLOCK_DIM_X DV_BLOCK_DIM(0)
#define DV_GRID_DIM_X DV_GRID_DIM(0)
)";

// `dv_launch` and `dv_entry` are the types of host_abi.hpp. One system thread runs a whole block,
// so what is shared in a block is local to that thread.
constexpr std::string_view kHost = R"(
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

constexpr std::string_view kCommon = R"(
typedef unsigned char dv_bool;
typedef unsigned char dv_u8;
typedef short dv_i16;
typedef unsigned short dv_u16;
typedef int dv_i32;
typedef unsigned int dv_u32;
typedef float dv_f32;
typedef struct { dv_f32 real, imag; } dv_c64;
#ifndef DV_LACKS_F64
typedef double dv_f64;
typedef struct { dv_f64 real, imag; } dv_c128;
#endif
#define DV_KEPT
#define DV_GRID_SIZE(axis) (DV_GRID_DIM(axis) * DV_BLOCK_DIM(axis))
)";

}  // namespace

std::string dialect_prelude(Language language) {
  if (language == Language::HostC) return concat(kHost, kCommon);
  return concat(language == Language::Cuda ? kCuda : kOpenCl, kAnyDevice, kCommon);
}

std::string_view barrier_precautions(Language language) {
  return language == Language::OpenCl ? kOpenClWithBarriers : "";
}

ExactArithmetic exact_arithmetic(Language language) {
  if (language == Language::OpenCl) return {.pragmas = "#pragma OPENCL FP_CONTRACT OFF\n"};
  return {.option = language == Language::Cuda ? "--fmad=false" : "-ffp-contract=off"};
}

}  // namespace devferry::detail
