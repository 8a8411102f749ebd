"""The external functions and types that a kernel may use, and their permanent symbol names."""

from __future__ import annotations

import builtins
import math
from typing import NoReturn

import numpy as np

from .definition import Symbol
from .types import SCALAR_CODES

# Maps the name of a `math` function to its name in the C library and its number of arguments.
MATH_FUNCTIONS = {
    **{
        name: (name, 1)
        for name in (
            *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
            *("asinh", "acosh", "atanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
            *("sqrt", "cbrt", "erf", "erfc", "lgamma", "fabs", "floor", "ceil", "trunc"),
        )
    },
    **{name: (name, 2) for name in ("atan2", "hypot", "pow", "fmod", "copysign", "remainder")},
    "nextafter": ("nextafter", 2),
    "gamma": ("tgamma", 1),
    "fma": ("fma", 3),
}

_OTHER_MATH = ("isnan", "isinf", "isfinite", "degrees", "radians", "ldexp", "frexp", "modf")
_BUILTINS = ("abs", "min", "max", "len", "range", "enumerate", "round", "pow", "divmod")
_BUILTIN_TYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_NUMPY_ALIASES = {
    **{f"arc{name}": f"math.a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "arctan2": "math.atan2",
    "absolute": "builtins.abs",
    "minimum": "builtins.min",
    "maximum": "builtins.max",
    "power": "builtins.pow",
    "rint": "builtins.rint",
}


class Intrinsic:
    """A name of `devferry.lang`, which has a meaning only inside a kernel."""

    def __init__(self, name: str, docstring: str) -> None:
        self._name = name
        self.__doc__ = docstring

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise RuntimeError(f"{self!r} works only inside a function that `jit` compiles")

    def __repr__(self) -> str:
        return f"devferry.lang.{self._name}"


def _known_functions() -> dict[int, str]:
    known = {id(getattr(builtins, name)): f"builtins.{name}" for name in _BUILTINS}
    known |= {id(cls): f"dtype.{name}" for cls, name in _BUILTIN_TYPES.items()}
    for name in (*MATH_FUNCTIONS, *_OTHER_MATH):
        for module in (math, np):
            # `np.remainder` is Python's `%`, which differs from `math.remainder`.
            if hasattr(module, name) and (module, name) != (np, "remainder"):
                known[id(getattr(module, name))] = f"math.{name}"
    return known | {id(getattr(np, name)): symbol for name, symbol in _NUMPY_ALIASES.items()}


_KNOWN_FUNCTIONS = _known_functions()


def symbol_for(value: object) -> Symbol | None:
    if isinstance(value, Intrinsic):
        return Symbol(f"lang.{value._name}")
    if id(value) in _KNOWN_FUNCTIONS:
        return Symbol(_KNOWN_FUNCTIONS[id(value)])
    name = None
    if isinstance(value, np.dtype):
        name = value.name
    elif isinstance(value, type) and value in np.sctypeDict.values():
        name = np.dtype(value).name
    elif type(value).__module__.startswith("numba.") and ".types" in type(value).__module__:
        name = str(value)
    return Symbol(f"dtype.{name}") if name in SCALAR_CODES else None
