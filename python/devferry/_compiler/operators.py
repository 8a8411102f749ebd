"""Type inference and constant folding for operators, following NumPy's rules."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from . import ir
from .types import BOOL, FLOAT64, INT64, UINT64, Scalar, mixes_signs, promote
from .values import (
    Refusal,
    Value,
    convert,
    describe,
    is_number,
    literal,
    number,
    type_conflict,
    unify_scalars,
)

# Maps NumPy's name for an operator to the Python function, the spelling in error messages, and the
# dtype kinds that the operator supports.
_OPERATORS: dict[str, tuple[Callable[..., Any], str, str]] = {
    "add": (operator.add, "+", "biufc"),
    "subtract": (operator.sub, "-", "iufc"),
    "multiply": (operator.mul, "*", "biufc"),
    "divide": (operator.truediv, "/", "fc"),
    "floor_divide": (operator.floordiv, "//", "iuf"),
    "remainder": (operator.mod, "%", "iuf"),
    "power": (operator.pow, "**", "iufc"),
    "left_shift": (operator.lshift, "<<", "iu"),
    "right_shift": (operator.rshift, ">>", "iu"),
    "bitwise_and": (operator.and_, "&", "biu"),
    "bitwise_or": (operator.or_, "|", "biu"),
    "bitwise_xor": (operator.xor, "^", "biu"),
    "minimum": (min, "min", "biuf"),
    "maximum": (max, "max", "biuf"),
    "negative": (operator.neg, "-", "iufc"),
    "positive": (operator.pos, "+", "iufc"),
    "invert": (operator.invert, "~", "biu"),
    "absolute": (abs, "abs", "biufc"),
    "equal": (operator.eq, "==", "biufc"),
    "not_equal": (operator.ne, "!=", "biufc"),
    "less": (operator.lt, "<", "biuf"),
    "less_equal": (operator.le, "<=", "biuf"),
    "greater": (operator.gt, ">", "biuf"),
    "greater_equal": (operator.ge, ">=", "biuf"),
}

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

# NumPy has no boolean loop for these operators, and uses its smallest integer loop instead.
_BOOL_AS_INT8 = ("floor_divide", "remainder", "power", "left_shift", "right_shift")

# Limits on constant folding. Python would spend unbounded time and memory on a larger exponent or
# shift count, or on a power with more bits.
_MAX_FOLDED_EXPONENT = 2048
_MAX_FOLDED_BITS = 2**23


def common_type(operands: list[ir.Expr]) -> Scalar:
    return promote(*map(ir.scalar_type, operands))


def choice_type(options: list[ir.Expr]) -> Scalar:
    """Returns the type of an expression that evaluates to one of `options`."""
    if (common := unify_scalars(options)) is None:
        raise Refusal(f"the expression has no one type: it may be {type_conflict(options).reason}")
    return common


def arithmetic(name: str, *values: Value) -> ir.Expr:
    """Builds a unary or binary operation other than a comparison."""
    operands = _numbers(name, values)
    if folded := _fold_literals(name, operands):
        return folded
    if _OPERATORS[name][2] in ("iu", "biu") and mixes_signs(*map(ir.scalar_type, operands)):
        # NumPy has no such loop. Numba's gives `int64`, unless it shifts an unsigned number.
        is_unsigned = name.endswith("_shift") and ir.scalar_type(operands[0]).kind == "u"
        wide = UINT64 if is_unsigned else INT64
        operands = [convert(operand, wide) for operand in operands]
    common = common_type(operands)
    if name == "divide" and common.kind in "biu":
        common = Scalar(FLOAT64.name, common.weak)
    elif name in _BOOL_AS_INT8 and common.kind == "b":
        common = Scalar("int8")
    _check_kind(name, common, operands)
    is_mixed = name != "divide" and mixes_signs(*map(ir.scalar_type, operands))
    operands = [convert(operand, common) for operand in operands]
    if name == "power" and isinstance(exponent := operands[1], ir.Const):
        if common.kind == "i" and exponent.value.real < 0:
            raise Refusal("integers to negative integer powers are not allowed")
        if exponent.value == 2:
            return _operation(common, "square", operands[:1])
    result = _operation(common.component if name == "absolute" else common, name, operands)
    if is_mixed and isinstance(result, ir.Operation):
        return dataclasses.replace(result, mixes_signs=True)
    return result


def apply(name: str, *values: Value) -> ir.Expr:
    """Builds any operation, by NumPy's name for it."""
    return compare(name, *values) if name in _COMPARISONS else arithmetic(name, *values)


