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
});

}  // namespace

constinit const Dialect kDialect = {
    .language = "cuda",
    .definitions = kDefinitions,
    .no_fusing_option = "--fmad=false",
    .atomics = {.native = kNativeAtomics,
                .compare_and_swap_32 = "atomicCAS",
                .compare_and_swap_64 = "atomicCAS"},
};

}  // namespace devferry::detail::cuda
