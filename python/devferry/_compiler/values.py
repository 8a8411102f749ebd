"""What an expression stands for while it is compiled, and conversions between numbers.

Tuples exist only at compile time: each item is a value of its own.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from . import ir
from .definition import Definition, Symbol
from .scopes import FunctionNode
from .types import INT64, Number, Scalar, Type, literal_type


class Refusal(Exception):
    """Code outside the subset. The node being compiled turns it into a `CompileError`."""


@dataclass(frozen=True)
class InnerFunction:
    """A `def` or `lambda` inside the function being compiled."""

    node: FunctionNode
    defaults: tuple[tuple[str, Value], ...]


@dataclass(frozen=True)
class Conjugate:
    """The bound method `operand.conjugate`."""

    operand: ir.Expr


@dataclass(frozen=True)
class Static:
    """Something that has no form at run time."""

    thing: Symbol | Definition | InnerFunction | Conjugate | str | None


@dataclass(frozen=True)
class Conflict:
    """A variable whose values on different paths have no common type. Reading it is an error."""

    reason: str


Value = ir.Expr | Static | Conflict | tuple["Value", ...]

NONE = Static(None)


def literal(value: Number) -> ir.Const:
    return ir.Const(literal_type(value), value)


def index(value: int) -> ir.Const:
    return ir.Const(INT64, value)


def describe(value: Value) -> str:
    match value:
        case tuple():
            return f"a tuple of {len(value)}"
        case Static(Symbol(name)):
            return f"`{name.partition('.')[2]}`"
        case Static(None):
            return "None"
        case Static(str()):
            return "a string"
        case Static():
            return "a function"
        case Conflict(reason):
            return reason
    return str(value.type)


def leaves(value: Value) -> Iterator[ir.Expr]:
    if isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, ir.Expr):
        yield value


def map_leaves(value: Value, function: Callable[[ir.Expr], ir.Expr]) -> Value:
    if isinstance(value, tuple):
        return tuple(map_leaves(item, function) for item in value)
    return function(value) if isinstance(value, ir.Expr) else value


def number(value: Value) -> ir.Expr:
    if not isinstance(value, ir.Expr) or not isinstance(value.type, Scalar):
        raise Refusal(f"expected a number, not {describe(value)}")
    return value


def integer(value: Value, role: str) -> ir.Expr:
    """`value` as an `int64`. `role` names it in the error."""
    if not (isinstance(value, ir.Expr) and isinstance(value.type, Scalar)) or (
        value.type.kind not in "iu"
    ):
        raise Refusal(f"{role} must be an integer, not {describe(value)}")
    return convert(value, INT64)


def constant_integer(value: Value, role: str) -> int:
    known = integer(value, role)
    if not isinstance(known, ir.Const):
        raise Refusal(f"{role} must be a constant")
    return int(known.value.real)


def strong(value: ir.Expr) -> ir.Expr:
    """A literal as a variable would hold it."""
    return convert(value, value.type.strong) if isinstance(value.type, Scalar) else value


def convert(value: ir.Expr, target: Type) -> ir.Expr:
    """NumPy's cast. An integer literal must fit, and nothing drops an imaginary part."""
    source = value.type
    if source == target and not (isinstance(source, Scalar) and source.weak):
        return value
    if not isinstance(source, Scalar) or not isinstance(target, Scalar):
        return ir.Cast(target, value)
    if source.kind == "c" and target.kind not in "cb":
        raise Refusal(f"cannot convert {source} to {target}; take `.real` or `abs`")
    if isinstance(value, ir.Const) and (folded := _convert_constant(value, target)):
        return folded
    return ir.Cast(target, value)


def _convert_constant(constant: ir.Const, target: Scalar) -> ir.Const | None:
    value = constant.value
    if target.kind in "iu":
        if isinstance(value, float) and not (math.isfinite(value) and target.holds(int(value))):
            return None
        if constant.type.weak and isinstance(value, int) and not target.holds(value):
            raise Refusal(f"the Python integer {value} is out of bounds for {target}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            source = np.array(value, None if constant.type.weak else constant.type.dtype)
            return ir.Const(target, source.astype(target.dtype).item())
        except OverflowError:
            raise Refusal(f"a Python integer is too large for {target}") from None
