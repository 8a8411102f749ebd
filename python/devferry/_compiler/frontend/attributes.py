"""Attributes of arrays, records, named tuples, numbers and the thread's coordinates."""

from __future__ import annotations

import functools

from .. import ir, operators
from ..definition import Symbol
from ..types import INT64, Named, Scalar
from ..values import (
    Method,
    Refusal,
    Static,
    Value,
    convert,
    describe,
    index,
    is_array,
    is_number,
    is_record,
    literal,
)
from . import indexing, views
from .builder import Builder

_COORDINATES = ("lang.threadIdx", "lang.blockIdx", "lang.blockDim", "lang.gridDim")


def read(builder: Builder, base: Value, name: str, line: int) -> Value:
    match base:
        case Static(Symbol(symbol)) if symbol in _COORDINATES and name in ("x", "y", "z"):
            return ir.Position(INT64, symbol.removeprefix("lang."), "xyz".index(name))
        case Static(Symbol(symbol)) if symbol.startswith("dtype.") and name == "type":
            return base
        case Named() if name in base.names:
            return indexing.item(builder, base, Static(name), line)
    found = None
    if is_number(base):
        found = _of_number(base, name)
    elif is_array(base):
        # As in NumPy, an array's own attributes hide its fields. A single record's fields win.
        is_field = name in views.fields(base)
        found = None if is_field and is_record(base) else _of_array(builder, base, name)
        if found is None and is_field:
            found = indexing.item(builder, base, Static(name), line)
    if found is None:
        raise Refusal(f"{describe(base)} has no attribute `{name}` in a kernel")
    return found


def _of_array(builder: Builder, array: ir.Expr, name: str) -> Value | None:
    type_, shape = ir.array_type(array), views.shape(array)
    multiply = functools.partial(operators.arithmetic, "multiply")
    match name:
        case "shape":
            return shape
        case "strides":
            return views.byte_strides(array)
        case "size":
            return functools.reduce(multiply, shape) if shape else index(1)
        case "nbytes":
            return functools.reduce(multiply, (index(type_.element.itemsize), *shape))
        case "itemsize":
            return index(type_.element.itemsize)
        case "ndim":
            return index(type_.rank)
        case "dtype":
            return Static(Symbol(f"dtype.{type_.element}"))
        case "T":
            return views.transposed(builder, array)
        case "real" | "imag" if isinstance(type_.element, Scalar) and type_.element.kind == "c":
            return views.complex_part(builder, array, name)
    return None


def _of_number(number: ir.Expr, name: str) -> Value | None:
    type_ = ir.scalar_type(number)
    match name:
        case "conjugate":
            return Static(Method("operator.conjugate", number))
        case "bit_count" if type_.kind in "iu":
            return Static(Method("builtins.bit_count", number))
        case "real" | "imag" if type_.kind == "c":
            return ir.Operation(type_.component, name, (number,))
        case "real" | "value":  # A member of an `IntEnum` is held as its value.
            return number
        case "imag":
            return convert(literal(0), type_)
    return None
