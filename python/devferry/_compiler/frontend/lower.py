"""Lowers a kernel, and each device function for the argument types that it is called with."""

from __future__ import annotations

import ast
import itertools
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from devferry._errors import CompileError

from .. import ir
from ..definition import Definition, FunctionNode, Symbol, Unusable
from ..signatures import Tree, map_types, spell
from ..types import ArrayType, Record, Scalar, Type, element_type, tuple_like
from ..values import (
    NONE,
    Conflict,
    InnerFunction,
    Refusal,
    Static,
    Value,
    leaves,
    literal,
    map_leaves,
    strong,
)
from . import declared, scopes
from .builder import Builder
from .expressions import bind_arguments
from .statements import RESULT, StatementLowering

# A callee is specialized on its constant integer arguments. In a chain of functions that each call
# the next with two different constants, the number of versions doubles at each level. If one call
# site needs more than `_MAX_VERSIONS`, the kernel is lowered again. This time, a call site that
# already has `_FEW_VERSIONS` passes further integers at run time.
_MAX_VERSIONS = 1024
_FEW_VERSIONS = 4


class _TooManyVersions(Exception):
    """A call site needs more than `_MAX_VERSIONS` versions. `args[0]` is its `ast.Call`."""


@dataclass
class _Instance:
    function: ir.Function
    result: Value


def lower_kernel(definition: Definition, parameters: tuple[Tree, ...]) -> ir.Function:
    """Builds the kernel's IR. Raises `CompileError` for code outside the supported subset."""
    names = scopes.parameter_names(definition.tree)
    if len(names) != len(parameters):
        raise TypeError(f"{definition.name} takes {len(names)} arguments, not {len(parameters)}")
    positions = itertools.count()

    def placeholder(type_: Type) -> ir.Var:
        own = frozenset([next(positions)])
        return ir.Var(replace(type_, parameters=own) if isinstance(type_, ArrayType) else type_, "")

    arguments = dict(zip(names, map_types(parameters, placeholder, NONE), strict=True))
    root = definition, definition.tree, arguments, "kernel"
    try:
        return _Program(always_specialize=True).instance(*root).function
    except _TooManyVersions as excess:
        reason = f"`{ast.unparse(excess.args[0])}` needs over {_MAX_VERSIONS} compiled versions"
    try:
        return _Program(always_specialize=False).instance(*root).function
    except _TooManyVersions:
        raise Refusal(f"{reason}; call it with fewer combinations of types") from None
    except CompileError as error:
        raise CompileError(f"{error}\n  with integers passed at run time, as {reason}") from None


