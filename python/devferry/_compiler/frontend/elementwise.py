"""Writes to whole slices and records, as loops over their elements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from .. import ir
from ..operators import arithmetic, compare, select
from ..types import BOOL, ArrayType, Record
from ..values import Refusal, Value, describe, index, is_array, is_record, number
from . import indexing, views
from .builder import Builder

Function = Callable[..., Value]


def assign(builder: Builder, target: ir.Place, value: Value) -> None:
    """`target = value`, where `value` is broadcast."""
    if indexing.holds_number(target) and not is_array(value):
        indexing.store(builder, target, value)
    else:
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
        value = indexing.as_local_array(builder, value, line)
        may_overlap = False
    elif not is_array(value):
        return builder.reusable(number(value))
    else:
        may_overlap = value != out and _may_overlap_partly(*map(ir.array_type, (value, out)))
    if ir.array_type(value).rank == 0:
        return indexing.load(builder, ir.Place(value, (), line))
    if ir.array_type(value).rank > ir.array_type(out).rank:
        raise Refusal(f"cannot write {describe(value)} to {describe(out)}, which has fewer axes")
    if may_overlap:
        raise Refusal(
            "these slices may overlap, and a kernel has no room for the copy that NumPy would "
            "make; write a loop"
        )
    return value


def _may_overlap_partly(a: ArrayType, b: ArrayType) -> bool:
    may_share = bool(a.parameters & b.parameters) if a.space == "global" else True
    return a.space == b.space and may_share and (a.is_sliced or b.is_sliced or a.rank != b.rank)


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
