"""Types and signatures as Python objects, in Numba's notation, and their text.

Numba's own objects are recognized by their classes' names, so Numba is never imported.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from devferry import _core

from .signatures import spell
from .types import SCALAR_CODES, Named, element_type

_NUMBA_NAMES = {"__nv_bfloat16": "bfloat16", "__half": "float16"}


@dataclass(frozen=True, repr=False)
class Signature:
    """What calling a type with other types gives, as in `void(int32[:])`."""

    return_type: Type
    args: tuple[object, ...]

    def __repr__(self) -> str:
        return f"{self.return_type}({', '.join(map(type_text, self.args))})"


@dataclass(frozen=True, repr=False)
class Type:
    """A type in a signature. `name` is its text."""

    name: str

    def __call__(self, *arguments: Any) -> Any:
        return Signature(self, arguments)

    def __repr__(self) -> str:
        return self.name


class ElementType(Type):
    """A number or record type. It also serves as a dtype and as a cast."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return _core.parse_signature(f"({self.name})")[1][1][0][0]

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) == 1 and isinstance(arguments[0], int | float | complex | np.generic):
            return self.dtype.type(arguments[0])
        return Signature(self, arguments)

    def __getitem__(self, axes: slice | tuple[slice, ...]) -> Type:
        axes = axes if isinstance(axes, tuple) else (axes,)
        units = [axis for axis, each in enumerate(axes) if each != slice(None)]
        orders = {(): "A", (0,): "F", (len(axes) - 1,): "C"}
        if tuple(units) not in orders or any(axes[i] != slice(None, None, 1) for i in units):
            raise TypeError(
                f"an array type has `:` for each axis, or `::1` for the first or the last one, as "
                f"in {self.name}[:, ::1]"
            )
        return array(self, len(axes), orders[tuple(units)])


def array(dtype: object, ndim: int, layout: str, readonly: bool = False) -> Type:
    """The type of an array. `layout` is "C", "F", or "A" for any strides."""
    if layout not in ("A", "C", "F"):
        raise ValueError(f'an array\'s layout is "C", "F" or "A", not {layout!r}')
    unit = {"C": ndim - 1, "F": 0}.get(layout)
    axes = ", ".join("::1" if axis == unit else ":" for axis in range(ndim))
    return Type(f"{'const ' * bool(readonly)}{type_text(dtype)}[{axes or '()'}]")


def tuple_of(types: Iterable[object]) -> Type:
    """The type of a tuple whose items have these types."""
    return Type(spell(tuple(map(type_text, types))))


def uniform_tuple(dtype: object, count: int) -> Type:
    """The type of a tuple of `count` items of one type."""
    return tuple_of([dtype] * operator.index(count))


def from_dtype(dtype: Any) -> ElementType:
    """The type for a NumPy dtype of numbers or records."""
    if (element := element_type(_core.parse_dtype(dtype))) is None:
        raise TypeError(f"kernels lack the type {dtype}")
    return ElementType(element.name)


def element_name(value: object) -> str | None:
    """The name of the number or record type that `value` stands for, if it is such a type."""
    classes = _numba_classes(value)
    dtype: Any = value
    if isinstance(value, ElementType):
        return value.name
    if "Record" in classes:
        dtype = dtype.dtype
    elif classes & {"Number", "Boolean"}:
        name = _NUMBA_NAMES.get(dtype.name, dtype.name)
        return name if name in SCALAR_CODES else None
    elif isinstance(value, type) and issubclass(value, np.generic):
        dtype = np.dtype(value) if value in np.sctypeDict.values() else None
    element = element_type(dtype) if isinstance(dtype, np.dtype) else None
    return element.name if element else None


def type_text(value: Any) -> str:
    classes = _numba_classes(value)
    if isinstance(value, Type):
        return value.name
    if name := element_name(value):
        return name
    if value is None or "NoneType" in classes:
        return "none"
    if "Array" in classes:
        return array(value.dtype, value.ndim, value.layout, not value.mutable).name
    if "BaseNamedTuple" in classes:
        head = f"tuple {value.instance_class.__name__}"
        return spell(Named(head, value.fields, map(type_text, value)))
    if "BaseTuple" in classes:
        return tuple_of(value).name
    if "IntEnumMember" in classes:
        return type_text(value.dtype)
    if "EnumMember" in classes:
        return f"enum {value.instance_class.__name__}(value={type_text(value.dtype)})"
    raise TypeError(f"{value!r} is not a type that a compiled Python function can take")


def signature_text(value: Any) -> str | None:
    """The text of a signature object or of a tuple of types, and `None` for anything else."""
    if isinstance(value, Signature) or "Signature" in _numba_classes(value):
        result, parameters = value.return_type, value.args
        head = "" if result is None else type_text(result)
        return f"{'void' if head == 'none' else head}({', '.join(map(type_text, parameters))})"
    if isinstance(value, tuple) and all(map(_is_type, value)):
        return f"({', '.join(map(type_text, value))})"
    return None


def _is_type(value: object) -> bool:
    return isinstance(value, Type) or "Type" in _numba_classes(value) or bool(element_name(value))


def _numba_classes(value: object) -> set[str]:
    return {cls.__name__ for cls in type(value).__mro__ if cls.__module__.startswith("numba")}
