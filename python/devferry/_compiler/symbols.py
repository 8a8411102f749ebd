"""The external functions and types that a kernel may use, and their permanent symbol names."""

from __future__ import annotations

import builtins
import cmath
import math
import operator
from typing import NoReturn

import numpy as np

from .definition import Symbol
from .type_objects import element_name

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
_BUILTINS = (
    "abs",
    "min",
    "max",
    "len",
    "range",
    "enumerate",
    "zip",
    "reversed",
    "round",
    "pow",
    "divmod",
)
_BUILTIN_TYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}

# The functions of `cmath` that map a complex number to a complex number, or to a bool.
COMPLEX_FUNCTIONS = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "exp", "log", "log10", "sqrt", "isnan", "isinf", "isfinite"),
)

# Maps the functions of `operator` to NumPy's names.
_OPERATORS = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power"},
    **{"floordiv": "floor_divide", "mod": "remainder", "neg": "negative", "pos": "positive"},
    **{"lshift": "left_shift", "rshift": "right_shift", "invert": "invert", "inv": "invert"},
    **{"and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor", "abs": "absolute"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"},
    **{"ge": "greater_equal", "not_": "logical_not"},
}

# Maps the name of each NumPy ufunc to the symbol that computes one element.
UFUNCS = {
    **{
        name: f"math.{name}"
        for name in (*MATH_FUNCTIONS, *_OTHER_MATH)
        if isinstance(getattr(np, name, None), np.ufunc)
    },
    **{f"arc{name}": f"math.a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{"arctan2": "math.atan2", "deg2rad": "math.radians", "rad2deg": "math.degrees"},
    **{"rint": "builtins.rint", "minimum": "builtins.min", "maximum": "builtins.max"},
    # This replaces `remainder`, which in NumPy is Python's `%` and not `math.remainder`.
    **{name: f"operator.{name}" for name in _OPERATORS.values()},
    **{name: f"operator.{name}" for name in ("fmin", "fmax", "conjugate")},
    **{f"logical_{name}": f"operator.logical_{name}" for name in ("and", "or", "xor")},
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
    known |= {id(np.round): "builtins.around", id(np.around): "builtins.around"}
    known |= {id(operator.truth): "dtype.bool", id(operator.getitem): "builtins.getitem"}
    for module, names in (
        (math, (*MATH_FUNCTIONS, *_OTHER_MATH)),
        (cmath, (*COMPLEX_FUNCTIONS, "phase", "polar", "rect")),
    ):
        present = (name for name in names if hasattr(module, name))
        known |= {id(getattr(module, name)): f"{module.__name__}.{name}" for name in present}
    for name, numpy_name in _OPERATORS.items():
        # Numbers are immutable, so the in-place form of an operator is the same as the plain one.
        function = getattr(operator, name)
        in_place = getattr(operator, f"i{name.rstrip('_')}", function)
        known |= dict.fromkeys((id(function), id(in_place)), f"operator.{numpy_name}")
    return known | {id(getattr(np, name)): f"ufunc.{getattr(np, name).__name__}" for name in UFUNCS}


_KNOWN_FUNCTIONS = _known_functions()


def symbol_for(value: object) -> Symbol | None:
    if isinstance(value, Intrinsic):
        return Symbol(f"lang.{value._name}")
    if id(value) in _KNOWN_FUNCTIONS:
        return Symbol(_KNOWN_FUNCTIONS[id(value)])
    name = element_name(value)
    return Symbol(f"dtype.{name}") if name else None
