"""Subscripts and attributes of arrays, tuples and numbers."""

from __future__ import annotations

import functools

from .. import ir, operators
from ..definition import Symbol
from ..types import INT64, UINT64, ArrayType, Scalar
from ..values import (
    Conjugate,
    Refusal,
    Static,
    Value,
    convert,
    describe,
    index,
    integer,
    literal,
    number,
)
from .builder import Builder

_COORDINATES = ("lang.threadIdx", "lang.blockIdx", "lang.blockDim", "lang.gridDim")


def array(value: Value) -> ir.Expr:
    if not isinstance(value, ir.Expr) or not isinstance(value.type, ArrayType):
        raise Refusal(f"expected an array, not {describe(value)}")
    return value


def extent(of: ir.Expr, axis: int) -> ir.Expr:
    return index(of.shape[axis]) if isinstance(of, ir.Storage) else ir.Extent(INT64, of, axis)


def length(value: Value) -> ir.Expr:
    if isinstance(value, tuple):
        return index(len(value))
    if ir.array_type(array(value)).rank == 0:
        raise Refusal("an array with no axes has no length")
    return extent(array(value), 0)


def place(builder: Builder, base: Value, subscript: Value, line: int) -> ir.Place:
    indexed = array(base)
    rank = ir.array_type(indexed).rank
    items = subscript if isinstance(subscript, tuple) else (subscript,)
    if len(items) > rank:
        raise Refusal(f"{len(items)} indices are too many for {describe(indexed)}")
    return ir.Place(indexed, tuple(builder.reusable(_array_index(item)) for item in items), line)


def writable_element(builder: Builder, base: Value, subscript: Value, line: int) -> ir.Place:
    target = place(builder, base, subscript, line)
    type_ = ir.array_type(target.array)
    if len(target.indices) < type_.rank:
        raise Refusal(f"writing to {type_} takes {type_.rank} indices, not {len(target.indices)}")
    if type_.space == "constant":
        raise Refusal("a captured array is constant; pass it as an argument to write to it")
    return target


def load(builder: Builder, source: ir.Place) -> ir.Expr:
    type_ = ir.array_type(source.array)
    count = len(source.indices)
    result = builder.temporary(type_.element if count == type_.rank else type_.without_axes(count))
    builder.emit(ir.Load(result, source))
    return result


def store(builder: Builder, target: ir.Place, value: Value) -> None:
    builder.emit(ir.Store(target, convert(number(value), ir.array_type(target.array).element)))


def item(builder: Builder, base: Value, subscript: Value, line: int) -> Value:
    if not isinstance(base, tuple):
        return load(builder, place(builder, base, subscript, line))
    position = builder.reusable(integer(subscript, "a tuple's index"))
    if isinstance(position, ir.Const) or not base:
        known = int(position.value.real) if isinstance(position, ir.Const) else 0
        if not -len(base) <= known < len(base):
            raise Refusal(f"index {known} is out of range for {describe(base)}")
        return base[known]
    return _item_at_run_time(builder, [number(each) for each in base], position, line)


def attribute(base: Value, name: str) -> Value:
    match base:
        case Static(Symbol(symbol)) if symbol in _COORDINATES and name in ("x", "y", "z"):
            return ir.Position(INT64, symbol.removeprefix("lang."), "xyz".index(name))
        case Static(Symbol(symbol)) if symbol.startswith("dtype.") and name == "type":
            return base
    found = None
    if isinstance(base, ir.Expr):
        if isinstance(base.type, ArrayType):
            found = _array_attribute(base, base.type, name)
        else:
            found = _number_attribute(base, base.type, name)
    if found is None:
        raise Refusal(f"{describe(base)} has no attribute `{name}` in a kernel")
    return found


def _array_index(value: Value) -> ir.Expr:
    if isinstance(value, ir.Expr) and value.type == UINT64:
        # Clamp a huge `uint64`, so that it stays out of range instead of becoming a negative index.
        value = operators.arithmetic("minimum", value, literal(2**63 - 1))
    return integer(value, "an index")


def _item_at_run_time(
    builder: Builder, items: list[ir.Expr], position: ir.Expr, line: int
) -> ir.Expr:
    """Indexes a tuple through a local array, which provides negative indices and bounds checks."""
    element = operators.choice_type(items)
    storage = ir.Storage(
        ArrayType(element.strong, 1, "C", "local"), builder.temporary(element).name, (len(items),)
    )
    for i, each in enumerate(items):
        store(builder, ir.Place(storage, (index(i),), line), each)
    return convert(load(builder, ir.Place(storage, (position,), line)), element)


def _array_attribute(base: ir.Expr, type_: ArrayType, name: str) -> Value | None:
    shape = tuple(extent(base, axis) for axis in range(type_.rank))
    match name:
        case "shape":
            return shape
        case "size":
            multiply = functools.partial(operators.arithmetic, "multiply")
            return functools.reduce(multiply, shape) if shape else index(1)
        case "ndim":
            return index(type_.rank)
        case "dtype":
            return Static(Symbol(f"dtype.{type_.element}"))
    return None


def _number_attribute(base: ir.Expr, type_: Scalar, name: str) -> Value | None:
    if name == "conjugate":
        return Static(Conjugate(base))
    if name not in ("real", "imag"):
        return None
    if type_.kind == "c":
        return ir.Operation(type_.component, name, (base,))
    return base if name == "real" else convert(literal(0), type_)
