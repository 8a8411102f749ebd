"""Applies the declared signatures of device functions."""

from __future__ import annotations

from .. import ir, signatures
from ..definition import Definition
from ..signatures import Tree
from ..types import KIND_ORDER, ArrayType, Scalar, are_alike, promote, tuple_like
from ..values import NONE, Refusal, Value, convert, describe, fits, number


def apply_signature(callee: Definition, values: list[Value]) -> tuple[list[Value], Tree | str]:
    """Converts the arguments for the signature that fits them best, and returns its result too."""
    candidates = [signatures.parse(text) for text in callee.signatures]
    costs = [_conversion_cost(tuple(values), each.parameters) for each in candidates]
    ranked = [(cost, position) for position, cost in enumerate(costs) if cost is not None]
    if not ranked:
        raise Refusal(
            f"`{callee.name}` takes {' or '.join(callee.signatures)}, not "
            f"({', '.join(map(describe, values))})"
        )
    signature = candidates[min(ranked)[1]]
    result = "void function" if signature.result == "void" else signature.result
    return list(map(converted, values, signature.parameters)), result


def converted(value: Value, type_: Tree) -> Value:
    """Converts the numbers in `value` to their declared types."""
    if isinstance(type_, Scalar):
        return convert(number(value), type_)
    if not isinstance(type_, tuple):
        return value
    if not isinstance(value, tuple) or not are_alike(value, type_):
        raise Refusal(f"expected {signatures.spell(type_)}, not {describe(value)}")
    return tuple_like(type_, map(converted, value, type_))


def _conversion_cost(operand: Value, target: Tree) -> int | None:
    """Ranks a conversion: 0 if none is needed, higher if it may be lossy, `None` if not allowed."""
    if isinstance(operand, tuple) and isinstance(target, tuple) and are_alike(operand, target):
        costs = list(map(_conversion_cost, operand, target))
        return None if None in costs else sum(cost or 0 for cost in costs)
    if not isinstance(operand, ir.Expr):
        return 0 if operand == NONE and target is None else None
    source = operand.type
    if isinstance(source, Scalar) and isinstance(target, Scalar):
        if source.strong == target:
            return 0
        if KIND_ORDER[source.kind] > KIND_ORDER[target.kind]:
            return None
        if not fits(operand, target):
            return 10_000
        # Among lossy conversions, prefer the widest target type, which loses least.
        return 1 if promote(source, target) == target else 200 - target.component.bits
    if isinstance(source, ArrayType) and isinstance(target, ArrayType):
        alike = (source.element, source.rank) == (target.element, target.rank)
        return 0 if alike and target.order in ("A", source.order) else None
    return None
