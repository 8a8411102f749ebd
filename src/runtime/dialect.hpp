#pragma once

// How a back end's compiler spells the portable kernel language of docs/kernels.md. Each back end
// that compiles kernels supplies one `Dialect`, and the core builds all source from that table.
//
// The source is part of a binary's key, so any change to a table makes stored binaries stale. They
// are then compiled again from their source.

#include <span>
#include <string>
#include <string_view>

namespace devferry::detail {

/// An atomic operation that the language has built in.
struct NativeAtomic {
  std::string_view operation;  ///< Such as "add" or "min".
  std::string_view types;      ///< Such as "i32 u32 f64".
  /// An expression of the pointer `p` and the operand `value`, which gives the old element.
  std::string_view call;
};

/// What the core needs in order to write the `dv_atomic_*` functions. An operation that is not in
/// `native` becomes a compare-and-swap loop.
struct AtomicSpellings {
  std::span<const NativeAtomic> native = {};
  /// Functions that take (pointer, expected, desired) and return the old value.
  std::string_view compare_and_swap_32 = {};
  std::string_view compare_and_swap_64 = {};
  /// Source that must come before any 64-bit atomic.
  std::string_view enable_64_bits = {};
  /// The language counts a plain read beside atomics as a data race. A loop then starts from a
  /// guess, and its first swap does the reading.
  bool plain_read_is_race = false;
};

/// Source that a kernel gets only if it mentions `word`. Adding one makes no stored binary stale.
struct OnDemand {
  std::string_view word;
  std::string_view text;
};

struct Dialect {
  /// The `language` of hand-written kernels that only this dialect's devices can run. Empty if they
  /// take portable kernels alone.
  std::string_view language = {};

  /// Defines the types, qualifiers, coordinates and math functions that differ between languages.
  /// The CUDA back end's table is the shortest complete example.
  std::string_view definitions = {};

  /// Follows the prelude in a portable kernel that has barriers, for compilers that mistranslate
  /// barriers. It may trade speed for right results. Generated functions with barriers declare
  /// their variables `DV_KEPT`, so that this text can give them an attribute.
  std::string_view barrier_workarounds = {};

  /// Source text, and a compiler option, that stop the compiler from fusing a product and a sum,
  /// which would round differently from NumPy. Either may be empty.
  std::string_view no_fusing_pragma = {};
  std::string_view no_fusing_option = {};

  AtomicSpellings atomics = {};

  /// Defines `DV_POPCOUNT`, `DV_LEADING_ZEROS`, `DV_FENCE` and `DV_DYNAMIC_SHARED_PARAMETER`.
  std::span<const OnDemand> on_demand = {};
  /// `DV_DYNAMIC_SHARED_PARAMETER` always declares the size in bytes. If this is set, it then
  /// declares the memory too, which a launch passes as an `Argument`.
  bool passes_shared_memory = false;

  /// The compiler makes ordinary host code, in which one system thread runs a whole block. The core
  /// then adds the loops over a block's threads, and the entry point of host_abi.hpp.
  bool is_host_code = false;
};

/// The source that goes before every kernel: the dialect's own definitions, and those that all
/// dialects share. A dialect that is not host code also has the 16-byte type `dv_u128`, and
/// `DV_THREAD_X`, `DV_BLOCK_X`, `DV_BLOCK_DIM_X` and `DV_GRID_DIM_X`, for the copy kernels.
std::string dialect_prelude(const Dialect& dialect);

}  // namespace devferry::detail
