"""What a `for` loop runs over."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass

from .. import ir
from ..definition import Symbol
from ..operators import arithmetic, compare
from ..types import BOOL
from ..values import Refusal, Static, Value, describe, index, integer, is_array, map_leaves
from . import indexing, views
from .builder import Builder
from .expressions import ExpressionLowering


@dataclass
class Iteration:
    """`trips` iterations, where iteration `i` yields `item(i)`."""

    trips: ir.Expr
    item: Callable[[ir.Expr], Value]


def over(lowering: ExpressionLowering, node: ast.expr) -> Iteration:
    builder = lowering.builder

    def bound(part: ast.expr, role: str) -> ir.Expr:
        return builder.snapshot(integer(lowering.value(part), role))

    if isinstance(node, ast.Call):
        keywords = [(each.arg, each.value) for each in node.keywords]
        match lowering.value(node.func), node.args, keywords:
            case Static(Symbol("builtins.range")), bounds, []:
                return _range([bound(each, "a bound of `range`") for each in bounds])
            case Static(Symbol("builtins.enumerate")), [items], []:
                inner = over(lowering, items)
                return Iteration(inner.trips, lambda i: (i, inner.item(i)))
            case (Static(Symbol("builtins.enumerate")), [items, start], []) | (
                Static(Symbol("builtins.enumerate")),
                [items],
                [("start", start)],
            ):
                inner, first = over(lowering, items), bound(start, "the start of `enumerate`")
                return Iteration(
                    inner.trips, lambda i: (arithmetic("add", first, i), inner.item(i))
                )
            case (Static(Symbol("builtins.zip")), [_, *_], [] | [("strict", ast.Constant(False))]):
                return _zip([over(lowering, each) for each in node.args])
            case Static(Symbol("builtins.reversed")), [items], []:
                inner = over(lowering, items)
                last = builder.snapshot(arithmetic("subtract", inner.trips, index(1)))
                return Iteration(inner.trips, lambda i: inner.item(arithmetic("subtract", last, i)))
    value = map_leaves(lowering.value(node), builder.snapshot)
    if not isinstance(value, tuple) and not is_array(value):
        raise Refusal(f"a loop runs over a `range`, array or tuple, not {describe(value)}")
    if value == ():
        return Iteration(index(0), lambda i: i)
    return Iteration(
        indexing.length(value), lambda i: indexing.item(builder, value, i, node.lineno)
    )


def unpacked(builder: Builder, array: ir.Expr, count: int, line: int) -> tuple[Value, ...]:
    """The items of `array`, for `x, y = array`. Another length fails a bounds check."""
    length = indexing.length(array)
    is_longer = compare("greater", length, index(count))
    if compare("equal", length, index(count)) == ir.Const(BOOL, False):
        raise Refusal(f"cannot unpack {describe(array)} into {count} targets")
    builder.emit(ir.If(is_longer, [ir.Fault(index(count), 0, line)], []))
    return tuple(indexing.item(builder, array, index(i), line) for i in range(count))


def _zip(sources: list[Iteration]) -> Iteration:
    trips = functools.reduce(functools.partial(arithmetic, "minimum"), (s.trips for s in sources))
    return Iteration(trips, lambda i: tuple(source.item(i) for source in sources))


def _range(bounds: list[ir.Expr]) -> Iteration:
    """Computes the trip count first, so that the loop variable never overflows."""
    if not 1 <= len(bounds) <= 3:
        raise Refusal(f"`range` takes 1 to 3 arguments, not {len(bounds)}")
    if len(bounds) == 1:
        return Iteration(bounds[0], lambda i: i)
    start, stop, step = (*bounds, index(1))[:3]
    if step == index(0):
        raise Refusal("the step of `range` must not be zero")
    trips = views.trip_count(start, stop, step)
    return Iteration(trips, lambda i: arithmetic("add", start, arithmetic("multiply", i, step)))
