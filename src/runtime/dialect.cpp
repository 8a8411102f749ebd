#include "runtime/dialect.hpp"

namespace devferry::detail {
namespace {

constexpr std::string_view kOpenCl = R"(
typedef uchar dv_u8;
typedef ushort dv_u16;
typedef uint dv_u32;
typedef ulong dv_u64;
typedef long dv_i64;
typedef uint4 dv_u128;
#define DV_KERNEL __kernel
#define DV_GLOBAL __global
#define DV_SHARED __local
#define DV_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define DV_THREAD_X ((dv_i64)get_local_id(0))
#define DV_BLOCK_X ((dv_i64)get_group_id(0))
#define DV_BLOCK_DIM_X ((dv_i64)get_local_size(0))
#define DV_GRID_DIM_X ((dv_i64)get_num_groups(0))
)";

constexpr std::string_view kCuda = R"(
typedef unsigned char dv_u8;
typedef unsigned short dv_u16;
typedef unsigned int dv_u32;
typedef unsigned long long dv_u64;
typedef long long dv_i64;
typedef uint4 dv_u128;
#define DV_KERNEL extern "C" __global__
#define DV_GLOBAL
#define DV_SHARED __shared__
#define DV_BARRIER() __syncthreads()
#define DV_THREAD_X ((dv_i64)threadIdx.x)
#define DV_BLOCK_X ((dv_i64)blockIdx.x)
#define DV_BLOCK_DIM_X ((dv_i64)blockDim.x)
#define DV_GRID_DIM_X ((dv_i64)gridDim.x)
)";

}  // namespace

std::string_view dialect_prelude(Language language) {
  return language == Language::Cuda ? kCuda : kOpenCl;
}

}  // namespace devferry::detail
