"""The types of values in a kernel, and NumPy's rules for combining them."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeGuard

import numpy as np

from devferry import _core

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
    "float16": "f16",
    "bfloat16": "bf16",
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

_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")
_dtype_named = functools.cache(_core.parse_dtype)


def kind_of(dtype: np.dtype[Any]) -> str:
    """NumPy's `dtype.kind`, except that `bfloat16` counts as a float."""
    return "f" if dtype.kind == "V" and dtype.name == "bfloat16" else dtype.kind


@dataclass(frozen=True)
class Scalar:
    """The type of a number. Python literals are `weak`: they adopt the other operand's type."""

    name: str
    weak: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtype_named(self.name)

    @property
    def kind(self) -> str:
        """One of "biufc"."""
        return kind_of(self.dtype)

    @property
    def is_half(self) -> bool:
        return self.name in ("float16", "bfloat16")

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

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
            is_bfloat = self.name == "bfloat16"
            largest = _LARGEST_BFLOAT16 if is_bfloat else float(np.finfo(self.dtype).max)
            return not any(largest < abs(part) < math.inf for part in (value.real, value.imag))
        if self.kind == "b":
            return value in (0, 1)
        limits = np.iinfo(self.dtype)
        return bool(limits.min <= value.real <= limits.max)

    def __str__(self) -> str:
        return self.name


def alignment_of(itemsize: int) -> int:
    """The alignment of items of this size that follow each other from a multiple of 8."""
    return math.gcd(itemsize, 8)


@dataclass(frozen=True)
class Record:
    """The type of a record array's elements. `name` is the core's, which spells out the fields."""

    name: str
    dtype: np.dtype[Any] = field(compare=False, repr=False)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def alignment(self) -> int:
        """What each record's address is a multiple of. The core sees to that for arguments."""
        return alignment_of(self.itemsize)

    @property
    def word(self) -> Scalar:
        """The unsigned type that has this alignment."""
        return Scalar(f"uint{8 * self.alignment}")

    @property
    def code(self) -> str:
        return f"r{zlib.crc32(ascii(self.name).encode()):x}"

    def __str__(self) -> str:
        return self.name


Element = Scalar | Record


def element_type(dtype: np.dtype[Any]) -> Element | None:
    """The type that holds `dtype` in a kernel, in the host's byte order, if there is one."""
    # NumPy computes `name` in Python on each access, and ufuncs come here on each call.
    if (name := dtype.name) in SCALAR_CODES:
        return Scalar(name)
    if dtype.kind != "V" or dtype.names is None or dtype.hasobject or not dtype.itemsize:
        return None
    return Record(_core.dtype_name(dtype), dtype if dtype.isnative else dtype.newbyteorder("="))


@dataclass(frozen=True)
class ArrayType:
    """The type of an array. A single record is an array with no axes, so it is a reference.

    order       "C" or "F" if the array is contiguous, else "A".
    parameters  The positions of the kernel parameters that the array may be a view of.
    alignment   0 if offsets and strides count elements. Records, their fields and dynamic shared
                memory count bytes instead, and each element's address is a multiple of this.
    is_sliced   Whether it may overlap another view of the same array without being equal to it.
                Whole rows and fields never do.
    """

    element: Element
    rank: int
    order: str = "A"
    space: Space = "global"
    parameters: frozenset[int] = frozenset()
    alignment: int = 0
    is_sliced: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.element, Record) and not self.alignment:
            object.__setattr__(self, "alignment", self.element.alignment)

    @property
    def unit_axis(self) -> int | None:
        """The axis whose stride is known to be one element."""
        return {"C": self.rank - 1, "F": 0}.get(self.order) if self.rank else None

    @property
    def unit_stride(self) -> int:
        """The stride between neighbouring elements."""
        return self.element.itemsize if self.alignment else 1

    @property
    def is_aligned(self) -> bool:
        """Whether C may point at the elements, which must be numbers."""
        assert isinstance(self.element, Scalar)
        return self.alignment % self.element.component.itemsize == 0

    def __str__(self) -> str:
        axes = ["::1" if axis == self.unit_axis else ":" for axis in range(self.rank)]
        text = f"{self.element}[{', '.join(axes) or '()'}]"
        return text if self.space == "global" else f"{self.space} {text}"


Type = Scalar | ArrayType


class Named(tuple[Any, ...]):
    """A named tuple of types, constants or values. A member of an enum is one too, of its `value`.

    `head` is the class as a signature writes it, such as "tuple Point" or "enum Color".
    """

    head: str
    names: tuple[str, ...]

    def __new__(cls, head: str, names: Iterable[str], items: Iterable[Any]) -> Named:
        self = super().__new__(cls, items)
        self.head, self.names = head, tuple(names)
        return self

    def __eq__(self, other: object) -> bool:
        is_same_class = isinstance(other, Named) and vars(self) == vars(other)
        return is_same_class and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()


def is_enum(value: object) -> TypeGuard[Named]:
    return isinstance(value, Named) and value.head.startswith("enum ")


def are_alike(*tuples: tuple[Any, ...]) -> bool:
    """Whether these can stand for each other, item by item. Enums mix with nothing else."""
    return len({each.head if is_enum(each) else len(each) for each in tuples}) == 1


def tuple_like(model: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of `items` with the names of `model`, if it has any."""
    return Named(model.head, model.names, items) if isinstance(model, Named) else tuple(items)


BOOL = Scalar("bool")
INT64 = Scalar("int64")
UINT64 = Scalar("uint64")
UINT8 = Scalar("uint8")
FLOAT16 = Scalar("float16")
BFLOAT16 = Scalar("bfloat16")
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
    """NumPy's `result_type`. The result is weak only if every operand is.

    `bfloat16` combines as `float16` does, and the two together give `float32`.
    """
    if BFLOAT16 in types:
        common = promote(*(FLOAT16 if t == BFLOAT16 else t for t in types))
        return common if common != FLOAT16 else FLOAT32 if FLOAT16 in types else BFLOAT16
    weak = all(t.weak for t in types)
    operands = [_PYTHON_TYPES[t.kind]() if t.weak and not weak else t.dtype for t in types]
    return Scalar(np.result_type(*operands).name, weak)


def mixes_signs(*types: Scalar) -> bool:
    """Whether these are integer types that NumPy promotes to float: `uint64` and a signed type."""
    return all(t.kind in "biu" for t in types) and promote(*types).kind == "f"


def unify_arrays(arrays: list[ArrayType]) -> ArrayType | None:
    """Returns a type that can hold any of `arrays`, or `None` if there is no such type."""
    if len({(a.element, a.rank, a.space, a.alignment > 0) for a in arrays}) > 1:
        return None
    return replace(
        arrays[0],
        order=arrays[0].order if len({each.order for each in arrays}) == 1 else "A",
        parameters=frozenset().union(*(each.parameters for each in arrays)),
        alignment=min(each.alignment for each in arrays),
        is_sliced=any(each.is_sliced for each in arrays),
    )
