"""Caches the fixed point of type inference for each loop.

A loop's head is the environment at the start of an iteration. The loop is lowered repeatedly until
the types in its head stop changing, and each attempt also lowers every nested loop. If the nested
loops started from scratch each time, the work would double with each level of nesting.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ..values import InnerFunction, Static, Value
from . import scopes
from .builder import Builder, Environment

# A loop that reads the accumulators of `n` enclosing loops can be entered with `2 ** n` different
# environments.
_MAX_ENTRIES = 16


class LoopHeads:
    """The heads found for one loop, keyed by the environment on entry to the loop.

    Each entry environment has its own head, because a wider operand can give a narrower result:
    `x / y` is `float64` for two `int8`, but `float32` for two `float32`. After `_MAX_ENTRIES`
    different environments, all share a single head, whose types only widen from one entry to the
    next.
    """

    def __init__(self, loop: ast.While | ast.For) -> None:
        self.assigned = scopes.assigned_names([loop])
        self._mentioned = self.assigned | scopes.mentioned_names(loop)
        self._fixed_points: list[tuple[Environment, Environment]] = []
        self._widest: Environment | None = None

    def first_guess(self, builder: Builder, entry: Environment) -> Environment:
        """Returns the head from which to start the search for a fixed point."""
        if self._widest is not None:
            return builder.merged([entry, self._widest])
        inputs = self._inputs(entry)
        return entry | next((head for seen, head in self._fixed_points if seen == inputs), {})

    def record(self, entry: Environment, head: Environment) -> None:
        own = {name: value for name, value in head.items() if name in self.assigned}
        if self._widest is None:
            inputs = self._inputs(entry)
            if any(seen == inputs for seen, _ in self._fixed_points):
                return
            if len(self._fixed_points) < _MAX_ENTRIES:
                self._fixed_points.append((inputs, own))
                return
        self._widest = own

    def _inputs(self, entry: Environment) -> Environment:
        """The part of `entry` that the loop may read, directly or through an inner function."""
        functions = _inner_functions(tuple(entry.values()))
        names = self._mentioned.union(*(scopes.mentioned_names(each.node) for each in functions))
        return {name: value for name, value in entry.items() if name in names}


def _inner_functions(value: Value) -> Iterator[InnerFunction]:
    if isinstance(value, tuple):
        for item in value:
            yield from _inner_functions(item)
    elif isinstance(value, Static) and isinstance(value.thing, InnerFunction):
        yield value.thing
