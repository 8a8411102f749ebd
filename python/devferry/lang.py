"""The names that kernels use. They are those of `numba.cuda`, so with
`from devferry import lang as cuda` a Numba kernel inside the subset runs unchanged.

All but `jit` have a meaning only inside a compiled function.
"""

import typing as _typing
from types import SimpleNamespace as _Namespace

from devferry._compiler.symbols import Intrinsic as _Intrinsic
from devferry._jit import jit

__all__ = [
    "atomic",
    "blockDim",
    "blockIdx",
    "grid",
    "gridDim",
    "gridsize",
    "jit",
    "local",
    "shared",
    "syncthreads",
    "threadIdx",
]

grid: _typing.Any = _Intrinsic("grid", "grid(n): the thread's position along the first `n` axes.")
gridsize: _typing.Any = _Intrinsic("gridsize", "gridsize(n): the threads along the first `n` axes.")
syncthreads: _typing.Any = _Intrinsic(
    "syncthreads", "syncthreads(): wait for the block's other threads."
)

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
atomic = _Namespace(
    **{
        name: _Intrinsic(f"atomic.{name}", f"{name}(array, index, value): gives the old element.")
        for name in ("add", "min", "max", "exch")
    },
    cas=_Intrinsic("atomic.cas", "cas(array, index, old, value): gives the old element."),
)

# Host functions of `numba.cuda` that a ported program may call, and what to use instead.
_INSTEAD = {
    "as_cuda_array": "devferry.view(x)",
    "device_array": "devferry.empty(shape, dtype)",
    "device_array_like": "devferry.empty(x.shape, x.dtype)",
    "is_available": "devferry.devices()",
    "managed_array": "devferry.empty(shape, dtype, kind='shared')",
    "pinned_array": "devferry.empty(shape, dtype, kind='host')",
    "select_device": "devferry.set_default(device=...)",
    "stream": "devferry.Queue()",
    "synchronize": "queue.synchronize(); a launch without a queue is complete when it returns",
    "to_device": "devferry.to_device(x)",
}

if not _typing.TYPE_CHECKING:  # Otherwise a type checker would accept any name.

    def __getattr__(name: str) -> _typing.Any:
        remedy = f"; use {_INSTEAD[name]}" if name in _INSTEAD else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{remedy}")
