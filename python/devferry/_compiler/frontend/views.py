"""Views of arrays: slices, the fields of records, and the parts of complex numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import ir
from ..operators import arithmetic, compare, select
from ..types import INT64, UINT64, Element, Record, Scalar, element_type
from ..values import NONE, Refusal, Value, convert, index, integer, is_number, literal
from .builder import Builder

WHOLE = slice(NONE, NONE, NONE)


def shape(array: ir.Expr) -> tuple[ir.Expr, ...]:
    if isinstance(array, ir.Storage):
        return tuple(map(index, array.shape))
    return tuple(ir.Extent(INT64, array, axis) for axis in range(ir.array_type(array).rank))


def strides(array: ir.Expr) -> tuple[ir.Expr, ...]:
    return tuple(ir.Stride(INT64, array, axis) for axis in range(ir.array_type(array).rank))


def byte_strides(array: ir.Expr) -> tuple[ir.Expr, ...]:
    type_ = ir.array_type(array)
    unit = index(1 if type_.alignment else type_.element.itemsize)
    return tuple(arithmetic("multiply", stride, unit) for stride in strides(array))


def position(value: Value, role: str) -> ir.Expr:
    """Converts an index, or a bound of a slice, to `int64`."""
    if is_number(value) and value.type == UINT64:
        # Clamp a huge `uint64`, so that it stays out of range instead of becoming a negative index.
        value = arithmetic("minimum", value, literal(2**63 - 1))
    return integer(value, role)


def trip_count(start: ir.Expr, stop: ir.Expr, step: ir.Expr) -> ir.Expr:
    """The length of `range(start, stop, step)`, without overflow. A step of 0 gives 0."""

    def upwards(low: ir.Expr, high: ir.Expr, stride: ir.Expr) -> ir.Expr:
        last = arithmetic("subtract", arithmetic("subtract", high, low), literal(1))
        whole = arithmetic("floor_divide", convert(last, UINT64), convert(stride, UINT64))
        count = arithmetic("add", convert(whole, INT64), literal(1))
        return select(compare("less", low, high), count, index(0))

    downwards = upwards(stop, start, arithmetic("negative", step))
    return select(
        compare("greater", step, literal(0)),
        upwards(start, stop, step),
        select(compare("less", step, literal(0)), downwards, index(0)),
    )


def sliced(builder: Builder, array: ir.Expr, items: Sequence[slice | None]) -> ir.Expr:
    """Applies one slice to each axis. `None` inserts an axis. There is at least one item."""
    type_ = ir.array_type(array)
    axes = zip(shape(array), strides(array), strict=True)
    offset: ir.Expr = index(0)
    extents, steps = [], []
    for item in items:
        extent, stride = (index(1), index(0)) if item is None else next(axes)
        if item is not None and item != WHOLE:
            start, extent, step = _resolve(builder, item, extent)
            offset = arithmetic("add", offset, arithmetic("multiply", start, stride))
            stride = arithmetic("multiply", stride, step)
        extents.append(extent)
        steps.append(stride)
    outer, *inner = items[:: -1 if type_.order == "F" else 1]
    is_contiguous = outer is not None and outer.step == NONE and all(i == WHOLE for i in inner)
    order = type_.order if is_contiguous else "A"
    type_ = replace(type_, rank=len(items), order=order, is_sliced=True)
    return builder.snapshot(ir.View(type_, array, offset, tuple(extents), tuple(steps)))


def transposed(builder: Builder, array: ir.Expr) -> ir.Expr:
    type_ = ir.array_type(array)
    if type_.rank < 2:
        return array
    type_ = replace(type_, order={"C": "F", "F": "C"}.get(type_.order, "A"), is_sliced=True)
    view = ir.View(type_, array, index(0), shape(array)[::-1], strides(array)[::-1])
    return builder.snapshot(view)


def fields(array: ir.Expr) -> dict[str, tuple[np.dtype[Any], int]]:
    """The type and offset of each field, by name and by title. Empty for an array of numbers."""
    element = ir.array_type(array).element
    known = element.dtype.fields if isinstance(element, Record) else None
    return {name: (field[0], field[1]) for name, field in (known or {}).items()}


def field(builder: Builder, array: ir.Expr, name: str, *, any_type: bool = False) -> ir.Expr:
    """With `any_type`, a field of a type that kernels lack is viewed as its bytes."""
    if name not in (known := fields(array)):
        raise Refusal(f"{ir.array_type(array).element} has no field `{name}`")
    dtype, offset = known[name]
    inner: tuple[int, ...] = ()
    while dtype.shape:
        dtype, inner = dtype.base, inner + dtype.shape
    if (element := element_type(dtype)) is None:
        if not any_type:
            raise Refusal(f"the field `{name}` has the type {dtype}, which kernels lack")
        element, inner = Scalar("uint8"), (*inner, dtype.itemsize)
    return _part(builder, array, element, offset, inner)


def complex_part(builder: Builder, array: ir.Expr, name: str) -> ir.Expr:
    """`array.real` or `array.imag`."""
    type_ = ir.array_type(array)
    assert isinstance(type_.element, Scalar)
    part = type_.element.component
    in_bytes = replace(type_, alignment=type_.alignment or part.itemsize)
    whole = ir.View(in_bytes, array, index(0), shape(array), byte_strides(array))
    return _part(builder, builder.snapshot(whole), part, part.itemsize * (name == "imag"), ())


def _part(
    builder: Builder, array: ir.Expr, element: Element, offset: int, inner: tuple[int, ...]
) -> ir.Expr:
    """The block of shape `inner` at `offset` in each element of an array that counts bytes."""
    whole = ir.array_type(array)
    steps = [element.itemsize * math.prod(inner[axis + 1 :]) for axis in range(len(inner))]
    type_ = replace(
        whole,
        element=element,
        rank=whole.rank + len(inner),
        order="A" if whole.rank else "C",
        alignment=math.gcd(whole.alignment, offset, *steps),
    )
    extents, strides_ = (*shape(array), *map(index, inner)), (*strides(array), *map(index, steps))
    return builder.snapshot(ir.View(type_, array, index(offset), extents, strides_))


def _resolve(builder: Builder, item: slice, extent: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
    """Returns the first index, the length and the step of a slice, by Python's rules."""
    step = index(1) if item.step == NONE else position(item.step, "the step of a slice")
    if step == index(0):
        raise Refusal("the step of a slice must not be zero")
    step = builder.reusable(step)
    is_backwards = compare("less", step, literal(0))
    low = select(is_backwards, index(-1), index(0))
    high = arithmetic("add", extent, low)

    def bound(given: Value, if_forwards: ir.Expr, if_backwards: ir.Expr) -> ir.Expr:
        if given == NONE:
            return builder.reusable(select(is_backwards, if_backwards, if_forwards))
        at = builder.reusable(position(given, "a bound of a slice"))
        from_end = arithmetic("maximum", arithmetic("add", at, extent), low)
        is_negative = compare("less", at, literal(0))
        return builder.reusable(select(is_negative, from_end, arithmetic("minimum", at, high)))

    start, stop = bound(item.start, low, high), bound(item.stop, high, low)
    if step == index(1):
        return start, arithmetic("maximum", arithmetic("subtract", stop, start), index(0)), step
    return start, trip_count(start, stop, step), step
