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

from ..types import FLOAT32, FLOAT64, Number, Scalar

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

# The bodies of the helper functions, keyed by operation and by the dtype kinds that they handle.
# The operands are `a` and `b`, of type $T. $U is an unsigned type that C does not promote to `int`,
# and $R is the type of the real part. `@f` stands for the C library's function `f` for $R, and `#f`
# for the helper `f` for $T.
_HELPERS = {
    ("floor_divide", "i"): """
        if (b == 0) return 0;
        if (b == -1) return ($T)(0 - ($U)a);
        return ($T)(a / b - (a % b != 0 && (a < 0) != (b < 0)));""",
    ("floor_divide", "u"): "return b == 0 ? ($T)0 : ($T)(a / b);",
    ("floor_divide", "f"): """
        if (b == 0) return a / b;
        $T rest = @fmod(a, b);
        $T quotient = (a - rest) / b;
        if (rest != 0 && (b < 0) != (rest < 0)) quotient -= 1;
        if (quotient == 0) return @copysign(($T)0, a / b);
        $T whole = @floor(quotient);
        return quotient - whole > ($T)0.5f ? whole + 1 : whole;""",
    ("remainder", "i"): """
        if (b == 0 || b == -1) return 0;
        $T rest = ($T)(a % b);
        return rest != 0 && (rest < 0) != (b < 0) ? ($T)(rest + b) : rest;""",
    ("remainder", "u"): "return b == 0 ? ($T)0 : ($T)(a % b);",
    ("remainder", "f"): """
        $T rest = @fmod(a, b);
        if (rest == 0) return @copysign(($T)0, b);
        return (b < 0) != (rest < 0) ? rest + b : rest;""",
    ("power", "iu"): """
        if (b < 1) return ($T)(b == 0 || a == 1 ? 1 : a == ($T)-1 ? (b & 1 ? -1 : 1) : 0);
        $U result = 1, base = ($U)a;
        for ($U rest = ($U)b; rest != 0; rest >>= 1, base *= base) {
          if (rest & 1) result *= base;
        }
        return ($T)result;""",
    ("power", "f"): "return @pow(a, b);",
    ("power", "c"): """
        $T result = #complex(1, 0);
        if (b.real == 0 && b.imag == 0) return result;
        if (a.real == 0 && a.imag == 0) return b.real > 0 ? #complex(0, 0) : #complex($NAN, $NAN);
        if (b.imag == 0 && @fabs(b.real) < 100 && b.real == @floor(b.real)) {
          for (int rest = (int)@fabs(b.real); rest != 0; rest >>= 1, a = #multiply(a, a)) {
            if (rest & 1) result = #multiply(result, a);
          }
          return b.real < 0 ? #divide(#complex(1, 0), result) : result;
        }
        result = #multiply(b, #complex(@log(@hypot(a.real, a.imag)), @atan2(a.imag, a.real)));
        $R size = @exp(result.real);
        return #complex(size * @cos(result.imag), size * @sin(result.imag));""",
    ("square", "iu"): "return ($T)(($U)a * ($U)a);",
    ("square", "f"): "return a * a;",
    ("square", "c"): "return #multiply(a, a);",
    ("left_shift", "iu"): "return (dv_u64)b < $BITS ? ($T)(($U)a << b) : ($T)0;",
    ("right_shift", "i"): "return ($T)(a >> ((dv_u64)b < $BITS ? b : $BITS - 1));",
    ("right_shift", "u"): "return b < $BITS ? ($T)(a >> b) : ($T)0;",
    ("minimum", "iu"): "return a < b ? a : b;",
    ("maximum", "iu"): "return a > b ? a : b;",
    ("minimum", "f"): "return a < b || a != a ? a : b;",
    ("maximum", "f"): "return a > b || a != a ? a : b;",
    ("absolute", "i"): "return a < 0 ? ($T)(0 - ($U)a) : a;",
    ("absolute", "u"): "return a;",
    ("absolute", "f"): "return @fabs(a);",
    ("absolute", "c"): "return @hypot(a.real, a.imag);",
    ("isnan", "f"): "return a != a;",
    ("isinf", "f"): "return @fabs(a) == $INF;",
    ("isfinite", "f"): "return @fabs(a) < $INF;",
    ("ldexp", "f"): "return @ldexp(a, (int)(b < -4096 ? -4096 : b > 4096 ? 4096 : b));",
    ("exponent", "f"): "return a != 0 && #isfinite(a) ? @ilogb(a) + 1 : 0;",
    ("complex", "c"): """
        $T result = {a, b};
        return result;""",
    ("add", "c"): "return #complex(a.real + b.real, a.imag + b.imag);",
    ("subtract", "c"): "return #complex(a.real - b.real, a.imag - b.imag);",
    ("multiply", "c"): """
        return #complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real);""",
    # Smith's method, which does not overflow where the quotient is in range.
    ("divide", "c"): """
        if (@fabs(b.real) >= @fabs(b.imag)) {
          if (b.real == 0) return #complex(a.real / @fabs(b.real), a.imag / @fabs(b.real));
          $R ratio = b.imag / b.real, scale = 1 / (b.real + b.imag * ratio);
          return #complex((a.real + a.imag * ratio) * scale, (a.imag - a.real * ratio) * scale);
        }
        $R ratio = b.real / b.imag, scale = 1 / (b.imag + b.real * ratio);
        return #complex((a.real * ratio + a.imag) * scale, (a.imag * ratio - a.real) * scale);""",
    ("negative", "c"): "return #complex(-a.real, -a.imag);",
    ("conjugate", "c"): "return #complex(a.real, -a.imag);",
    ("equal", "c"): "return a.real == b.real && a.imag == b.imag;",
    ("not_equal", "c"): "return a.real != b.real || a.imag != b.imag;",
    ("truth", "c"): "return a.real != 0 || a.imag != 0;",
    ("to_c64", "c"): """
        dv_c64 result = {(dv_f32)a.real, (dv_f32)a.imag};
        return result;""",
    ("to_c128", "c"): """
        dv_c128 result = {a.real, a.imag};
        return result;""",
    # A value out of range gives the lowest integer, as NumPy does on x86-64.
    ("to_i32", "f"): "return @fabs(a) < ($T)2147483648.0f ? (dv_i32)a : -2147483647 - 1;",
    ("to_i64", "f"): """
        dv_u64 limit = (dv_u64)1 << 63;
        return @fabs(a) < ($T)limit ? (dv_i64)a : (dv_i64)limit;""",
    ("to_u64", "f"): """
        return a >= 0 && a < 2 * ($T)((dv_u64)1 << 63) ? (dv_u64)a : (dv_u64)#to_i64(a);""",
}

