"""The table of C helper functions, for the operations that C lacks or defines differently."""

from __future__ import annotations

import math

from .c_complex import ARITHMETIC, FUNCTIONS

# The real constants that a body can name with a `$`.
CONSTANTS = {
    "INF": math.inf,
    "NAN": math.nan,
    "PI": math.pi,
    "LN2": math.log(2),
    "LN10": math.log(10),
}

# The bodies of the helper functions, keyed by operation and by the dtype kinds that they handle.
# The operands are `a` and `b`, of type $T. $U is an unsigned type that C does not promote to `int`,
# and $R is the type of the real part. `@f` stands for the C library's function `f` for $R, and `#f`
# for the helper `f` for $T.
_BODIES = {
    **{(name, "c"): body for name, body in (ARITHMETIC | FUNCTIONS).items()},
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
    # `a` and `b` are the low bits of integers, and the floats `x` and `y` tell their signs.
    ("signed_floor_divide", "u"): """
        $T top = x < 0 ? 0 - a : a, bottom = y < 0 ? 0 - b : b;
        if (b == 0) return 0;
        return (x < 0) == (y < 0) ? top / bottom : 0 - top / bottom - (top % bottom != 0);""",
    ("signed_remainder", "u"): "return b == 0 ? 0 : a - #signed_floor_divide(a, b, x, y) * b;",
    ("power", "iu"): """
        if (b < 1) return ($T)(b == 0 || a == 1 ? 1 : a == ($T)-1 ? (b & 1 ? -1 : 1) : 0);
        $U result = 1, base = ($U)a;
        for ($U rest = ($U)b; rest != 0; rest >>= 1, base *= base) {
          if (rest & 1) result *= base;
        }
        return ($T)result;""",
    ("power", "f"): "return @pow(a, b);",
    ("square", "iu"): "return ($T)(($U)a * ($U)a);",
    ("square", "f"): "return a * a;",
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
    ("isnan", "f"): "return a != a;",
    ("isinf", "f"): "return @fabs(a) == $INF;",
    ("isfinite", "f"): "return @fabs(a) < $INF;",
    ("ldexp", "f"): "return @ldexp(a, (int)(b < -4096 ? -4096 : b > 4096 ? 4096 : b));",
    ("exponent", "f"): "return a != 0 && #isfinite(a) ? @ilogb(a) + 1 : 0;",
    ("fmin", "f"): "return a < b || b != b ? a : b;",
    ("fmax", "f"): "return a > b || b != b ? a : b;",
    # NumPy's method, except that an overflow on the way does not spoil the result.
    ("round", "f"): """
        dv_f64 power = 1;
        for (dv_i64 i = 0; i < 400 && (i < b || -i > b); ++i) power *= 10;
        $T scale = ($T)power, scaled = b < 0 ? a / scale : a * scale;
        if (!#isfinite(scaled)) return a;
        if (b >= 0) return @rint(scaled) / scale;
        return #isfinite(scale) ? @rint(scaled) * scale : @copysign(($T)0, a);""",
    ("round", "iu"): """
        if (b >= 0) return a;
        if (b < -19) return 0;
        dv_u64 scale = 1, size = a < 1 && a != 0 ? 0 - (dv_u64)a : (dv_u64)a;
        for (dv_i64 i = b; i < 0; ++i) scale *= 10;
        dv_u64 count = size / scale, rest = size % scale;
        count += rest > scale / 2 || (rest == scale / 2 && (count & 1));
        return ($T)(size == (dv_u64)a ? count * scale : 0 - count * scale);""",
    ("unsigned", "iu"): "return (dv_u64)a << (64 - $BITS) >> (64 - $BITS);",
    ("popc", "iu"): "return DV_POPCOUNT(#unsigned(a));",
    ("clz", "iu"): "return DV_LEADING_ZEROS(#unsigned(a)) - (64 - $BITS);",
    ("ffs", "iu"): "return 64 - DV_LEADING_ZEROS((dv_u64)a & (0 - (dv_u64)a));",
    ("brev", "iu"): """
        dv_u64 x = (dv_u64)a;
        x = (x & 0x5555555555555555UL) << 1 | (x >> 1 & 0x5555555555555555UL);
        x = (x & 0x3333333333333333UL) << 2 | (x >> 2 & 0x3333333333333333UL);
        x = (x & 0x0f0f0f0f0f0f0f0fUL) << 4 | (x >> 4 & 0x0f0f0f0f0f0f0f0fUL);
        x = (x & 0x00ff00ff00ff00ffUL) << 8 | (x >> 8 & 0x00ff00ff00ff00ffUL);
        x = (x & 0x0000ffff0000ffffUL) << 16 | (x >> 16 & 0x0000ffff0000ffffUL);
        return ($T)((x << 32 | x >> 32) >> (64 - $BITS));""",
    # GCC turns a conversion to an integer and back into `trunc`, which would make -0.5 into -0.0.
    ("zero_if_small", "f"): "return @fabs(a) < 1 ? 0 : a;",
    # A value out of range gives the lowest integer, as NumPy does on x86-64.
    ("to_i32", "f"): """
        return @fabs(a) < ($T)2147483648.0f ? (dv_i32)#zero_if_small(a) : -2147483647 - 1;""",
    ("to_i64", "f"): """
        dv_u64 limit = (dv_u64)1 << 63;
        return @fabs(a) < ($T)limit ? (dv_i64)#zero_if_small(a) : (dv_i64)limit;""",
    ("to_u64", "f"): """
        return a >= 1 && a < 2 * ($T)((dv_u64)1 << 63) ? (dv_u64)a : (dv_u64)#to_i64(a);""",
}

# The result type and parameters of each helper whose prototype is not `$T f($T a, $T b)`.
_PROTOTYPES = {
    **dict.fromkeys((*FUNCTIONS, "brev"), ("$T", "$T a")),
    **dict.fromkeys(("popc", "clz", "ffs", "exponent"), ("dv_i64", "$T a")),
    **dict.fromkeys(("square", "negative", "conjugate", "zero_if_small"), ("$T", "$T a")),
    **dict.fromkeys(("isnan", "isinf", "isfinite", "is_large", "truth"), ("dv_bool", "$T a")),
    **dict.fromkeys(("equal", "not_equal"), ("dv_bool", "$T a, $T b")),
    **{f"to_{code}": (f"dv_{code}", "$T a") for code in ("c64", "c128", "i32", "i64", "u64")},
    **dict.fromkeys(("absolute", "phase", "log_of_double"), ("$R", "$T a")),
    **dict.fromkeys(("ldexp", "round"), ("$T", "$T a, dv_i64 b")),
    **dict.fromkeys(
        ("signed_floor_divide", "signed_remainder"), ("$T", "$T a, $T b, dv_f64 x, dv_f64 y")
    ),
    "unsigned": ("dv_u64", "$T a"),
    "complex": ("$T", "$R a, $R b"),
}


def body(name: str, kind: str) -> str | None:
    return _BODIES.get((name, kind)) or (_BODIES.get((name, "iu")) if kind in "iu" else None)


def prototype(name: str) -> tuple[str, str]:
    """The result type and the parameters."""
    return _PROTOTYPES.get(name, ("$T", "$T a, $T b"))