class _Program:
    def __init__(self, *, always_specialize: bool) -> None:
        self._always_specialize = always_specialize
        self._versions: dict[ast.Call, set[object]] = {}
        self._instances: dict[object, _Instance | None] = {}
        self._names: dict[object, str] = {}
        self._tables: dict[int, ir.Storage] = {}
        self._numbers = itertools.count()

    def name_for(self, key: object, prefix: str) -> str:
        if key not in self._names:
            self._names[key] = f"{prefix}{next(self._numbers)}"
        return self._names[key]

    def patterns(self, call: ast.Call, arguments: dict[str, Value]) -> dict[str, Value]:
        """Returns the arguments that select a version of the callee.

        A constant that the callee is specialized on is kept. Any other expression is replaced by a
        placeholder that has only its type.
        """
        versions = self._versions.setdefault(call, set())
        patterns = {name: map_leaves(value, _pattern) for name, value in arguments.items()}
        is_full = not self._always_specialize and len(versions) >= _FEW_VERSIONS
        if is_full and tuple(patterns.items()) not in versions:
            patterns = {name: map_leaves(value, _placeholder) for name, value in arguments.items()}
        versions.add(tuple(patterns.items()))
        if len(versions) > _MAX_VERSIONS:
            raise _TooManyVersions(call)
        return patterns

    def instance(
        self,
        definition: Definition,
        node: FunctionNode,
        arguments: dict[str, Value],
        result: Tree | str,
    ) -> _Instance:
        key = (definition, node, tuple(arguments.items()), result)
        if key not in self._instances:
            self._instances[key] = None
            label = re.sub(r"[^A-Za-z0-9]+", "_", getattr(node, "name", "lambda")).strip("_")
            function = ir.Function(f"{self.name_for(key, 'f')}_{label}")
            lowering = _FunctionLowering(self, definition, node, function, set(arguments))
            self._instances[key] = _Instance(function, lowering.run(arguments, result))
        if (instance := self._instances[key]) is None:
            raise Refusal("a function cannot call itself: kernels have no recursion")
        return instance

    def constant(self, value: object) -> Value:
        match value:
            case np.ndarray():
                if id(value) not in self._tables:
                    self._tables[id(value)] = _table(value, self.name_for(id(value), "table"))
                return self._tables[id(value)]
            case np.generic():
                return ir.Const(Scalar(value.dtype.name), value.item())
            case bool() | int() | float() | complex():
                return literal(value)
            case tuple():
                return tuple_like(value, [self.constant(item) for item in value])
            case Unusable(reason):
                raise Refusal(reason)
        assert value is None or isinstance(value, Symbol | Definition | str)
        return Static(value)


