"""Lowers expressions."""

from __future__ import annotations

import abc
import ast
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeGuard

from devferry._errors import CompileError

from .. import ir, operators
from ..definition import Definition, FunctionNode, Symbol
from ..types import BOOL, are_alike, is_enum
from ..values import (
    NONE,
    Conflict,
    InnerFunction,
    Method,
    Refusal,
    Static,
    Value,
    count_items,
    describe,
    is_number,
    literal,
    map_leaves,
    number,
)
from . import attributes, indexing, intrinsics, library, scopes
from .builder import Builder

BINARY_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
}
_UNARY_OPERATORS: dict[type[ast.AST], str] = {
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Invert: "invert",
}
_COMPARISONS: dict[type[ast.AST], str] = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_CONSTRUCTS = {
    "List": "a list",
    "Dict": "a dict",
    "Set": "a set",
    "ListComp": "a list comprehension",
    "SetComp": "a set comprehension",
    "DictComp": "a dict comprehension",
    "GeneratorExp": "a generator expression",
    "JoinedStr": "an f-string",
    "NamedExpr": "the `:=` operator",
    "Starred": "a starred expression",
    "MatMult": "the `@` operator",
    "In": "the `in` operator",
    "NotIn": "the `not in` operator",
    "ClassDef": "a class",
    "Delete": "`del`",
    "ImportFrom": "`import`",
    "YieldFrom": "`yield`",
    "TryStar": "`try`",
    "AsyncFunctionDef": "`async`",
}
# The library's functions that take a keyword, each with the position that it stands for.
_KEYWORDS = {("builtins.round", 1, "ndigits"), ("builtins.around", 1, "decimals")}
# Limits the size of nested tuples. Each item becomes a variable, and each `t = (t, t)` doubles the
# number of items.
_MAX_ITEMS = 2**14


def unsupported(node: ast.AST) -> Refusal:
    name = type(node).__name__
    return Refusal(f"{_CONSTRUCTS.get(name, f'`{name.lower()}`')} is not supported in a kernel")


def _checked_tuple(items: tuple[Value, ...], written: int) -> tuple[Value, ...]:
    """`written` is the number of items that the source spells out, which is always allowed."""
    if (count := count_items(items)) > max(_MAX_ITEMS, written):
        raise Refusal(f"nested tuples hold {count} items, over {_MAX_ITEMS}")
    return items


def _is_sequence(value: Value) -> TypeGuard[tuple[Value, ...]]:
    return isinstance(value, tuple) and not is_enum(value)


def _are_equal(left: Value, right: Value) -> ir.Expr:
    """Python's `==` for tuples and the members of enums."""
    if isinstance(left, Static) or isinstance(right, Static):
        return ir.Const(BOOL, left == right)
    if not isinstance(left, tuple) and not isinstance(right, tuple):
        return operators.compare("equal", left, right)
    if not isinstance(left, tuple) or not isinstance(right, tuple) or not are_alike(left, right):
        return ir.Const(BOOL, False)
    both = functools.partial(operators.arithmetic, "bitwise_and")
    return functools.reduce(both, [ir.Const(BOOL, True), *map(_are_equal, left, right)])


def bind_arguments(
    name: str,
    parameters: Sequence[str],
    positional: list[Value],
    keywords: dict[str, Value],
    defaults: dict[str, Value],
) -> list[Value]:
    """Matches arguments to parameters as Python does, and returns each parameter's value."""
    if len(positional) > len(parameters):
        raise Refusal(f"`{name}` takes {len(parameters)} arguments, not {len(positional)}")
    rest = parameters[len(positional) :]
    if stray := [keyword for keyword in keywords if keyword not in rest]:
        raise Refusal(f"`{name}` got an unexpected or repeated argument `{stray[0]}`")
    named = defaults | keywords
    if missing := [parameter for parameter in rest if parameter not in named]:
        raise Refusal(f"`{name}` is missing its argument `{missing[0]}`")
    return positional + [named[parameter] for parameter in rest]


