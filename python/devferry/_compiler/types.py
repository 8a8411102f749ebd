"""The types of values in a kernel, and NumPy's rules for combining them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

SCALAR_CODES = {
    "bool": "bool",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "float32": "f32",
    "float64": "f64",
    "complex64": "c64",
    "complex128": "c128",
}

# Ranks NumPy's dtype kinds from bool to complex. Converting a number to a higher kind preserves its
# meaning.
KIND_ORDER = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}

Number = bool | int | float | complex
Space = Literal["global", "shared", "local", "constant"]


@dataclass(frozen=True)
class Scalar:
    """The type of a number. Python literals are `weak`: they adopt the other operand's type."""

    name: str
    weak: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.name)

    @property
    def kind(self) -> str:
        """NumPy's `dtype.kind`: one of "biufc"."""
        return self.dtype.kind

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def code(self) -> str:
        return SCALAR_CODES[self.name]

    @property
    def strong(self) -> Scalar:
        return Scalar(self.name)

    @property
    def component(self) -> Scalar:
        """The type of the real part."""
        return Scalar(f"float{self.bits // 2}", self.weak) if self.kind == "c" else self

    def holds(self, value: Number) -> bool:
        """Whether `value` is in this type's range, even if it would be rounded.

        `value` must be of this type's kind or a lower one.
        """
        if self.kind in "fc":
            largest = float(np.finfo(self.dtype).max)
            return not any(largest < abs(part) < math.inf for part in (value.real, value.imag))
        if self.kind == "b":
            return value in (0, 1)
        limits = np.iinfo(self.dtype)
        return bool(limits.min <= value.real <= limits.max)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class ArrayType:
    """The type of an array. `order` is "C" or "F" if the array is contiguous, else "A".

    `parameters` holds the positions of the kernel parameters that the array may be a view of.
    """

    element: Scalar
    rank: int
    order: str = "A"
    space: Space = "global"
    parameters: frozenset[int] = frozenset()

    @property
    def unit_axis(self) -> int | None:
        """The axis whose stride is known to be one element."""
        return {"C": self.rank - 1, "F": 0}.get(self.order) if self.rank else None

    def without_axes(self, count: int) -> ArrayType:
        return replace(self, rank=self.rank - count, order="C" if self.order == "C" else "A")

    def __str__(self) -> str:
        axes = ["::1" if axis == self.unit_axis else ":" for axis in range(self.rank)]
        text = f"{self.element}[{', '.join(axes) or '()'}]"
        return text if self.space == "global" else f"{self.space} {text}"


Type = Scalar | ArrayType

BOOL = Scalar("bool")
INT64 = Scalar("int64")
UINT64 = Scalar("uint64")
FLOAT32 = Scalar("float32")
FLOAT64 = Scalar("float64")

_PYTHON_TYPES: dict[str, type] = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


def literal_type(value: Number) -> Scalar:
    if isinstance(value, bool):
        return Scalar("bool", weak=True)
    if isinstance(value, int):
        return Scalar("uint64" if value >= 2**63 else "int64", weak=True)
    return Scalar("float64" if isinstance(value, float) else "complex128", weak=True)


def promote(*types: Scalar) -> Scalar:
    """NumPy's `result_type`. The result is weak only if every operand is."""
    weak = all(t.weak for t in types)
    operands = [_PYTHON_TYPES[t.kind]() if t.weak and not weak else t.dtype for t in types]
    return Scalar(np.result_type(*operands).name, weak)


def mixes_signs(*types: Scalar) -> bool:
    """Whether these are integer types that NumPy promotes to float: `uint64` and a signed type."""
    return all(t.kind in "biu" for t in types) and promote(*types).kind == "f"


def unify_arrays(arrays: list[ArrayType]) -> ArrayType | None:
    """Returns a type that can hold any of `arrays`, or `None` if there is no such type."""
    if len({(each.element, each.rank, each.space) for each in arrays}) > 1:
        return None
    order = arrays[0].order if len({each.order for each in arrays}) == 1 else "A"
    parameters = frozenset().union(*(each.parameters for each in arrays))
    return replace(arrays[0], order=order, parameters=parameters)
