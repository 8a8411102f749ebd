"""Proves indices non-negative, so that the C code can omit the check for a negative index."""

from __future__ import annotations

import math
from collections import Counter

from .. import ir
from ..types import INT64, Scalar

# A bound that has decreased this many times is assumed to decrease in a loop, and becomes -inf.
_MAX_DECREASES = 4


class LowerBounds:
    """Finds one lower bound for each `int64` variable, which holds for all its assignments.

    Overflow is ignored: a sum or product that wraps to a negative number is not treated as an index
    from the end. Bounds are not propagated through a shift or a division, because those could bring
    a wrapped number, such as a hash, back into the array's range.
    """

    def __init__(self, kernel: ir.Function, lowest_coordinates: list[int]) -> None:
        self._coordinates = lowest_coordinates
        self._bounds: dict[tuple[ir.Function, ir.Expr], float] = {}
        self._decreases: Counter[tuple[ir.Function, ir.Expr]] = Counter()
        functions = ir.functions(kernel)
        for parameter in kernel.parameters:
            self._decrease_to(kernel, parameter, -math.inf)
        decreases = -1
        while decreases != self._decreases.total():
            decreases = self._decreases.total()
            for function in functions:
                for statement in ir.walk(function.body):
                    self._visit(function, statement)

    def of(self, function: ir.Function, expression: ir.Expr) -> float:
        if expression.type != INT64 and not isinstance(expression, ir.Const):
            return -math.inf
        match expression:
            case ir.Const(_, int(value)):
                return value
            case ir.Var():
                return self._bounds.get((function, expression), math.inf)
            case ir.Position(_, name, axis):
                return self._coordinates[axis] if name == "grid" else 0
            case ir.Extent():
                return 0
            case ir.Cast(_, operand) if isinstance(operand.type, Scalar):
                return 0 if operand.type.kind in "bu" and operand.type.bits < 64 else -math.inf
            case ir.Select(_, _, if_true, if_false):
                return min(self.of(function, if_true), self.of(function, if_false))
            case ir.Operation(_, "subtract", (left, ir.Const(_, int(amount)))):
                return self.of(function, left) - amount
            case ir.Operation(_, "bitwise_and", (_, ir.Const(_, int(mask)))) if mask >= 0:
                return 0
            case ir.Operation(_, name, (left, right)):
                return _combine(name, self.of(function, left), self.of(function, right))
        return -math.inf

    def _visit(self, function: ir.Function, statement: ir.Statement) -> None:
        match statement:
            case ir.Assign(target, value):
                self._decrease_to(function, target, self.of(function, value))
            case ir.Load(target) | ir.Atomic(target):
                self._decrease_to(function, target, -math.inf)
            case ir.Call(targets, callee, arguments):
                for parameter, argument in zip(callee.parameters, arguments, strict=True):
                    self._decrease_to(callee, parameter, self.of(function, argument))
                for target, result in zip(targets, callee.results, strict=True):
                    self._decrease_to(function, target, self.of(callee, result))

    def _decrease_to(self, function: ir.Function, variable: ir.Var, bound: float) -> None:
        key = (function, variable)
        if bound < self._bounds.get(key, math.inf):
            self._decreases[key] += 1
            self._bounds[key] = bound if self._decreases[key] < _MAX_DECREASES else -math.inf


def _combine(name: str, left: float, right: float) -> float:
    if name == "add" and -math.inf not in (left, right):
        return left + right
    if name in ("minimum", "maximum"):
        return min(left, right) if name == "minimum" else max(left, right)
    if (name == "multiply" and min(left, right) >= 0) or (name == "remainder" and right >= 0):
        return 0
    return -math.inf
