"""The compile-time values of expressions, and conversions between number types.

Tuples exist only at compile time: each item is a separate value.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

import numpy as np

from . import ir, mixed_signs
from .definition import Definition, FunctionNode, Symbol
from .types import (
    INT64,
    UINT64,
    ArrayType,
    Named,
    Number,
    Record,
    Scalar,
    Type,
    literal_type,
    mixes_signs,
    promote,
    tuple_like,
)


class Refusal(Exception):
    """Raised for code outside the supported subset of Python.

    The code that catches it adds the source location and raises a `CompileError`.
    """


@dataclass(frozen=True)
class InnerFunction:
    """A `def` or `lambda` inside the function being compiled."""

    node: FunctionNode
    # Excluded from the hash. A default may itself be an inner function, and hashing would visit
    # that function once for each path that leads to it.
    defaults: tuple[tuple[str, Value], ...] = field(hash=False)


@dataclass(frozen=True)
class Method:
    """A bound method of a number, such as `x.conjugate`. `symbol` names it as a function."""

    symbol: str
    operand: ir.Expr


@dataclass(frozen=True)
class Static:
    """A value that exists only at compile time."""

    thing: Symbol | Definition | InnerFunction | Method | str | None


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
        case Named():
            return f"the {value.head}"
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
    if is_record(value):
        return f"the record {ir.array_type(value).element}"
    return str(value.type)


def is_number(value: Value) -> TypeGuard[ir.Expr]:
    return isinstance(value, ir.Expr) and isinstance(value.type, Scalar)


def is_array(value: Value) -> TypeGuard[ir.Expr]:
    """A single record counts as an array."""
    return isinstance(value, ir.Expr) and isinstance(value.type, ArrayType)


def is_record(value: Value) -> bool:
    type_ = getattr(value, "type", None)
    return isinstance(type_, ArrayType) and isinstance(type_.element, Record) and not type_.rank


def leaves(value: Value) -> Iterator[ir.Expr]:
    if isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, ir.Expr):
        yield value


def count_items(value: Value) -> int:
    """Counts the items of a tuple, including the items of nested tuples."""
    return len(value) + sum(map(count_items, value)) if isinstance(value, tuple) else 0


def map_leaves(value: Value, function: Callable[[ir.Expr], ir.Expr]) -> Value:
    if isinstance(value, tuple):
        return tuple_like(value, [map_leaves(item, function) for item in value])
    return function(value) if isinstance(value, ir.Expr) else value


def number(value: Value) -> ir.Expr:
    if not is_number(value):
        raise Refusal(f"expected a number, not {describe(value)}")
    return value


def array(value: Value) -> ir.Expr:
    if not is_array(value):
        raise Refusal(f"expected an array, not {describe(value)}")
    return value


def integer(value: Value, role: str) -> ir.Expr:
    """Converts `value` to `int64`. `role` describes the value in the error message."""
    if not is_number(value) or ir.scalar_type(value).kind not in "iu":
        is_mixed = is_number(value) and mixed_signs.exact_bits(value)
        remedy = ", which uint64 and a signed integer give; cast one" if is_mixed else ""
        raise Refusal(f"{role} must be an integer, not {describe(value)}{remedy}")
    return convert(value, INT64)


def constant_integer(value: Value, role: str) -> int:
    known = integer(value, role)
    if not isinstance(known, ir.Const):
        raise Refusal(f"{role} must be a constant")
    return int(known.value.real)


def strong(value: ir.Expr) -> ir.Expr:
    """Gives a weakly typed value, such as a literal, the strong type that a variable would have."""
    return convert(value, value.type.strong) if isinstance(value.type, Scalar) else value


def fits(value: ir.Expr, target: Scalar) -> bool:
    """False if `value` may be a constant that is out of range for `target`."""
    return all(target.holds(each.value) for each in _arms(value) if isinstance(each, ir.Const))


def unify_scalars(values: Sequence[ir.Expr]) -> Scalar | None:
    """Returns a type that can hold any of `values`, or `None` if integers would not stay exact.

    A literal adopts the type of the other values if it is known to fit, and otherwise keeps its own
    type.
    """
    types = [ir.scalar_type(value) for value in values]
    common = promote(*types)

    def is_within(value: ir.Expr, type_: Scalar) -> bool:
        is_known = all(isinstance(each, ir.Const) for each in _arms(value))
        return fits(value, type_) and (is_known or type_.kind in "fc")

    if not common.weak:
        pairs = zip(values, types, strict=True)
        types = [type_ if is_within(value, common) else type_.strong for value, type_ in pairs]
    if not mixes_signs(*types):
        # Never return a weak `uint64`: combined with another literal, it would promote to float.
        return UINT64 if (common := promote(*types)).strong == UINT64 else common
    signed = [value for value in values if ir.scalar_type(value).kind == "i"]
    return UINT64 if all(is_within(v, UINT64) for v in signed) else None


def type_conflict(values: Iterable[Value]) -> Conflict:
    options = list(dict.fromkeys(map(describe, values)))
    reason = " or ".join(options if options[1:] else [*options, "another"])
    if "uint64" in options and all("int" in each and "[" not in each for each in options):
        reason += "; cast one, as in `np.uint64(0)` or `np.int64(x)`"
    return Conflict(reason)


def _arms(value: ir.Expr) -> Iterator[ir.Expr]:
    """Yields the arms of a possibly nested `Select`, or `value` itself if it is not a `Select`."""
    if isinstance(value, ir.Select):
        yield from _arms(value.if_true)
        yield from _arms(value.if_false)
    else:
        yield value


def convert(value: ir.Expr, target: Type) -> ir.Expr:
    """Casts as NumPy does, but rejects an out-of-range integer literal and complex to real."""
    source = value.type
    if source == target and not (isinstance(source, Scalar) and source.weak):
        return value
    if not isinstance(source, Scalar) or not isinstance(target, Scalar):
        return ir.Cast(target, value)
    if source.kind == "c" and target.kind not in "cb":
        raise Refusal(f"cannot convert {source} to {target}; take `.real` or `abs`")
    if target.kind in "iu" and (bits := mixed_signs.exact_bits(value)):
        return ir.Cast(target, bits)
    if isinstance(value, ir.Const) and (folded := _convert_constant(value, target)):
        return folded
    if isinstance(value, ir.Select) and source.weak:
        sides = convert(value.if_true, target), convert(value.if_false, target)
        return ir.Select(target, value.condition, *sides)
    return ir.Cast(target, value)


def _convert_constant(constant: ir.Const, target: Scalar) -> ir.Const | None:
    value = constant.value
    if target.kind in "iu":
        if isinstance(value, float) and not (math.isfinite(value) and target.holds(int(value))):
            return None
        if constant.type.weak and isinstance(value, int) and not target.holds(value):
            # Python refuses to print a very long integer.
            shown = value if value.bit_length() <= 256 else f"of {value.bit_length()} bits"
            raise Refusal(f"the Python integer {shown} is out of bounds for {target}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            source = np.array(value, None if constant.type.weak else constant.type.dtype)
            integer = value if isinstance(value, int) and target.kind == "f" else None
            return ir.Const(target, source.astype(target.dtype).item(), integer)
        except (OverflowError, TypeError):
            raise Refusal(f"a Python integer is too large for {target}") from None
