"""Writes to whole slices and records, as loops over their elements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from .. import ir
from ..operators import arithmetic, compare, select
from ..types import BOOL, ArrayType, Record, Scalar
from ..values import (
    Refusal,
    Value,
    convert,
    describe,
    index,
    is_array,
    is_record,
    number,
    strong,
)
from . import indexing, views
from .builder import Builder

Function = Callable[..., Value]


def assign(builder: Builder, target: ir.Place, value: Value) -> None:
    """`target = value`, where `value` is broadcast."""
    if indexing.holds_number(target) and not is_array(value):
        indexing.store(builder, target, value)
        return
    element = ir.array_type(target.array).element
    if isinstance(value, tuple) and isinstance(element, Scalar):
        value = tuple(convert(number(item), element) for item in value)
    apply(builder, indexing.view(builder, target), lambda item: item, [value], target.line)


def apply(
    builder: Builder, out: ir.Expr, function: Function, inputs: Sequence[Value], line: int
) -> None:
    """Sets each element of `out` to `function` of the elements of `inputs`, which are broadcast.

    If the shapes turn out not to match, nothing is written, and a bounds check fails.
    """
    operands = [_as_operand(builder, out, each, line) for each in inputs]
    matches: ir.Expr = ir.Const(BOOL, True)
    for operand in filter(is_array, operands):
        pairs = zip(reversed(views.shape(operand)), reversed(views.shape(out)), strict=False)
        for back, (given, wanted) in enumerate(pairs, 1):
            if given == wanted:
                continue
            fits = arithmetic(
                "bitwise_or", *(compare("equal", given, n) for n in (wanted, index(1)))
            )
            if fits == ir.Const(BOOL, False):
                raise Refusal(f"the shapes of {describe(operand)} and {describe(out)} do not match")
            axis = ir.array_type(out).rank - back
            fault = ir.Fault(arithmetic("minimum", given, wanted), axis, line)
            builder.emit(ir.If(arithmetic("invert", fits), [fault], []))
            matches = builder.reusable(arithmetic("bitwise_and", matches, fits))
    branch = ir.If(matches, [], [])
    builder.emit(branch)
    with builder.into(branch.if_true):
        _fill(builder, out, function, operands, line)


def _as_operand(builder: Builder, out: ir.Expr, value: Value, line: int) -> ir.Expr:
    if isinstance(value, tuple):
        operand = indexing.as_local_array(builder, tuple(strong(number(v)) for v in value), line)
    elif is_array(value):
        operand = value
    else:
        return builder.reusable(number(value))
    if ir.array_type(operand).rank == 0:
        return indexing.load(builder, ir.Place(operand, (), line))
    if ir.array_type(operand).rank > ir.array_type(out).rank:
        raise Refusal(f"cannot write {describe(operand)} to {describe(out)}, which has fewer axes")
    if not isinstance(value, tuple) and operand != out:
        _rule_out_overlap(builder, ir.array_type(operand), ir.array_type(out))
    return operand


def _rule_out_overlap(builder: Builder, a: ArrayType, b: ArrayType) -> None:
    """An element must not be written before another iteration reads it."""
    if a.space != b.space:
        return
    is_shifted = a.is_sliced or b.is_sliced or a.rank != b.rank
    if is_shifted and (a.space != "global" or a.parameters & b.parameters):
        raise Refusal(
            "these slices may overlap, and a kernel has no room for the copy that NumPy would "
            "make; write a loop"
        )
    if len(parameters := a.parameters | b.parameters) > 1:
        builder.emit(ir.Apart(parameters, may_be_equal=not is_shifted))


def _fill(
    builder: Builder, out: ir.Expr, function: Function, operands: list[ir.Expr], line: int
) -> None:
    type_ = ir.array_type(out)
    if type_.rank:
        with builder.repeat(views.shape(out)[0]) as i:
            row = functools.partial(_row, builder, type_.rank, i, line)
            _fill(builder, row(out), function, [*map(row, operands)], line)
        return
    items = [indexing.load(builder, ir.Place(o, (), line)) if is_array(o) else o for o in operands]
    value = function(*items)
    if not isinstance(type_.element, Record):
        indexing.store(builder, ir.Place(out, (), line), value)
        return
    if not (is_array(value) and is_record(value) and ir.array_type(value).element == type_.element):
        raise Refusal(f"cannot write {describe(value)} to {describe(out)}")
    for name in indexing.field_names(out):
        to, of = (views.field(builder, each, name, any_type=True) for each in (out, value))
        _fill(builder, to, lambda item: item, [of], line)


def _row(builder: Builder, rank: int, i: ir.Expr, line: int, operand: ir.Expr) -> ir.Expr:
    if not is_array(operand) or ir.array_type(operand).rank < rank:
        return operand
    at = select(compare("equal", views.shape(operand)[0], index(1)), index(0), i)
    return indexing.view(builder, ir.Place(operand, (builder.reusable(at),), line))
