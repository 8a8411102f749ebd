"""Exact results for arithmetic that mixes `uint64` with a signed integer.

NumPy's rules make `hash % len(table)` a `float64`, which has lost the low bits. It stays one where
it is used as a float. Where it is converted to an integer, it is computed again, modulo 2**64.
"""

from __future__ import annotations

from . import ir
from .types import FLOAT64, UINT64, Scalar

_WRAPPING = ("add", "subtract", "multiply", "negative", "square")
_DIVIDING = ("floor_divide", "remainder")
# A division uses each operand twice, so the code grows with the square of its size.
_MAX_DIVIDED_SIZE = 128


def exact_bits(value: ir.Expr) -> ir.Expr | None:
    """The low 64 bits of `value` as a `uint64`, if it is such a float, and otherwise `None`."""
    if not isinstance(value, ir.Operation) or value.type != FLOAT64:
        return None
    operations = (part for part in ir.subexpressions(value) if isinstance(part, ir.Operation))
    is_mixed = any(each.mixes_signs or each.name == "with_bits" for each in operations)
    return _bits(value) if is_mixed else None


def with_bits(number: ir.Expr, bits: ir.Expr) -> ir.Expr:
    """The float `number`, which remembers its `exact_bits`."""
    return ir.Operation(FLOAT64, "with_bits", (number, bits))


def _bits(value: ir.Expr) -> ir.Expr | None:
    match value:
        case ir.Cast(_, operand) if isinstance(operand.type, Scalar) and operand.type.kind in "biu":
            return ir.Cast(UINT64, operand)
        case ir.Const() if value.integer is not None:
            return ir.Const(UINT64, value.integer % 2**64)
        case ir.Operation(_, "with_bits", (_, bits)):
            return bits
        case ir.Operation(_, name, operands) if name in (*_WRAPPING, *_DIVIDING):
            parts = tuple(filter(None, map(_bits, operands)))
            if len(parts) < len(operands):
                return None
            if name in _WRAPPING:
                return ir.Operation(UINT64, name, parts)
            if sum(1 for _ in ir.subexpressions(value)) < _MAX_DIVIDED_SIZE:
                return ir.Operation(UINT64, f"signed_{name}", (*parts, *operands))
    return None