# The result type and parameters of each helper whose prototype is not `$T f($T a, $T b)`.
_PROTOTYPES = {
    **dict.fromkeys(("square", "negative", "conjugate"), ("$T", "$T a")),
    **dict.fromkeys(("isnan", "isinf", "isfinite", "truth"), ("dv_bool", "$T a")),
    **dict.fromkeys(("equal", "not_equal"), ("dv_bool", "$T a, $T b")),
    **{f"to_{code}": (f"dv_{code}", "$T a") for code in ("c64", "c128", "i32", "i64", "u64")},
    "absolute": ("$R", "$T a"),
    "ldexp": ("$T", "$T a, dv_i64 b"),
    "exponent": ("dv_i64", "$T a"),
    "complex": ("$T", "$R a, $R b"),
}


def c_type(type_: Scalar) -> str:
    return f"dv_{type_.code}"


def initializer(type_: Scalar, value: Number) -> str:
    """Returns `value` as a C constant expression."""
    if type_.kind == "c":
        parts = (initializer(type_.component, part) for part in (value.real, value.imag))
        return f"{{{', '.join(parts)}}}"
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
        if name == "positive" or (name == "absolute" and kind == "b"):
            return a
        if name == "in_range":
            return f"DV_IN_RANGE({a}, {b})"
        if name in ("real", "imag"):
            return f"{a}.{name}"
        if _body(name, kind) is not None:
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
            result, parameters = _PROTOTYPES.get(name, ("$T", "$T a, $T b"))
            body = textwrap.indent(textwrap.dedent(_body(name, type_.kind) or "").strip(), "  ")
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
                INF=_float_literal(floating, math.inf),
                NAN=_float_literal(floating, math.nan),
            )
        return function


def _body(name: str, kind: str) -> str | None:
    return _HELPERS.get((name, kind)) or (_HELPERS.get((name, "iu")) if kind in "iu" else None)
