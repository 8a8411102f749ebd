"""Remembers the types that a loop's variables settle on.

A loop is lowered again until they do, and each pass lowers every loop inside it. If those started
afresh each time, the work would double with each level of nesting.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ..values import InnerFunction, Static, Value
from . import scopes
from .builder import Builder, Environment

# A loop that reads the accumulators of `n` loops around it can be entered in `2 ** n` ways.
_MAX_ENTRIES = 16


class LoopHeads:
    """What the variables of one loop hold at the start of a pass, by what they hold before it.

    Entries are told apart because a wider operand can give a narrower result: `x / y` is `float64`
    for two `int8` and `float32` for two `float32`. Past `_MAX_ENTRIES` they are not, and the types
    only widen from one entry to the next.
    """

    def __init__(self, loop: ast.While | ast.For) -> None:
        self.assigned = scopes.assigned_names([loop])
        self._mentioned = self.assigned | scopes.mentioned_names(loop)
        self._fixed_points: list[tuple[Environment, Environment]] = []
        self._widest: Environment | None = None

    def first_guess(self, builder: Builder, entry: Environment) -> Environment:
        """The head to try first."""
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
        """The part of `entry` that the loop may read, itself or through an inner function."""
        functions = _inner_functions(tuple(entry.values()))
        names = self._mentioned.union(*(scopes.mentioned_names(each.node) for each in functions))
        return {name: value for name, value in entry.items() if name in names}


def _inner_functions(value: Value) -> Iterator[InnerFunction]:
    if isinstance(value, tuple):
        for item in value:
            yield from _inner_functions(item)
    elif isinstance(value, Static) and isinstance(value.thing, InnerFunction):
        yield value.thing
