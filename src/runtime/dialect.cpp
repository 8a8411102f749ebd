#include "runtime/dialect.hpp"

#include "support/text.hpp"

namespace devferry::detail {
namespace {

// Host code passes the current thread's coordinates to each function as `dv_self`. A device knows
// which thread is running, so there `dv_self` is a dummy.
constexpr std::string_view kAnyDevice = R"(
typedef int dv_thread;
enum { dv_self };
#define DV_IN_RANGE(condition, value) (condition)
#define DV_THREAD_X DV_THREAD_IDX(0)
#define DV_BLOCK_X DV_BLOCK_IDX(0)
#define DV_BLOCK_DIM_X DV_BLOCK_DIM(0)
#define DV_GRID_DIM_X DV_GRID_DIM(0)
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

std::string dialect_prelude(const Dialect& dialect) {
  return concat(dialect.definitions, dialect.is_host_code ? "" : kAnyDevice, kCommon);
}

}  // namespace devferry::detail
