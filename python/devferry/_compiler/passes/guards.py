"""Finds the guard: the test with which a kernel skips the threads that lie outside its data.

Nearly every kernel starts with a guard, such as `if 1 <= i < n - 1:`. A CPU can instead exclude
those threads from the bounds of its loops. The loop body then has no branches, so the C compiler
can vectorize it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from .. import ir
from ..operators import arithmetic
from ..types import BOOL, INT64
from ..values import index
from . import analysis

# Larger than any coordinate, but small enough that sums of numbers below it cannot overflow.
_HUGE = 2**48

# Stands for a value that may differ between threads in any way.
_UNKNOWN = ir.Position(INT64, "unknown", 0)

_NEGATED = {
    "less": "greater_equal",
    "less_equal": "greater",
    "greater": "less_equal",
    "greater_equal": "less",
}
_MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}


@dataclass
class ActiveRange:
    """A thread has no effect unless `begin[axis] <= grid[axis] < end[axis]` on every axis.

    The bounds depend on the kernel's parameters alone. `lowest` is the constant part of `begin`.
    """

    begin: list[ir.Expr] = field(default_factory=lambda: [index(0)] * 3)
    end: list[ir.Expr] = field(default_factory=lambda: [index(_HUGE)] * 3)
    lowest: list[int] = field(default_factory=lambda: [0] * 3)


def find_active_range(kernel: ir.Function) -> ActiveRange:
    """Derives the range of threads that have an effect, and marks the guard in the IR.

    Each comparison whose result follows from the range is wrapped in an "in_range" operation. The
    second operand of that operation is the comparison's value for the threads in range.
    """
    finder = _Finder(kernel.parameters)
    # In a kernel with barriers, every thread of a block must run.
    if not analysis.has_barrier(kernel.body):
        finder.scan(deque(ir.flattened(kernel.body)))
    return finder.range


def _has_no_effect(statements: Iterable[ir.Statement]) -> bool:
    """Whether a thread that runs `statements` finishes without any side effect."""
    for statement in statements:
        if not isinstance(statement, ir.Assign):
            return statement == ir.Jump("return")
    return True


class _Finder:
    def __init__(self, parameters: list[ir.Var]) -> None:
        self.range = ActiveRange()
        # The value of each variable, in terms of kernel parameters and thread coordinates.
        self._values: dict[ir.Expr, ir.Expr] = {parameter: parameter for parameter in parameters}

    def scan(self, statements: deque[ir.Statement]) -> None:
        while statements:
            first = statements.popleft()
            if isinstance(first, ir.Assign):
                self._values[first.target] = self._resolved(first.value)
                continue
            if not isinstance(first, ir.If):
                return
            if_true = [*ir.flattened(first.if_true), *statements]
            if_false = [*ir.flattened(first.if_false), *statements]
            if not _has_no_effect(if_true) and not _has_no_effect(if_false):
                return
            holds = _has_no_effect(if_false)
            first.condition = self._narrow(first.condition, holds)
            statements = deque(if_true if holds else if_false)

    def _resolved(self, expression: ir.Expr) -> ir.Expr:
        if isinstance(expression, ir.DynamicShared):
            return _UNKNOWN
        if isinstance(expression, ir.Var):
            return self._values.get(expression, _UNKNOWN)
        resolved = ir.map_operands(expression, self._resolved)
        if isinstance(resolved, ir.Extent | ir.Stride) and isinstance(resolved.array, ir.View):
            view = resolved.array
            return (view.shape if isinstance(resolved, ir.Extent) else view.strides)[resolved.axis]
        # Substitution can double an expression's size with each assignment.
        is_small = sum(1 for _ in ir.subexpressions(resolved)) < 64
        return resolved if is_small else _UNKNOWN

    def _narrow(self, condition: ir.Expr, holds: bool) -> ir.Expr:
        """Narrows the range, assuming `condition == holds`. Returns the marked condition."""
        known = ir.Const(BOOL, holds)
        opposite = ir.Const(BOOL, not holds)
        match condition:
            case ir.Operation(_, "invert", (operand,)):
                return ir.Operation(BOOL, "invert", (self._narrow(operand, not holds),))
            case ir.Operation(_, name, operands) if name == f"bitwise_{'and' if holds else 'or'}":
                return ir.Operation(BOOL, name, tuple(self._narrow(o, holds) for o in operands))
            case ir.Select(_, test, rest, other) if other == opposite:
                return ir.Select(BOOL, self._narrow(test, True), self._narrow(rest, holds), other)
            case ir.Select(_, test, other, rest) if other == opposite:
                return ir.Select(BOOL, self._narrow(test, False), other, self._narrow(rest, holds))
            case ir.Operation(_, name, (left, right)) if name in _NEGATED:
                name = name if holds else _NEGATED[name]
                left, right = self._resolved(left), self._resolved(right)
                if self._bound(left, name, right) or self._bound(right, _MIRRORED[name], left):
                    return ir.Operation(BOOL, "in_range", (condition, known))
        return condition

    def _bound(self, coordinate: ir.Expr, name: str, limit: ir.Expr) -> bool:
        shift = 0
        match coordinate:
            case ir.Operation(_, "add" | "subtract" as sign, (base, ir.Const(_, int(amount)))):
                coordinate, shift = base, amount if sign == "add" else -amount
        if (
            not (isinstance(coordinate, ir.Position) and coordinate.name == "grid")
            or abs(shift) > 2**32
            or any(isinstance(part, ir.Position) for part in ir.subexpressions(limit))
        ):
            return False
        limit = arithmetic("maximum", arithmetic("minimum", limit, index(_HUGE)), index(-_HUGE))
        limit = arithmetic("add", limit, index((name in ("less_equal", "greater")) - shift))
        axis, active = coordinate.axis, self.range
        if name.startswith("less"):
            active.end[axis] = arithmetic("minimum", active.end[axis], limit)
        else:
            active.begin[axis] = arithmetic("maximum", active.begin[axis], limit)
            if isinstance(limit, ir.Const):
                active.lowest[axis] = max(active.lowest[axis], int(limit.value.real))
        return True
