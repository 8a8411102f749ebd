#include "backends/cuda/dialect.hpp"

#include <array>

namespace devferry::detail::cuda {
namespace {

constexpr std::string_view kDefinitions = R"(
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

constexpr auto kNativeAtomics = std::to_array<NativeAtomic>({
    {"add", "i64", "(dv_i64)atomicAdd((dv_u64*)p, (dv_u64)value)"},
    {"add", "i32 u32 u64 f32 f64", "atomicAdd(p, value)"},
    {"min", "i32 u32 i64 u64", "atomicMin(p, value)"},
    {"max", "i32 u32 i64 u64", "atomicMax(p, value)"},
    {"sub", "i32 u32", "atomicSub(p, value)"},
    {"sub", "i64 u64", "atomicAdd((dv_u64*)p, 0 - (dv_u64)value)"},
    {"sub", "f32 f64", "atomicAdd(p, -value)"},
    {"and", "i32 u32", "atomicAnd(p, value)"},
    {"and", "i64 u64", "atomicAnd((dv_u64*)p, (dv_u64)value)"},
    {"or", "i32 u32", "atomicOr(p, value)"},
    {"or", "i64 u64", "atomicOr((dv_u64*)p, (dv_u64)value)"},
    {"xor", "i32 u32", "atomicXor(p, value)"},
    {"xor", "i64 u64", "atomicXor((dv_u64*)p, (dv_u64)value)"},
    {"inc", "u32", "atomicInc(p, value)"},
    {"dec", "u32", "atomicDec(p, value)"},
});

constexpr auto kOnDemand = std::to_array<OnDemand>({
    {"DV_POPCOUNT", "#define DV_POPCOUNT(x) __popcll(x)\n"},
    {"DV_LEADING_ZEROS", "#define DV_LEADING_ZEROS(x) __clzll((dv_i64)(x))\n"},
    {"DV_FENCE", R"(
#define DV_FENCE(scope) dv_fence_##scope()
#define dv_fence_block __threadfence_block
#define dv_fence_device __threadfence
#define dv_fence_system __threadfence_system
)"},
    {"DV_DYNAMIC_SHARED_PARAMETER", R"(
extern __shared__ dv_u128 dv_dynamic_shared[];
#define DV_DYNAMIC_SHARED_PARAMETER dv_i64 DV_DYNAMIC_SHARED_BYTES
#define DV_DYNAMIC_SHARED ((dv_u8*)dv_dynamic_shared)
)"},
});

}  // namespace

constinit const Dialect kDialect = {
    .language = "cuda",
    .definitions = kDefinitions,
    .no_fusing_option = "--fmad=false",
    .atomics = {.native = kNativeAtomics,
                .compare_and_swap_32 = "atomicCAS",
                .compare_and_swap_64 = "atomicCAS"},
    .on_demand = kOnDemand,
};

}  // namespace devferry::detail::cuda
