"""The state of one function while it is lowered: its statements and its variables.

Typing is flow-sensitive. A Python name gets one C variable for each type that it takes. Where
control-flow paths join, each path converts its value to a type that can hold the values from all
the paths.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from .. import ir, mixed_signs, operators
from ..types import INT64, Type, are_alike, tuple_like, unify_arrays
from ..values import (
    Conflict,
    Refusal,
    Value,
    convert,
    index,
    is_array,
    is_number,
    map_leaves,
    strong,
    type_conflict,
    unify_scalars,
)

Environment = dict[str, Value]

_CHOICE = "<choice>"


@dataclass
class Edge:
    """A control-flow edge into a join point.

    `environment` holds the value of each name on this edge. `tail` is the place at the end of the
    edge where conversions are inserted once the types at the join point are known.
    """

    environment: Environment
    tail: list[ir.Statement]


@dataclass
class LoopEdges:
    body: list[ir.Statement]
    breaks: list[Edge] = field(default_factory=list)
    continues: list[Edge] = field(default_factory=list)


class Builder:
    def __init__(self, function: ir.Function) -> None:
        self.statements = function.body
        self.environment: Environment = {}
        self.reachable = True
        self.loops: list[LoopEdges] = []
        self.returns: list[Edge] = []
        self._slots: dict[tuple[str, Type], ir.Var] = {}
        self._numbers = itertools.count()

    def emit(self, statement: ir.Statement) -> None:
        self.statements.append(statement)

    @contextlib.contextmanager
    def into(self, statements: list[ir.Statement]) -> Iterator[None]:
        outer, self.statements = self.statements, statements
        try:
            yield
        finally:
            self.statements = outer

    def temporary(self, type_: Type, hint: str = "") -> ir.Var:
        suffix = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")
        number = next(self._numbers)
        return ir.Var(type_, f"v{number}_{suffix}" if suffix else f"v{number}")

    def snapshot(self, value: ir.Expr) -> ir.Expr:
        """Copies `value` to a temporary, if needed, so that later assignments cannot change it."""
        if isinstance(value, ir.Const | ir.Storage):
            return value
        copy = self.temporary(value.type)
        self.emit(ir.Assign(copy, value))
        bits = mixed_signs.exact_bits(value)
        return mixed_signs.with_bits(copy, self.snapshot(bits)) if bits else copy

    def reusable(self, value: ir.Expr) -> ir.Expr:
        """Returns `value` in a form that is cheap to use more than once."""
        return value if isinstance(value, ir.Var) else self.snapshot(value)

    @contextlib.contextmanager
    def repeat(self, count: ir.Expr) -> Iterator[ir.Expr]:
        """Emits a loop whose body assigns no Python name, and yields the iteration's number."""
        counter = self.temporary(INT64, "trip")
        is_done = operators.compare("greater_equal", counter, count)
        loop = ir.Loop([ir.If(is_done, [ir.Jump("break")], [])], counted=True)
        self.emit(ir.Assign(counter, index(0)))
        self.emit(loop)
        with self.into(loop.body):
            yield counter
            self.emit(ir.Assign(counter, operators.arithmetic("add", counter, index(1))))

    def bind(self, name: str, value: Value, *, keep_constants: bool = True) -> None:
        if isinstance(value, tuple):
            value = map_leaves(value, self.snapshot)
        self.environment[name] = self._store(name, map_leaves(value, strong), keep_constants)

    def edge(self, environment: Environment | None = None) -> Edge:
        """Starts an edge from here to a join point whose types are not known yet."""
        block = ir.Block([])
        self.emit(block)
        return Edge(dict(self.environment) if environment is None else environment, block.body)

    def choose(self, branch: ir.If, if_true: Value, if_false: Value) -> Value:
        """Emits `branch`, and returns the value of whichever side has run."""
        edges = []
        for statements, value in ((branch.if_true, if_true), (branch.if_false, if_false)):
            with self.into(statements):
                self.bind(_CHOICE, value)
                edges.append(self.edge({_CHOICE: self.environment.pop(_CHOICE)}))
        merged = self.merged([edge.environment for edge in edges])
        if isinstance(conflict := merged[_CHOICE], Conflict):
            raise Refusal(f"the expression has no one type: it may be {conflict.reason}")
        self.connect(edges, merged)
        self.emit(branch)
        return map_leaves(merged[_CHOICE], self.snapshot)

    def may_follow_an_iteration(self) -> bool:
        """Whether this point might be reached only after an earlier iteration of a loop has run."""
        if len(self.loops) != 1:
            return bool(self.loops)
        return self.statements is not self.loops[0].body or bool(self.loops[0].continues)

    def jump(self, keyword: str) -> None:
        self.emit(ir.Jump(keyword))
        self.reachable = False

    def join(self, edges: list[Edge]) -> None:
        """Merges `edges`, and continues lowering at their join point."""
        self.environment = self.merged([edge.environment for edge in edges])
        self.connect(edges, self.environment)
        self.reachable = bool(edges)

    def merged(self, environments: list[Environment]) -> Environment:
        names = dict.fromkeys(name for environment in environments for name in environment)
        return {
            name: self._merge(name, [each[name] for each in environments if name in each])
            for name in names
        }

    def connect(self, edges: list[Edge], environment: Environment) -> None:
        for edge in edges:
            for name, value in edge.environment.items():
                _transfer(edge.tail, environment[name], value)

    def _slot(self, path: str, type_: Type) -> ir.Var:
        if (path, type_) not in self._slots:
            self._slots[path, type_] = self.temporary(type_, path)
        return self._slots[path, type_]

    def _store(self, path: str, value: Value, keep_constants: bool) -> Value:
        if isinstance(value, tuple):
            items = enumerate(value)
            stored = [self._store(f"{path}.{i}", item, keep_constants) for i, item in items]
            return tuple_like(value, stored)
        if not isinstance(value, ir.Expr):
            return value
        if keep_constants and isinstance(value, ir.Const | ir.Storage):
            return value
        slot = self._slot(path, value.type)
        if slot != value:
            self.emit(ir.Assign(slot, value))
        return slot

    def _merge(self, path: str, values: list[Value]) -> Value:
        first = values[0]
        if all(value is first or value == first for value in values):
            return first
        for value in values:
            if isinstance(value, Conflict):
                return value
        tuples = [value for value in values if isinstance(value, tuple)]
        if len(tuples) == len(values) and are_alike(*tuples):
            columns = enumerate(zip(*tuples, strict=True))
            merged = [self._merge(f"{path}.{i}", list(column)) for i, column in columns]
            is_one_class = all(tuple_like(each, ()) == tuple_like(tuples[0], ()) for each in tuples)
            items = tuple_like(tuples[0], merged) if is_one_class else tuple(merged)
            return next((item for item in items if isinstance(item, Conflict)), items)
        numbers = [value for value in values if is_number(value)]
        arrays = [ir.array_type(value) for value in values if is_array(value)]
        common: Type | None = None
        if len(numbers) == len(values):
            common = unify_scalars(numbers)
        elif len(arrays) == len(values):
            common = unify_arrays(arrays)
        return type_conflict(values) if common is None else self._slot(path, common)


def _transfer(tail: list[ir.Statement], target: Value, value: Value) -> None:
    if isinstance(target, tuple) and isinstance(value, tuple):
        for pair in zip(target, value, strict=True):
            _transfer(tail, *pair)
    elif isinstance(target, ir.Var) and isinstance(value, ir.Expr) and target != value:
        tail.append(ir.Assign(target, convert(value, target.type)))