class _FunctionLowering(StatementLowering):
    def __init__(
        self,
        program: _Program,
        definition: Definition,
        node: FunctionNode,
        function: ir.Function,
        arguments: set[str],
    ) -> None:
        super().__init__(definition, scopes.local_names(node) | arguments, Builder(function))
        self._program = program
        self._node = node
        self._function = function

    def run(self, arguments: dict[str, Value], result: Tree | str) -> Value:
        """Lowers the body, and returns the function's result in terms of `function.results`."""
        builder, node = self.builder, self._node
        self.declared_result = result
        with self.at(node):
            if node.args.vararg or node.args.kwarg or node.args.kwonlyargs:
                raise Refusal("`*args`, `**kwargs` and keyword-only parameters are not supported")
            for name, value in arguments.items():
                builder.bind(name, map_leaves(value, self._parameter))
            self.block(scopes.body_of(node))
            if builder.reachable:
                if not isinstance(result, str | None):
                    raise Refusal(
                        f"it may end without returning the {spell(result)} that it declares"
                    )
                self.lower_return(NONE)
            if self.early_reads:
                raise self.unassigned(self.early_reads[0])
            builder.join(builder.returns)
            value = builder.environment.get(RESULT, NONE)
            if isinstance(value, Conflict):
                raise Refusal(f"its result has no one type: it may be {value.reason}")
            if _is_inner_function(value):
                raise Refusal("a function cannot return an inner function")
            for leaf in leaves(value):
                if isinstance(leaf.type, ArrayType) and leaf.type.space == "local":
                    raise Refusal("a function cannot return a local array")
        self._function.results = [leaf for leaf in leaves(value) if isinstance(leaf, ir.Var)]
        return value

    def captured(self, name: str) -> Value:
        return self._program.constant(self.definition.constants[name])

    def site(self, node: ast.AST) -> str:
        return self._program.name_for((self.definition, node), "array")

    def call_function(
        self,
        call: ast.Call,
        callee: Definition | InnerFunction,
        values: list[Value],
        named: dict[str, Value],
    ) -> Value:
        if any(map(_is_inner_function, [*values, *named.values()])):
            raise Refusal("an inner function cannot be an argument; use a device function")
        result: Tree | str = None
        if isinstance(callee, Definition):
            definition, node = callee, callee.tree
            names = scopes.parameter_names(node)
            defaults = {
                name: self._program.constant(callee.constants[f"{name}="])
                for name in names[len(values) :]
                if name not in named and f"{name}=" in callee.constants
            }
            values = bind_arguments(callee.name, names, values, named, defaults)
            if callee.signatures:
                values, result = declared.apply_signature(callee, values)
            arguments = dict(zip(names, values, strict=True))
        else:
            definition, node = self.definition, callee.node
            names = scopes.parameter_names(node)
            label = getattr(node, "name", "lambda")
            values = bind_arguments(label, names, values, named, dict(callee.defaults))
            arguments = dict(zip(names, values, strict=True)) | self._closure_arguments(callee)
        return self._call_instance(call, definition, node, arguments, result)

    def _closure_arguments(self, callee: InnerFunction) -> dict[str, Value]:
        """The enclosing variables that an inner function reads. They become extra arguments."""
        enclosed: dict[str, Value] = {}
        pending = [callee]
        while pending:
            for name, *_ in scopes.free_paths(pending.pop().node):
                if name in enclosed or name not in self.local_names:
                    continue
                if name not in self.builder.environment:
                    raise Refusal(f"the function reads `{name}`, which is not assigned yet")
                value = enclosed[name] = self.builder.environment[name]
                if isinstance(value, Static) and isinstance(value.thing, InnerFunction):
                    pending.append(value.thing)
        if hidden := sorted(enclosed.keys() & scopes.local_names(callee.node)):
            raise Refusal(f"`{hidden[0]}` hides a variable that another inner function reads")
        return enclosed

    def _call_instance(
        self,
        call: ast.Call,
        definition: Definition,
        node: FunctionNode,
        arguments: dict[str, Value],
        result: Tree | str,
    ) -> Value:
        arguments = {name: map_leaves(value, strong) for name, value in arguments.items()}
        patterns = self._program.patterns(call, arguments)
        try:
            instance = self._program.instance(definition, node, patterns, result)
        except CompileError as error:
            raise CompileError(f"{error}\n  called from {self.definition.name}") from None
        targets = {var: self.builder.temporary(var.type) for var in instance.function.results}
        pairs = zip(*(leaves(tuple(each.values())) for each in (arguments, patterns)), strict=True)
        passed = [leaf for leaf, pattern in pairs if not _is_specialized(pattern)]
        self.builder.emit(ir.Call(tuple(targets.values()), instance.function, tuple(passed)))
        return map_leaves(
            instance.result, lambda leaf: targets[leaf] if isinstance(leaf, ir.Var) else leaf
        )

    def _parameter(self, pattern: ir.Expr) -> ir.Expr:
        if _is_specialized(pattern):
            return pattern
        parameter = self.builder.temporary(pattern.type, "argument")
        self._function.parameters.append(parameter)
        return parameter


def _table(array: np.ndarray[Any, Any], name: str) -> ir.Storage:
    element = element_type(array.dtype)
    assert element is not None
    word = element.word if isinstance(element, Record) else element
    words = np.frombuffer(array.tobytes(), word.dtype).tolist()
    contents = tuple(ir.Const(word, each) for each in words)
    return ir.Storage(ArrayType(element, array.ndim, "C", "constant"), name, array.shape, contents)


def _is_inner_function(value: Value) -> bool:
    """Whether `value` is or contains an inner function.

    An inner function looks up its enclosing variables by name, so it must not escape their scope.
    """
    if isinstance(value, tuple):
        return any(map(_is_inner_function, value))
    return isinstance(value, Static) and isinstance(value.thing, InnerFunction)


def _is_specialized(argument: ir.Expr) -> bool:
    """Whether the callee is specialized on `argument`.

    It is specialized on constant integers, so that it can use them as the size of an array.
    """
    return isinstance(argument, ir.Const) and argument.type.kind in "biu"


def _pattern(argument: ir.Expr) -> ir.Expr:
    return argument if _is_specialized(argument) else _placeholder(argument)


def _placeholder(argument: ir.Expr) -> ir.Expr:
    return ir.Var(argument.type, "")
