
// The part of CUDA C++ that the double offers. It declares only what NVRTC does too, and includes
// no header, which would cost more time than the compile itself.

extern "C" {
__attribute__((visibility("default"))) cuda_double::ThreadState cuda_double_thread;
__attribute__((visibility("default"), aligned(16)))
char cuda_double_dynamic_shared[cuda_double::kDynamicSharedBytes];
}

#define threadIdx (static_cast<const cuda_double::Index3&>(cuda_double_thread.thread_index))
#define blockIdx (static_cast<const cuda_double::Index3&>(cuda_double_thread.block_index))
#define blockDim (static_cast<const cuda_double::Index3&>(cuda_double_thread.block_shape))
#define gridDim (static_cast<const cuda_double::Index3&>(cuda_double_thread.grid_shape))
#define __syncthreads() cuda_double_thread.barrier(__COUNTER__)
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __shared__ static  // Blocks run one after the other.
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

typedef decltype(sizeof 0) size_t;
typedef long ptrdiff_t;
static const int warpSize = 32;

#define VECTORS(name, T)                                                          \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct __align__(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                      \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(uchar, unsigned char) VECTORS(ushort, unsigned short) VECTORS(int, int)
VECTORS(uint, unsigned int) VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long)
VECTORS(float, float) VECTORS(double, double)
#undef VECTORS

extern "C" void* memcpy(void*, const void*, size_t);
extern "C" void* memset(void*, int, size_t);
extern "C" int printf(const char*, ...);

#define UNARY(name)                \
  extern "C" double name(double);  \
  extern "C" float name##f(float); \
  inline float name(float x) { return name##f(x); }
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cbrt) UNARY(ceil)
UNARY(cos) UNARY(cosh) UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(fabs)
UNARY(floor) UNARY(lgamma) UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(nearbyint)
UNARY(rint) UNARY(round) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(tgamma)
UNARY(trunc) UNARY(logb)
#undef UNARY

#define BINARY(name, Second, SecondOfFloat)       \
  extern "C" double name(double, Second);         \
  extern "C" float name##f(float, SecondOfFloat); \
  inline float name(float x, SecondOfFloat y) { return name##f(x, y); }
BINARY(atan2, double, float) BINARY(copysign, double, float) BINARY(fdim, double, float)
BINARY(fmax, double, float) BINARY(fmin, double, float) BINARY(fmod, double, float)
BINARY(hypot, double, float) BINARY(nextafter, double, float) BINARY(pow, double, float)
BINARY(remainder, double, float) BINARY(ldexp, int, int) BINARY(frexp, int*, int*)
BINARY(modf, double*, float*) BINARY(scalbn, int, int)
#undef BINARY
extern "C" int ilogb(double);
extern "C" int ilogbf(float);
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

#define FLOATING(T)                                           \
  inline bool isnan(T x) { return __builtin_isnan(x); }       \
  inline bool isinf(T x) { return __builtin_isinf(x); }       \
  inline bool isfinite(T x) { return __builtin_isfinite(x); } \
  inline bool signbit(T x) { return __builtin_signbit(x); }   \
  inline T abs(T x) { return fabs(x); }                       \
  inline T min(T x, T y) { return fmin(x, y); }               \
  inline T max(T x, T y) { return fmax(x, y); }
FLOATING(float) FLOATING(double)
#undef FLOATING

#define INTEGRAL(T)                                \
  inline T min(T x, T y) { return y < x ? y : x; } \
  inline T max(T x, T y) { return x < y ? y : x; }
INTEGRAL(int) INTEGRAL(unsigned int) INTEGRAL(long) INTEGRAL(unsigned long) INTEGRAL(long long)
INTEGRAL(unsigned long long)
#undef INTEGRAL
inline int abs(int x) { return x < 0 ? -x : x; }
inline long long abs(long long x) { return x < 0 ? -x : x; }

#define BIT_CAST(name, To, From) inline To name(From x) { return __builtin_bit_cast(To, x); }
BIT_CAST(__int_as_float, float, int) BIT_CAST(__uint_as_float, float, unsigned int)
BIT_CAST(__float_as_int, int, float) BIT_CAST(__float_as_uint, unsigned int, float)
BIT_CAST(__longlong_as_double, double, long long) BIT_CAST(__double_as_longlong, long long, double)
#undef BIT_CAST

inline unsigned int __umulhi(unsigned int x, unsigned int y) { return (1ull * x * y) >> 32; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return (static_cast<unsigned __int128>(x) * y) >> 64;
}
inline int __popc(unsigned int x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
// Each reading is about a second of a GPU's cycles later, so that a timed spin ends at once.
inline long long clock64() { static long long cycles = 0; return cycles += 1 << 30; }
inline int __popcll(unsigned long long x) { return __popc(x) + __popc(x >> 32); }
inline int __clzll(long long x) { return x == 0 ? 64 : __builtin_clzll(x); }
inline void __threadfence() {}
inline void __threadfence_system() {}
inline void __threadfence_block() {}
inline void __trap() { __builtin_trap(); }
template <class T> T __ldg(const T* address) { return *address; }

// Threads take turns only at barriers, so plain accesses are atomic. The overloads are CUDA's.
#define ATOMIC(name, T, result) \
  inline T name(T* address, T value) { const T old = *address; *address = result; return old; }
#define ATOMICS(T)                                                      \
  ATOMIC(atomicAdd, T, old + value) ATOMIC(atomicExch, T, value)        \
  ATOMIC(atomicMin, T, min(old, value)) ATOMIC(atomicMax, T, max(old, value)) \
  ATOMIC(atomicAnd, T, old & value) ATOMIC(atomicOr, T, old | value)    \
  ATOMIC(atomicXor, T, old ^ value)                                     \
  inline T atomicCAS(T* address, T expected, T value) {                 \
    return atomicExch(address, *address == expected ? value : *address); \
  }
ATOMICS(int) ATOMICS(unsigned int) ATOMICS(unsigned long long)
ATOMIC(atomicSub, int, old - value) ATOMIC(atomicSub, unsigned int, old - value)
ATOMIC(atomicMin, long long, min(old, value)) ATOMIC(atomicMax, long long, max(old, value))
ATOMIC(atomicAdd, float, old + value) ATOMIC(atomicAdd, double, old + value)
ATOMIC(atomicExch, float, value)
ATOMIC(atomicInc, unsigned int, old >= value ? 0 : old + 1)
ATOMIC(atomicDec, unsigned int, old == 0 || old > value ? value : old - 1)
#undef ATOMICS
#undef ATOMIC

namespace cuda_double {

template <class T> constexpr bool kIsPointer = false;
template <class T> constexpr bool kIsPointer<T*> = true;

template <auto Kernel> struct Entry;

template <class... Types, void (*Kernel)(Types...)>
struct Entry<Kernel> {
  static constexpr Parameter kParameters[] = {{sizeof(Types), kIsPointer<Types>}..., {0, false}};

  template <int... Done>
  static void run(void* const* arguments) {
    if constexpr (sizeof...(Done) == sizeof...(Types)) {
      Kernel(*static_cast<Types*>(arguments[Done])...);
    } else {
      run<Done..., sizeof...(Done)>(arguments);
    }
  }
};

constexpr int first_of(int bound, int = 0, int = 0) { return bound; }

}  // namespace cuda_double