def compare(name: str, *values: Value) -> ir.Expr:
    left, right = operands = _numbers(name, values)
    if folded := _fold_literals(name, operands):
        return folded
    types = [ir.scalar_type(operand) for operand in operands]
    common = promote(*types).strong
    _check_kind(name, common, operands)
    if all(t.kind in "biu" for t in types):
        # Integers compare by their exact values, even where no type can hold both operands.
        for side, operand in enumerate(operands):
            if isinstance(operand, ir.Const) and operand.type.weak and common.kind != "b":
                if not common.holds(int(operand.value.real)):
                    pair = (operand.value, 0) if side == 0 else (0, operand.value)
                    return ir.Const(BOOL, _OPERATORS[name][0](*pair))
            elif types[side].weak:
                operands[side] = convert(operand, types[side].strong)
                return compare(name, *operands)
        if common.kind == "f":
            return _compare_mixed_signs(name, left, right)
    return _operation(BOOL, name, [convert(left, common), convert(right, common)])


def repeats_operand(left: Value, right: Value) -> bool:
    """Whether the IR for comparing `left` with `right` may contain one of them twice."""
    types = [each.type for each in (left, right) if isinstance(each, ir.Expr)]
    numbers = [each.strong for each in types if isinstance(each, Scalar)]
    return len(numbers) == 2 and mixes_signs(*numbers)


def truth(value: Value) -> ir.Expr:
    if not is_number(value):
        raise Refusal(f"{describe(value)} has no truth value")
    return convert(value, BOOL)


def logical_not(condition: ir.Expr) -> ir.Expr:
    return _operation(BOOL, "invert", [condition])


def select(condition: ir.Expr, if_true: ir.Expr, if_false: ir.Expr) -> ir.Expr:
    common = choice_type([if_true, if_false])
    if_true, if_false = convert(if_true, common), convert(if_false, common)
    if isinstance(condition, ir.Const):
        return if_true if condition.value else if_false
    return ir.Select(common, condition, if_true, if_false)


def _compare_mixed_signs(name: str, left: ir.Expr, right: ir.Expr) -> ir.Expr:
    left_is_signed = ir.scalar_type(left).kind == "i"
    signed = convert(left if left_is_signed else right, INT64)
    if_negative = _OPERATORS[name][0](*((-1, 0) if left_is_signed else (0, -1)))
    otherwise = _operation(BOOL, name, [convert(left, UINT64), convert(right, UINT64)])
    return select(compare("less", signed, literal(0)), ir.Const(BOOL, if_negative), otherwise)


def _numbers(name: str, values: tuple[Value, ...]) -> list[ir.Expr]:
    try:
        return [number(value) for value in values]
    except Refusal:
        operands = " and ".join(map(describe, values))
        raise Refusal(f"`{_OPERATORS[name][1]}` takes numbers, not {operands}") from None


def _check_kind(name: str, common: Scalar, operands: list[ir.Expr]) -> None:
    _, spelling, kinds = _OPERATORS[name]
    if common.kind not in kinds:
        raise Refusal(f"`{spelling}` is not defined for {' and '.join(map(describe, operands))}")


def _fold_literals(name: str, operands: list[ir.Expr]) -> ir.Const | None:
    """Folds an operation whose operands are all literals, with Python's semantics.

    Returns `None` if an operand is not a literal, Python would raise, or the result is too large.
    """
    values = [o.value for o in operands if isinstance(o, ir.Const) and o.type.weak]
    if len(values) < len(operands):
        return None
    if name in ("power", "left_shift") and abs(values[1]) > _MAX_FOLDED_EXPONENT:
        return None
    if name == "power" and isinstance(base := values[0], int):
        if base.bit_length() * values[1].real > _MAX_FOLDED_BITS:
            return None
    elif name == "invert":
        values = [int(value) if isinstance(value, bool) else value for value in values]
    with contextlib.suppress(ArithmeticError, TypeError, ValueError):
        return literal(_OPERATORS[name][0](*values))
    return None


def _operation(result: Scalar, name: str, operands: list[ir.Expr]) -> ir.Expr:
    if not all(isinstance(operand, ir.Const) for operand in operands):
        return ir.Operation(result, name, tuple(operands))
    constants = [np.array(o.value, o.type.dtype) for o in operands if isinstance(o, ir.Const)]
    with np.errstate(all="ignore"):
        return ir.Const(result, getattr(np, name)(*constants).item())
