"""The bodies of the C helper functions for complex numbers, in the notation of `c_helpers`.

The functions of `cmath` give C99's results for infinities, NaN and signed zeros, also where Python
would raise. The inverse functions use Kahan's formulas, which are accurate near the branch cuts.
Beyond 1e15 they equal their asymptotes to the last digit, and the formulas could overflow.
"""

ARITHMETIC = {
    "complex": """
        $T result = {a, b};
        return result;""",
    "add": "return #complex(a.real + b.real, a.imag + b.imag);",
    "subtract": "return #complex(a.real - b.real, a.imag - b.imag);",
    "multiply": """
        return #complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real);""",
    # Smith's method, which does not overflow where the quotient is in range.
    "divide": """
        if (@fabs(b.real) >= @fabs(b.imag)) {
          if (b.real == 0) return #complex(a.real / @fabs(b.real), a.imag / @fabs(b.real));
          $R ratio = b.imag / b.real, scale = 1 / (b.real + b.imag * ratio);
          return #complex((a.real + a.imag * ratio) * scale, (a.imag - a.real * ratio) * scale);
        }
        $R ratio = b.real / b.imag, scale = 1 / (b.imag + b.real * ratio);
        return #complex((a.real * ratio + a.imag) * scale, (a.imag * ratio - a.real) * scale);""",
    "negative": "return #complex(-a.real, -a.imag);",
    "conjugate": "return #complex(a.real, -a.imag);",
    "equal": "return a.real == b.real && a.imag == b.imag;",
    "not_equal": "return a.real != b.real || a.imag != b.imag;",
    "truth": "return a.real != 0 || a.imag != 0;",
    "to_c64": """
        dv_c64 result = {(dv_f32)a.real, (dv_f32)a.imag};
        return result;""",
    "to_c128": """
        dv_c128 result = {a.real, a.imag};
        return result;""",
    "power": """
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
    "square": "return #multiply(a, a);",
    "absolute": "return @hypot(a.real, a.imag);",
}

_PARTS = "$R x = a.real, y = a.imag;"
_FUNCTIONS = {
    "isnan": "return x != x || y != y;",
    "isinf": "return @fabs(x) == $INF || @fabs(y) == $INF;",
    "isfinite": "return @fabs(x) < $INF && @fabs(y) < $INF;",
    "is_large": "return @fabs(x) > 1e15f || @fabs(y) > 1e15f;",
    "phase": "return @atan2(y, x);",
    # The operand holds the modulus and the phase.
    "rect": """
        if (y == 0) return #complex(x, x != x ? 0 : y * @copysign(($R)1, x));
        if (x == 0 && !(@fabs(y) < $INF)) return #complex(0, 0);
        if (@fabs(x) == $INF && !(@fabs(y) < $INF)) return #complex($INF, $NAN);
        return #complex(x * @cos(y), x * @sin(y));""",
    "sqrt": """
        if (@fabs(y) == $INF) return #complex($INF, y);
        if (x == $INF) return #complex(x, y * 0);
        if (x == -$INF) return #complex(@fabs(y * 0), y != y ? -x : @copysign(x, y));
        if (x == 0 && y == 0) return #complex(0, y);
        int is_small = @fabs(x) < 1 && @fabs(y) < 1;
        $R scale = is_small ? 0x1p59f : 0.125f;
        $R root = @sqrt(@fabs(x) * scale + @hypot(x * scale, y * scale));
        root *= is_small ? 0x1p-30f : 2;
        $R other = @fabs(y) / (2 * root);
        return #complex(x >= 0 ? root : other, @copysign(x >= 0 ? other : root, y));""",
    # For a large `x`, the factors are applied in an order that overflows only if the result does.
    "exp": """
        if (y == 0) return #complex(@exp(x), y);
        if (@fabs(x) == $INF && !(@fabs(y) < $INF)) {
          return x < 0 ? #complex(0, 0) : #complex(x, $NAN);
        }
        $R first = @exp(x > 80 ? x / 2 : x), second = x > 80 ? first : 1;
        return #complex(first * @cos(y) * second, first * @sin(y) * second);""",
    "log": """
        $R most = @fmax(@fabs(x), @fabs(y)), least = @fmin(@fabs(x), @fabs(y)), size = @hypot(x, y);
        $R real = size > 0.71f && size < 1.73f ? @log1p((most - 1) * (most + 1) + least * least) / 2
                  : most > 1e38f ? @log(@hypot(x / 2, y / 2)) + $LN2
                  : most < 1e-37f ? @log(@hypot(x * 0x1p60f, y * 0x1p60f)) - 60 * $LN2
                  : @log(size);
        return #complex(real, @atan2(y, x));""",
    "log10": """
        $T natural = #log(#complex(x, y));
        return #complex(natural.real / $LN10, natural.imag / $LN10);""",
    "sinh": """
        if (y == 0) return #complex(@sinh(x), y);
        if ((x == 0 || @fabs(x) == $INF) && !(@fabs(y) < $INF)) return #complex(@fabs(x), $NAN);
        if (!(@fabs(x) > 80)) return #complex(@sinh(x) * @cos(y), @cosh(x) * @sin(y));
        $R root = @exp(@fabs(x) / 2);
        return #complex(@copysign(root, x) * @cos(y) / 2 * root, root * @sin(y) / 2 * root);""",
    "cosh": """
        if (y == 0) return #complex(@cosh(x), x != x ? 0 : y * @copysign(($R)1, x));
        if (x == 0 && !(@fabs(y) < $INF)) return #complex($NAN, 0);
        if (@fabs(x) == $INF && !(@fabs(y) < $INF)) return #complex($INF, $NAN);
        if (!(@fabs(x) > 80)) return #complex(@cosh(x) * @cos(y), @sinh(x) * @sin(y));
        $R root = @exp(@fabs(x) / 2);
        return #complex(root * @cos(y) / 2 * root, @copysign(root, x) * @sin(y) / 2 * root);""",
    "tanh": """
        if (y == 0) return #complex(@tanh(x), y);
        if (@fabs(x) == $INF && !(@fabs(y) < $INF)) return #complex(@copysign(($R)1, x), 0);
        if (@fabs(x) > 40 && @fabs(y) < $INF) {
          return #complex(@copysign(($R)1, x), 4 * @sin(y) * @cos(y) * @exp(-2 * @fabs(x)));
        }
        $R tx = @tanh(x), ty = @tan(y), secant = 1 / @cosh(x), divisor = 1 + tx * ty * (tx * ty);
        return #complex(tx * (1 + ty * ty) / divisor, ty / divisor * secant * secant);""",
    "log_of_double": "return @log(@hypot(x / 2, y / 2)) + 2 * $LN2;",
    "asinh": """
        if (#is_large(a)) {
          return #complex(@copysign(#log_of_double(a), x != x ? 1 : x), @atan2(y, @fabs(x)));
        }
        if (x != x && y == 0) return a;
        $T s = #sqrt(#complex(1 + y, -x)), t = #sqrt(#complex(1 - y, x));
        return #complex(@asinh(s.real * t.imag - t.real * s.imag),
                        @atan2(y, s.real * t.real - s.imag * t.imag));""",
    "acos": """
        if (#is_large(a)) {
          return #complex(@atan2(@fabs(y), x), @copysign(#log_of_double(a), y != y ? 1 : -y));
        }
        if (x == 0 && y != y) return #complex($PI / 2, y);
        $T s = #sqrt(#complex(1 - x, -y)), t = #sqrt(#complex(1 + x, y));
        return #complex(2 * @atan2(s.real, t.real), @asinh(t.real * s.imag - t.imag * s.real));""",
    "acosh": """
        if (#is_large(a)) return #complex(#log_of_double(a), @atan2(y, x));
        $T s = #sqrt(#complex(x - 1, y)), t = #sqrt(#complex(x + 1, y));
        return #complex(@asinh(s.real * t.real + s.imag * t.imag), 2 * @atan2(s.imag, t.real));""",
    "atanh": """
        $R quarter_turn = y != y ? y : @copysign($PI / 2, y), ax = @fabs(x), ay = @fabs(y);
        if (#isinf(a)) return #complex(@copysign(($R)0, x), quarter_turn);
        if (x == 0 && y != y) return a;
        if (#is_large(a) && !#isnan(a)) {
          $R size = @hypot(x / 2, y / 2);
          return #complex(x / 4 / size / size, quarter_turn);
        }
        if (ax == 1 && ay < 1e-15f) {
          return #complex(x * ($LN2 - @log(ay)) / 2, y == 0 ? y : quarter_turn / 2);
        }
        return #complex(@copysign(@log1p(4 * ax / ((1 - ax) * (1 - ax) + ay * ay)) / 4, x),
                        @atan2(2 * y, (1 - ax) * (1 + ax) - ay * ay) / 2);""",
    "cos": "return #cosh(#complex(-y, x));",
    **{
        name: f"$T turned = #{name}h(#complex(-y, x)); return #complex(turned.imag, -turned.real);"
        for name in ("sin", "tan", "asin", "atan")
    },
}

FUNCTIONS = {
    name: f"\n        {_PARTS}\n        {body.strip()}" for name, body in _FUNCTIONS.items()
}