class ExpressionLowering(abc.ABC):
    def __init__(self, definition: Definition, local_names: set[str], builder: Builder) -> None:
        self.definition = definition
        self.local_names = local_names
        self.builder = builder
        # Reads of names that are still unassigned, but that a later statement of an enclosing loop
        # may assign.
        self.early_reads: list[ast.Name] = []

    @abc.abstractmethod
    def captured(self, name: str) -> Value:
        """The value of an entry of `definition.constants`."""

    @abc.abstractmethod
    def site(self, node: ast.AST) -> str:
        """A name for `node` that stays the same each time its function is compiled."""

    @abc.abstractmethod
    def call_function(
        self,
        call: ast.Call,
        callee: Definition | InnerFunction,
        values: list[Value],
        named: dict[str, Value],
    ) -> Value: ...

    def error(self, node: ast.AST, reason: str) -> CompileError:
        line = getattr(node, "lineno", self.definition.line)
        return CompileError(
            f"{self.definition.filename}:{line}: in {self.definition.name}: {reason}\n"
            f"    {self.definition.source_line(line)}"
        )

    def unassigned(self, node: ast.Name) -> CompileError:
        return self.error(node, f"`{node.id}` is read before it is assigned")

    @contextlib.contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            raise self.error(node, str(refusal)) from None

    def value(self, node: ast.expr) -> Value:
        with self.at(node):
            return self._value(node)

    def condition(self, node: ast.expr) -> ir.Expr:
        with self.at(node):
            if isinstance(node, ast.BoolOp):
                return self._short_circuit_condition(node.op, node.values)
            return operators.truth(self.value(node))

    def subscript(self, node: ast.expr) -> indexing.Subscript:
        """What stands between square brackets, where slices and `...` are allowed too."""

        def item(part: ast.expr) -> indexing.Item:
            if isinstance(part, ast.Slice):
                bounds = part.lower, part.upper, part.step
                return slice(*(NONE if each is None else self.value(each) for each in bounds))
            return ... if isinstance(part, ast.Constant) and part.value is ... else self.value(part)

        return tuple(map(item, node.elts)) if isinstance(node, ast.Tuple) else item(node)

    def inner_function(self, node: FunctionNode) -> Static:
        defaults = tuple(
            (name, map_leaves(self.value(default), self.builder.snapshot))
            for name, default in scopes.default_nodes(node).items()
        )
        return Static(InnerFunction(node, defaults))

    def _value(self, node: ast.expr) -> Value:
        path = scopes.dotted_path(node)
        if path and path[0] not in self.local_names and ".".join(path) in self.definition.constants:
            return self.captured(".".join(path))
        match node:
            case ast.Constant(bool() | int() | float() | complex() as constant):
                return literal(constant)
            case ast.Constant(None | str() as constant):
                return Static(constant)
            case ast.Constant():
                raise Refusal(f"the constant `{ast.unparse(node)}` is not supported in a kernel")
            case ast.Name():
                return self._variable(node)
            case ast.Tuple(items):
                return _checked_tuple(tuple(self._items(items)), len(items))
            case ast.Attribute(base, name):
                return attributes.read(self.builder, self.value(base), name, node.lineno)
            case ast.Subscript(base, subscript):
                operands = self.value(base), self.subscript(subscript)
                return indexing.item(self.builder, *operands, node.lineno)
            case ast.BinOp(left, op, right):
                return self.binary(op, self.value(left), self.value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return operators.logical_not(self.condition(operand))
            case ast.UnaryOp(op, operand):
                return operators.arithmetic(_UNARY_OPERATORS[type(op)], self.value(operand))
            case ast.BoolOp(op, operands_):
                return self._short_circuit_value(op, operands_)
            case ast.Compare(left, ops, comparators):
                return self._comparison(self.value(left), ops, comparators)
            case ast.IfExp(test, if_true, if_false):
                return self._choose(
                    self.condition(test), lambda: self.value(if_true), lambda: self.value(if_false)
                )
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return self.inner_function(node)
        raise unsupported(node)

    def binary(self, op: ast.operator, left: Value, right: Value) -> Value:
        if type(op) not in BINARY_OPERATORS:
            raise unsupported(op)
        if isinstance(op, ast.Add) and _is_sequence(left) and _is_sequence(right):
            return _checked_tuple((*left, *right), 0)
        return operators.arithmetic(BINARY_OPERATORS[type(op)], left, right)

    def _items(self, nodes: list[ast.expr]) -> list[Value]:
        """The items of a tuple or the arguments of a call, where `*` unpacks a tuple."""
        items: list[Value] = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                items.append(self.value(node))
            elif _is_sequence(starred := self.value(node.value)):
                items += starred
            else:
                raise Refusal(f"`*` unpacks a tuple, not {describe(starred)}")
        return items

    def _variable(self, node: ast.Name) -> Value:
        value = self.builder.environment.get(node.id)
        if isinstance(value, Conflict):
            raise Refusal(f"`{node.id}` has no one type here: it may be {value.reason}")
        if value is not None:
            return value
        if not self.builder.may_follow_an_iteration():
            raise self.unassigned(node)
        self.early_reads.append(node)
        return literal(0)

    def _choose(
        self, condition: ir.Expr, if_true: Callable[[], Value], if_false: Callable[[], Value]
    ) -> Value:
        """Lowers a conditional expression, so that no part of the untaken arm is evaluated."""
        if isinstance(condition, ir.Const):
            return if_true() if condition.value else if_false()
        branch = ir.If(condition, [], [])
        with self.builder.into(branch.if_true):
            first = if_true()
        with self.builder.into(branch.if_false):
            second = if_false()
        if is_number(first) and is_number(second):
            choice = operators.select(condition, first, second)
            if not branch.if_true and not branch.if_false:
                return choice
            assert isinstance(choice, ir.Select)
            result = self.builder.temporary(choice.type)
            branch.if_true.append(ir.Assign(result, choice.if_true))
            branch.if_false.append(ir.Assign(result, choice.if_false))
            self.builder.emit(branch)
            return result
        return self.builder.choose(branch, first, second)

    def _short_circuit_value(self, op: ast.boolop, operands: list[ast.expr]) -> Value:
        """Lowers `and` or `or` used as a value. The result is one of the operands."""
        if len(operands) == 1:
            return self.value(operands[0])
        first = self.builder.reusable(number(self.value(operands[0])))
        sides = [lambda: self._short_circuit_value(op, operands[1:]), lambda: first]
        return self._choose(operators.truth(first), *sides[:: 1 if isinstance(op, ast.And) else -1])

    def _short_circuit_condition(self, op: ast.boolop, operands: list[ast.expr]) -> ir.Expr:
        """Lowers `and` or `or` where only the truth of the result matters."""
        first = self.condition(operands[0])
        if len(operands) == 1:
            return first
        is_and = isinstance(op, ast.And)
        sides = [
            lambda: self._short_circuit_condition(op, operands[1:]),
            lambda: ir.Const(BOOL, not is_and),
        ]
        return number(self._choose(first, *sides[:: 1 if is_and else -1]))

    def _comparison(self, left: Value, ops: list[ast.cmpop], nodes: list[ast.expr]) -> Value:
        op, right = ops[0], self.value(nodes[0])
        if len(ops) > 1:
            right = map_leaves(right, self.builder.reusable)
        result: ir.Expr
        has_enum = is_enum(left) or is_enum(right)
        has_tuples = isinstance(left, tuple) and isinstance(right, tuple)
        if (isinstance(op, ast.Eq | ast.NotEq) and (has_tuples or has_enum)) or (
            isinstance(op, ast.Is | ast.IsNot) and has_enum
        ):
            left, right = (map_leaves(each, self._hoist_if_select) for each in (left, right))
            result = _are_equal(left, right)
            if isinstance(op, ast.NotEq | ast.IsNot):
                result = operators.logical_not(result)
        elif isinstance(op, ast.Is | ast.IsNot):
            if not isinstance(left, Static) and not isinstance(right, Static):
                raise Refusal(
                    "`is` can only compare with None, a type or an `Enum`; use `==` for numbers"
                )
            result = ir.Const(BOOL, (left == right) == isinstance(op, ast.Is))
        elif type(op) not in _COMPARISONS:
            raise unsupported(op)
        elif isinstance(op, ast.Eq | ast.NotEq) and Static is type(left) is type(right):
            result = ir.Const(BOOL, (left == right) == isinstance(op, ast.Eq))
        else:
            if operators.repeats_operand(left, right):
                left, right = (map_leaves(each, self._hoist_if_select) for each in (left, right))
            result = operators.compare(_COMPARISONS[type(op)], left, right)
        if len(ops) == 1:
            return result
        return self._choose(
            result,
            lambda: self._comparison(right, ops[1:], nodes[1:]),
            lambda: ir.Const(BOOL, False),
        )

    def _hoist_if_select(self, operand: ir.Expr) -> ir.Expr:
        """Moves `operand` into a temporary if it contains a `Select`.

        The `Select` may come from a comparison that repeats its own operand. Repeating it again
        would double the size of the expression at every level of nesting.
        """
        has_select = any(isinstance(part, ir.Select) for part in ir.subexpressions(operand))
        return self.builder.snapshot(operand) if has_select else operand

    def _call(self, node: ast.Call) -> Value:
        callee = self.value(node.func)
        values = self._items(node.args)
        named: dict[str, Value] = {}
        for keyword in node.keywords:
            if keyword.arg is None:
                raise Refusal("`**` in a call is not supported in a kernel")
            named[keyword.arg] = self.value(keyword.value)

        match callee:
            case Static(Definition() | InnerFunction() as function):
                return self.call_function(node, function, values, named)
            case Static(Symbol(symbol)) if symbol.startswith("lang."):
                name = symbol.removeprefix("lang.")
                intrinsic = intrinsics.named(name)
                values = bind_arguments(
                    name, intrinsic.parameters, values, named, intrinsic.defaults
                )
                site = intrinsics.Site(self.builder, node.lineno, self.site(node))
                return intrinsic.lower(site, *values)
            case Static(Symbol(symbol)):
                if len(named) == 1 and (symbol, len(values), *named) in _KEYWORDS:
                    values += named.values()
                elif named:
                    raise Refusal(f"{describe(callee)} takes no keyword arguments in a kernel")
                return library.call(self.builder, symbol, values, node.lineno)
            case Static(Method(symbol, operand)) if not values and not named:
                return library.call(self.builder, symbol, [operand], node.lineno)
        raise Refusal(f"{describe(callee)} cannot be called like this")
