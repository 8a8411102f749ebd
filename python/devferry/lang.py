"""The names that kernels use. They are those of `numba.cuda`, so with
`from devferry import lang as cuda` a Numba kernel inside the subset runs unchanged.

All but `jit` have a meaning only inside a compiled function.
"""

from types import SimpleNamespace as _Namespace
from typing import Any as _Any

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

grid: _Any = _Intrinsic("grid")
gridsize: _Any = _Intrinsic("gridsize")
syncthreads: _Any = _Intrinsic("syncthreads")

threadIdx: _Any = _Intrinsic("threadIdx")
blockIdx: _Any = _Intrinsic("blockIdx")
blockDim: _Any = _Intrinsic("blockDim")
gridDim: _Any = _Intrinsic("gridDim")

shared = _Namespace(array=_Intrinsic("shared.array"))
local = _Namespace(array=_Intrinsic("local.array"))
atomic = _Namespace(
    **{name: _Intrinsic(f"atomic.{name}") for name in ("add", "min", "max", "exch", "cas")}
)
