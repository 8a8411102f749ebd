"""Lowers statements."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable

from devferry._errors import CompileError

from .. import ir, mixed_signs, operators
from ..definition import Definition
from ..signatures import Tree
from ..types import BOOL, FLOAT64, INT64, Scalar
from ..values import (
    NONE,
    Refusal,
    Static,
    Value,
    describe,
    index,
    is_array,
    is_number,
    literal,
    map_leaves,
)
from . import declared, elementwise, indexing, iteration, views
from .builder import Builder, Edge, LoopEdges
from .expressions import ExpressionLowering, unsupported
from .loop_heads import LoopHeads

RESULT = "<result>"


def _check_stays_exact(name: str, old: Value | None, new: Value) -> None:
    """Rejects an assignment that turns an integer variable into a float by mixing signedness.

    For example, `total = 0` followed by `total += x` with a `uint64` `x` would round, whereas
    Python stays exact.
    """
    if not isinstance(old, ir.Expr) or not isinstance(new, ir.Expr) or new.type != FLOAT64:
        return
    is_integer = isinstance(old.type, Scalar) and old.type.kind in "iu"
    operations = (part for part in ir.subexpressions(new) if isinstance(part, ir.Operation))
    if is_integer and any(operation.mixes_signs for operation in operations):
        raise Refusal(
            f"`{name}` would turn from {old.type} to float64, because uint64 meets a signed "
            "integer; cast one, as in `np.uint64(0)` or `np.int64(x)`"
        )


class StatementLowering(ExpressionLowering):
    # The declared result type, or `None` to infer it. A function that must not return a value has a
    # string here, "kernel" or "void function", which is used in the error message.
    declared_result: Tree | str = None

    def __init__(self, definition: Definition, local_names: set[str], builder: Builder) -> None:
        super().__init__(definition, local_names, builder)
        self._heads: dict[ast.While | ast.For, LoopHeads] = {}

    def block(self, nodes: list[ast.stmt]) -> None:
        for node in nodes:
            if not self.builder.reachable:
                return
            with self.at(node):
                self._statement(node)

    def lower_return(self, value: Value) -> None:
        result_type = self.declared_result
        if not isinstance(result_type, str):
            value = declared.converted(value, result_type)
        elif value != NONE:
            raise Refusal(f"a {result_type} cannot return {describe(value)}; write to an array")
        self.builder.bind(RESULT, value)
        result = {RESULT: self.builder.environment.pop(RESULT)}
        self.builder.returns.append(self.builder.edge(result))
        self.builder.jump("return")

    def _statement(self, node: ast.stmt) -> None:
        builder = self.builder
        match node:
            case ast.Assign(targets, source):
                value = self.value(source)
                if len(targets) > 1 or isinstance(value, tuple):
                    value = map_leaves(value, builder.snapshot)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target, _, source):
                if source is not None:
                    self._assign(target, self.value(source))
            case ast.AugAssign():
                self._update(node)
            case ast.Expr(source):
                self.value(source)
            case ast.If():
                self._if(node)
            case ast.While():
                self._loop(node, lambda: self.condition(node.test), lambda: None)
            case ast.For():
                self._for(node)
            case ast.Break() | ast.Continue() if not builder.loops:
                raise Refusal("`break` and `continue` belong inside a loop")
            case ast.Break():
                builder.loops[-1].breaks.append(builder.edge())
                builder.jump("break")
            case ast.Continue():
                builder.loops[-1].continues.append(builder.edge())
                builder.jump("continue")
            case ast.Return(source):
                self.lower_return(NONE if source is None else self.value(source))
            case ast.FunctionDef():
                builder.bind(node.name, self.inner_function(node))
            case ast.Pass():
                pass
            case _:
                raise unsupported(node)

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                _check_stays_exact(name, self.builder.environment.get(name), value)
                if is_number(value) and mixed_signs.exact_bits(value):
                    self.builder.environment[name] = self.builder.snapshot(value)
                else:
                    self.builder.bind(name, value)
            case ast.Subscript() | ast.Attribute():
                elementwise.assign(self.builder, self._place(target), value)
            case ast.Tuple(items) | ast.List(items):
                if starred := [item for item in items if isinstance(item, ast.Starred)]:
                    raise unsupported(starred[0])
                if is_array(value) and ir.array_type(value).rank:
                    value = iteration.unpacked(self.builder, value, len(items), target.lineno)
                if not isinstance(value, tuple) or len(value) != len(items):
                    raise Refusal(f"cannot unpack {describe(value)} into {len(items)} targets")
                for item, part in zip(items, value, strict=True):
                    self._assign(item, part)
            case _:
                raise Refusal(f"a kernel cannot assign to `{ast.unparse(target)}`")

    def _update(self, node: ast.AugAssign) -> None:
        builder, target = self.builder, node.target
        place = None if isinstance(target, ast.Name) else self._place(target)
        old = self.value(target) if place is None else indexing.load(builder, place)
        operand, combine = self.value(node.value), functools.partial(self.binary, node.op)
        if is_array(old):
            elementwise.apply(builder, old, combine, [old, operand], node.lineno)
        elif place is None:
            self._assign(target, combine(old, operand))
        else:
            indexing.store(builder, place, combine(old, operand))

    def _place(self, target: ast.Subscript | ast.Attribute) -> ir.Place:
        base = self.value(target.value)
        if isinstance(target, ast.Subscript):
            return indexing.locate(self.builder, base, self.subscript(target.slice), target.lineno)
        if not is_array(base) or not views.fields(base):
            raise Refusal(f"a kernel cannot assign to `{ast.unparse(target)}`")
        return indexing.locate(self.builder, base, Static(target.attr), target.lineno)

    def _if(self, node: ast.If) -> None:
        builder = self.builder
        condition = self.condition(node.test)
        if isinstance(condition, ir.Const):
            self.block(node.body if condition.value else node.orelse)
            return
        branch = ir.If(condition, [], [])
        builder.emit(branch)
        before = builder.environment
        edges = []
        for statements, nodes in ((branch.if_true, node.body), (branch.if_false, node.orelse)):
            builder.environment, builder.reachable = dict(before), True
            with builder.into(statements):
                self.block(nodes)
                if builder.reachable:
                    edges.append(builder.edge())
        builder.join(edges)

    def _for(self, node: ast.For) -> None:
        builder = self.builder
        source = iteration.over(self, node.iter)
        trips = builder.snapshot(source.trips)
        counter = builder.temporary(INT64, "trip")
        builder.emit(ir.Assign(counter, index(0)))

        def advance() -> None:
            item = map_leaves(source.item(counter), builder.snapshot)
            builder.emit(ir.Assign(counter, operators.arithmetic("add", counter, literal(1))))
            self._assign(node.target, item)

        self._loop(node, lambda: operators.compare("less", counter, trips), advance)

    def _loop(
        self,
        node: ast.While | ast.For,
        condition: Callable[[], ir.Expr],
        advance: Callable[[], None],
    ) -> None:
        """Lowers the body repeatedly, until the types at the loop head stop widening."""
        builder = self.builder
        if node not in self._heads:
            self._heads[node] = LoopHeads(node)
        heads = self._heads[node]
        for name in sorted(heads.assigned & builder.environment.keys()):
            builder.bind(name, builder.environment[name], keep_constants=False)
        entry = builder.edge()
        head = heads.first_guess(builder, entry.environment)
        returns, early_reads = len(builder.returns), len(self.early_reads)
        while True:
            del builder.returns[returns:], self.early_reads[early_reads:]
            builder.environment, builder.reachable = dict(head), True
            loop = ir.Loop([], counted=isinstance(node, ast.For))
            with builder.into(loop.body):
                edges, exhausted = self._pass(node, condition, advance)
            widened = builder.merged([head, *(edge.environment for edge in edges.continues)])
            if widened == head:
                break
            head = widened
        heads.record(entry.environment, head)
        builder.connect([entry, *edges.continues], head)

        if node.orelse and exhausted:
            self._loop_else(node, loop, exhausted, edges.breaks)
        else:
            builder.emit(loop)
            builder.join(exhausted + edges.breaks)

    def _pass(
        self,
        node: ast.While | ast.For,
        condition: Callable[[], ir.Expr],
        advance: Callable[[], None],
    ) -> tuple[LoopEdges, list[Edge]]:
        """Lowers the loop's test and body once.

        Returns the `break` and `continue` edges, and the edge taken when the test fails, if any.
        """
        builder = self.builder
        edges = LoopEdges(builder.statements)
        exhausted = []
        builder.loops.append(edges)
        try:
            proceed = condition()
            if not (isinstance(proceed, ir.Const) and proceed.value):
                check = ir.If(operators.logical_not(proceed), [], [])
                builder.emit(check)
                with builder.into(check.if_true):
                    exhausted.append(builder.edge())
                    builder.emit(ir.Jump("break"))
            advance()
            self.block(node.body)
        except CompileError:
            # The likelier cause is the placeholder that was used for a name with no value yet.
            if self.early_reads:
                raise self.unassigned(self.early_reads[0]) from None
            raise
        builder.loops.pop()
        if builder.reachable:
            edges.continues.append(builder.edge())
        return edges, exhausted

    def _loop_else(
        self, node: ast.While | ast.For, loop: ir.Loop, exhausted: list[Edge], breaks: list[Edge]
    ) -> None:
        builder = self.builder
        finished = builder.temporary(BOOL, "finished")
        builder.emit(ir.Assign(finished, ir.Const(BOOL, False)))
        exhausted[0].tail.append(ir.Assign(finished, ir.Const(BOOL, True)))
        builder.emit(loop)
        builder.join(exhausted)
        branch = ir.If(finished, [], [])
        builder.emit(branch)
        with builder.into(branch.if_true):
            self.block(node.orelse)
            ends = [builder.edge()] if builder.reachable else []
        builder.join(ends + breaks)
