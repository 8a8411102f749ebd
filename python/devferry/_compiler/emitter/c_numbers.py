"""Generates C for NumPy's arithmetic.

No operation traps or has undefined behaviour, whatever its operands. Where C's own operator differs
from NumPy's, a helper function is defined on first use.
"""

from __future__ import annotations

import math
import re
import textwrap
from string import Template

import numpy as np

from .. import ir
from ..types import FLOAT32, FLOAT64, INT64, Number, Scalar
from . import c_helpers

_COMPARISONS = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*"}
_BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_BOOLEAN = {**_BITWISE, "add": "|", "maximum": "|", "multiply": "&", "minimum": "&"}


def c_type(type_: Scalar) -> str:
    return f"dv_{type_.code}"


def initializer(type_: Scalar, value: Number) -> str:
    """Returns `value` as a C constant expression."""
    if type_.kind == "c":
        parts = (initializer(type_.component, part) for part in (value.real, value.imag))
        return f"{{{', '.join(parts)}}}"
    if type_.is_half:
        return f"(({c_type(type_)}){np.array(value, type_.dtype).view(np.uint16).item():#x})"
    if type_.kind == "f":
        return _float_literal(type_, float(value.real))
    integer = int(value.real)
    if abs(integer) < 2**31:
        return f"(({c_type(type_)}){integer})"
    return f"(({c_type(type_)}){integer % 2**64:#x}UL)"


def _float_literal(type_: Scalar, value: float) -> str:
    if not math.isfinite(value):
        sign = "-" if value < 0 else ""
        return f"({sign}({c_type(type_)}){'DV_NAN' if math.isnan(value) else 'DV_INFINITY'})"
    # Print enough digits for the literal to parse back to exactly the same value.
    text = f"{np.float32(value):.9e}f" if type_.strong == FLOAT32 else repr(value)
    return f"({text})" if text.startswith("-") else text


def _unsigned(type_: Scalar) -> str:
    return "dv_u64" if type_.bits == 64 else "dv_u32"


def in_float32(operation: ir.Operation) -> ir.Expr | None:
    """Rewrites an operation on 16-bit floats, which C holds as bits, as NumPy computes it.

    Returns `None` for any other operation.
    """
    if not ir.scalar_type(operation.operands[0]).is_half:
        return None
    operands = (ir.Cast(FLOAT32, o) if ir.scalar_type(o).is_half else o for o in operation.operands)
    result = FLOAT32 if operation.type.is_half else operation.type
    return ir.Cast(operation.type, ir.Operation(result, operation.name, tuple(operands)))


class NumberSpelling:
    """Generates C expressions for operations, and collects the helper functions that they need."""

    def __init__(self) -> None:
        self.helpers: dict[str, str] = {}

    def constant(self, type_: Scalar, value: Number) -> str:
        text = initializer(type_, value)
        return f"{self._helper('complex', type_)}({text[1:-1]})" if type_.kind == "c" else text

    def cast(self, target: Scalar, source: Scalar, operand: str) -> str:
        if target.name == source.name:
            return operand
        if source.is_half:
            return self.cast(target, FLOAT32, f"dv_f32_from_{source.code}({operand})")
        if target.is_half:
            # Go through a type that holds the value exactly, so that it is rounded only once.
            wide = (
                FLOAT32 if source.bits < 32 else INT64 if source.code in ("i32", "u32") else source
            )
            return f"dv_{target.code}_from_{wide.code}({self.cast(wide, source, operand)})"
        if source.kind == "c":
            name = "truth" if target.kind == "b" else f"to_{target.code}"
            return f"{self._helper(name, source)}({operand})"
        if target.kind == "b":
            return f"({operand} != 0)"
        if target.kind == "c":
            real = self.cast(target.component, source, operand)
            return f"{self._helper('complex', target)}({real}, 0)"
        if source.kind == "f" and target.kind in "iu":
            code = {"u64": "u64", "i64": "i64", "u32": "i64"}.get(target.code, "i32")
            operand = f"{self._helper(f'to_{code}', source)}({operand})"
        return f"(({c_type(target)}){operand})"

    def operation(self, name: str, type_: Scalar, operands: list[str]) -> str:
        """Returns C for an operation. `type_` is the first operand's type.

        For "complex", `type_` is the type of the result instead.
        """
        kind, a, b = type_.kind, operands[0], operands[-1]
        if name in ("positive", "with_bits") or (name == "absolute" and kind == "b"):
            return a
        if name == "in_range":
            return f"DV_IN_RANGE({a}, {b})"
        if name in ("real", "imag"):
            return f"{a}.{name}"
        if c_helpers.body(name, kind) is not None:
            return f"{self._helper(name, type_)}({', '.join(operands)})"
        if name in _COMPARISONS:
            return f"({a} {_COMPARISONS[name]} {b})"
        if kind == "b":
            return f"(!{a})" if name == "invert" else f"({a} {_BOOLEAN[name]} {b})"
        if kind == "f":
            if name in (*_WRAPPING, "divide"):
                return f"({a} {_WRAPPING.get(name, '/')} {b})"
            if name == "negative":
                return f"(-{a})"
            return f"DV_MATH{type_.bits}({name})({', '.join(operands)})"
        own, unsigned = c_type(type_), _unsigned(type_)
        if name == "negative":
            return f"(({own})(0 - ({unsigned}){a}))"
        if name == "invert":
            return f"(({own})~{a})"
        if name in _BITWISE:
            return f"(({own})({a} {_BITWISE[name]} {b}))"
        return f"(({own})(({unsigned}){a} {_WRAPPING[name]} ({unsigned}){b}))"

    def _helper(self, name: str, type_: Scalar) -> str:
        function = f"dv_{name}_{type_.code}"
        if function not in self.helpers:
            real = type_.component
            result, parameters = c_helpers.prototype(name)
            body = textwrap.dedent(c_helpers.body(name, type_.kind) or "").strip()
            body = textwrap.indent(body, "  ")
            body = re.sub(r"@(\w+)", rf"DV_MATH{real.bits}(\1)", body)
            body = re.sub(r"#(\w+)", lambda match: self._helper(match[1], type_), body)
            floating = real if real.kind == "f" else FLOAT64
            self.helpers[function] = Template(
                f"DV_FUNCTION {result} {function}({parameters}) {{\n{body}\n}}\n"
            ).substitute(
                T=c_type(type_),
                U=_unsigned(type_),
                R=c_type(real),
                BITS=type_.bits,
                **{key: _float_literal(floating, x) for key, x in c_helpers.CONSTANTS.items()},
            )
        return function
