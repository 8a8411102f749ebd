"""The names that kernels use. They are those of `numba.cuda`, so with
`from devferry import lang as cuda` a Numba kernel inside the subset runs unchanged.

All but `jit`, the types and the host functions have a meaning only inside a compiled function.
`devferry.lang.random` has random numbers.
"""

import typing as _typing
from types import SimpleNamespace as _Namespace

from devferry._compiler.symbols import Intrinsic as _Intrinsic
from devferry._jit import jit
from devferry.lang import types
from devferry.lang._host import device_array, device_array_like, stream, synchronize, to_device
from devferry.lang.types import (
    bfloat16,
    bool_,
    boolean,
    complex64,
    complex128,
    double,
    float16,
    float32,
    float64,
    from_dtype,
    int8,
    int16,
    int32,
    int64,
    intp,
    uint8,
    uint16,
    uint32,
    uint64,
    uintp,
    void,
)

__all__ = [
    "atomic",
    "bfloat16",
    "blockDim",
    "blockIdx",
    "bool_",
    "boolean",
    "brev",
    "cbrt",
    "clz",
    "complex64",
    "complex128",
    "const",
    "device_array",
    "device_array_like",
    "double",
    "ffs",
    "float16",
    "float32",
    "float64",
    "fma",
    "fp16",
    "from_dtype",
    "grid",
    "gridDim",
    "gridsize",
    "int8",
    "int16",
    "int32",
    "int64",
    "intp",
    "jit",
    "local",
    "popc",
    "selp",
    "shared",
    "stream",
    "synchronize",
    "syncthreads",
    "syncthreads_and",
    "syncthreads_count",
    "syncthreads_or",
    "threadIdx",
    "threadfence",
    "threadfence_block",
    "threadfence_system",
    "to_device",
    "types",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "uintp",
    "void",
]

grid: _typing.Any = _Intrinsic("grid", "grid(n): the thread's position along the first `n` axes.")
gridsize: _typing.Any = _Intrinsic("gridsize", "gridsize(n): the threads along the first `n` axes.")
syncthreads: _typing.Any = _Intrinsic(
    "syncthreads", "syncthreads(): wait for the block's other threads."
)
syncthreads_count: _typing.Any = _Intrinsic(
    "syncthreads_count", "syncthreads_count(predicate): wait, and count the threads that pass true."
)
syncthreads_and: _typing.Any = _Intrinsic(
    "syncthreads_and", "syncthreads_and(predicate): wait, and give 1 if all threads pass true."
)
syncthreads_or: _typing.Any = _Intrinsic(
    "syncthreads_or", "syncthreads_or(predicate): wait, and give 1 if any thread passes true."
)
threadfence: _typing.Any = _Intrinsic("threadfence", "Order accesses, as the device sees them.")
threadfence_block: _typing.Any = _Intrinsic("threadfence_block", "The same for the block.")
threadfence_system: _typing.Any = _Intrinsic("threadfence_system", "The same for the whole system.")

popc: _typing.Any = _Intrinsic("popc", "popc(x): the number of set bits.")
clz: _typing.Any = _Intrinsic("clz", "clz(x): the number of leading zero bits.")
ffs: _typing.Any = _Intrinsic("ffs", "ffs(x): the lowest set bit, counted from 1, or else 0.")
brev: _typing.Any = _Intrinsic("brev", "brev(x): the bits in reverse order.")
fma: _typing.Any = _Intrinsic("fma", "fma(a, b, c): a * b + c, rounded once.")
cbrt: _typing.Any = _Intrinsic("cbrt", "cbrt(x): the cube root.")
selp: _typing.Any = _Intrinsic("selp", "selp(predicate, a, b): a if the predicate is true, else b.")

threadIdx: _typing.Any = _Intrinsic(
    "threadIdx", "The thread's position in its block: .x, .y and .z."
)
blockIdx: _typing.Any = _Intrinsic("blockIdx", "The block's position in the grid: .x, .y and .z.")
blockDim: _typing.Any = _Intrinsic("blockDim", "The threads of a block along .x, .y and .z.")
gridDim: _typing.Any = _Intrinsic("gridDim", "The blocks of the grid along .x, .y and .z.")

shared = _Namespace(
    array=_Intrinsic("shared.array", "array(shape, dtype): uninitialized, one for each block.")
)
local = _Namespace(
    array=_Intrinsic("local.array", "array(shape, dtype): uninitialized, one for each thread.")
)
const = _Namespace(
    array_like=_Intrinsic("const.array_like", "array_like(ary): a captured array, read-only.")
)
fp16 = _Namespace(
    **{
        f"h{name}": _Intrinsic(f"fp16.h{name}", f"`{name}` of operands converted to float16.")
        for name in (
            *(
                "add",
                "sub",
                "mul",
                "div",
                "fma",
                "neg",
                "abs",
                "min",
                "max",
                "rcp",
                "sqrt",
                "rsqrt",
            ),
            *("eq", "ne", "lt", "le", "gt", "ge", "ceil", "floor", "trunc", "rint"),
            *("sin", "cos", "tanh", "log", "log2", "log10", "exp", "exp2", "exp10"),
        )
    }
)
atomic = _Namespace(
    **{
        name: _Intrinsic(f"atomic.{name}", f"{name}(array, index, value): gives the old element.")
        for name in (
            *("add", "sub", "min", "max", "nanmin", "nanmax", "exch"),
            *("and_", "or_", "xor", "inc", "dec"),
        )
    },
    compare_and_swap=_Intrinsic("atomic.compare_and_swap", "`cas` at the index 0."),
    cas=_Intrinsic("atomic.cas", "cas(array, index, old, value): gives the old element."),
)

# Names of `numba.cuda` that a ported program may use, and why they are missing.
_REASONS = {
    "as_cuda_array": "use devferry.view(x)",
    "is_available": "use devferry.devices()",
    "managed_array": "use devferry.empty(shape, dtype, kind='shared')",
    "pinned_array": "use devferry.empty(shape, dtype, kind='host')",
    "select_device": "use devferry.set_default(device=...)",
    "guvectorize": "write a kernel in place of a generalized ufunc",
    "cg": "kernels have no grid-wide barriers, so launch one kernel for each phase",
    **dict.fromkeys(
        (
            *("laneid", "warpsize", "syncwarp", "activemask", "lanemask_lt"),
            *(f"{name}_sync" for name in ("all", "any", "eq", "ballot", "match_any", "match_all")),
            *(f"shfl{name}_sync" for name in ("", "_up", "_down", "_xor")),
        ),
        "kernels have no warp operations, so use shared memory and syncthreads()",
    ),
}

if not _typing.TYPE_CHECKING:  # Otherwise a type checker would accept any name.

    def __getattr__(name: str) -> _typing.Any:
        if name == "random":  # Importing it runs the compiler's front end, so that is put off.
            import devferry.lang.random as module

            return module
        reason = f"; {_REASONS[name]}" if name in _REASONS else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{reason}")
