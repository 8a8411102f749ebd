"""Generates C for arrays: their types, their views, and the accesses to their elements."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .. import ir
from ..types import UINT8, ArrayType, Record, Scalar
from .c_numbers import c_type, initializer

_QUALIFIERS = {
    "global": "DV_GLOBAL ",
    "shared": "DV_IN_SHARED ",
    "local": "",
    "constant": "DV_IN_CONSTANT ",
}
# The bytes of records and of dynamic shared memory may be used as several types, which OpenCL's
# Clang otherwise rules out. NVRTC does not, and refuses the attribute on a struct.
_MAY_ALIAS = """\
#ifdef __clang__
#define DV_MAY_ALIAS __attribute__((may_alias))
#else
#define DV_MAY_ALIAS
#endif
"""


@dataclass(frozen=True)
class Parts:
    """C for each part of an array. See `ArraySpelling` for `exists`."""

    data: str
    shape: list[str]
    strides: list[str]
    exists: str = "1"


def unit(type_: ArrayType) -> Scalar:
    """What the array's data pointer points at."""
    return UINT8 if type_.alignment or isinstance(type_.element, Record) else type_.element


def pointer(type_: ArrayType, target: Scalar | None = None) -> str:
    return f"{_QUALIFIERS[type_.space]}{c_type(target or unit(type_))}*"


def storage_name(storage: ir.Storage) -> str:
    """The C name of an array, which includes its element type and shape.

    One allocation in the source gives a separate array for each type and shape that it is compiled
    with.
    """
    return f"{storage.name}_{storage.type.element.code}_{'x'.join(map(str, storage.shape))}"


def storage_bytes(storage: ir.Storage) -> int:
    return math.prod(storage.shape) * storage.type.element.itemsize


def declaration(storage: ir.Storage) -> str:
    """Records are declared as words, which gives them their alignment. C has no empty arrays."""
    element = storage.type.element
    word = element.word if isinstance(element, Record) else element
    count = max(storage_bytes(storage) // word.itemsize, 1)
    return f"{c_type(word)} {storage_name(storage)}[{count}]"


def storage_data(storage: ir.Storage) -> str:
    name = storage_name(storage)
    return f"(({pointer(storage.type)}){name})" if storage.type.alignment else name


class ArraySpelling:
    """Collects the types, tables and functions that the arrays in a program need.

    With `boundscheck`, a view has the member `exists`. It is 0 in a row or record whose index was
    out of range, and in every view of one, so that no access through them happens.
    """

    def __init__(self, *, boundscheck: bool) -> None:
        self._boundscheck = boundscheck
        self.declarations: dict[str, str] = {}

    def struct(self, type_: ArrayType) -> str:
        name = f"dv_{type_.space}_{unit(type_).code}_{type_.rank}d"
        if name not in self.declarations:
            members = [(pointer(type_), "data")]
            for part in ("shape", "stride"):
                members += [("dv_i64", f"{part}{axis}") for axis in range(type_.rank)]
            members += [("dv_i64", "exists")] * self._boundscheck
            self.declarations[name] = (
                f"typedef struct {{ {' '.join(f'{t} {m};' for t, m in members)} }} {name};\n"
                f"DV_FUNCTION {name} {name}_of({', '.join(f'{t} {m}' for t, m in members)}) {{\n"
                f"  {name} view = {{{', '.join(member for _, member in members)}}};\n"
                "  return view;\n}\n"
            )
        return name

    def view(self, type_: ArrayType, parts: Parts) -> str:
        members = [parts.data, *parts.shape, *parts.strides, *[parts.exists] * self._boundscheck]
        return f"{self.struct(type_)}_of({', '.join(members)})"

    def missing_view(self, type_: ArrayType) -> str:
        zeros = ["0"] * type_.rank
        return self.view(type_, Parts("0", zeros, zeros, exists="0"))

    def parts_of_view(self, type_: ArrayType, name: str) -> Parts:
        axes, known = range(type_.rank), str(type_.unit_stride)
        return Parts(
            f"{name}.data",
            [f"{name}.shape{axis}" for axis in axes],
            [known if axis == type_.unit_axis else f"{name}.stride{axis}" for axis in axes],
            f"{name}.exists" if self._boundscheck else "1",
        )

    def parts_of_storage(self, storage: ir.Storage) -> Parts:
        name, shape = storage_name(storage), storage.shape
        if storage.type.space == "constant" and name not in self.declarations:
            items = ", ".join(initializer(item.type, item.value) for item in storage.contents)
            self.declarations[name] = f"DV_CONSTANT {declaration(storage)} = {{{items or 0}}};\n"
        strides = [storage.type.unit_stride * math.prod(shape[i + 1 :]) for i in range(len(shape))]
        return Parts(storage_data(storage), [*map(str, shape)], [*map(str, strides)])

    def address(self, type_: ArrayType, data: str, offset: str) -> str:
        """A pointer to an element, which must be an aligned number."""
        assert isinstance(type_.element, Scalar)
        text = f"{data} + ({offset})"
        return f"({pointer(type_, type_.element)})({text})" if type_.alignment else text

    def load(self, type_: ArrayType, data: str, offset: str) -> str:
        if type_.is_aligned:
            return self._element(type_, data, offset)
        return f"{self._by_bytes('load', type_)}({data} + ({offset}))"

    def store(self, type_: ArrayType, data: str, offset: str, value: str) -> str:
        if type_.is_aligned:
            return f"{self._element(type_, data, offset)} = {value}"
        return f"{self._by_bytes('store', type_)}({data} + ({offset}), {value})"

    def _element(self, type_: ArrayType, data: str, offset: str) -> str:
        if not type_.alignment:
            return f"{data}[{offset}]"
        element = type_.element
        assert isinstance(element, Scalar)
        name = f"dv_any_{element.code}"
        self.declarations["DV_MAY_ALIAS"] = _MAY_ALIAS
        self.declarations[name] = f"typedef {c_type(element)} DV_MAY_ALIAS {name};\n"
        return f"*({_QUALIFIERS[type_.space]}{name}*)({data} + ({offset}))"

    def _by_bytes(self, access: str, type_: ArrayType) -> str:
        """The function that loads or stores a misaligned number."""
        element = type_.element
        assert isinstance(element, Scalar)
        name, own = f"dv_{access}_{element.code}_{type_.space}", c_type(element)
        union = f"  union {{ {own} number; dv_u8 bytes[{element.itemsize}]; }} item;\n"
        loop = f"  for (int i = 0; i < {element.itemsize}; ++i) "
        self.declarations[name] = (
            f"DV_FUNCTION {own} {name}({pointer(type_)} p) {{\n{union}"
            f"{loop}item.bytes[i] = p[i];\n  return item.number;\n}}\n"
            if access == "load"
            else f"DV_FUNCTION void {name}({pointer(type_)} p, {own} value) {{\n{union}"
            f"  item.number = value;\n{loop}p[i] = item.bytes[i];\n}}\n"
        )
        return name
