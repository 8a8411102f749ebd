"""Generated code gives NumPy's results on every back end."""

import cmath
import contextlib
import functools
import itertools
import math
import random

import numpy as np
import pytest

import devferry as dv
from random_programs import (
    BINARY,
    COMPARISONS,
    FLOATS,
    INTEGERS,
    REALS,
    Expression,
    ProgramWriter,
    edge_columns,
    expression_kernel,
    is_float,
    random_expression,
)

COUNT = 256
COLUMNS = edge_columns(COUNT, seed=0)


def every_operator():
    forms = [f"{{0}}_a {symbol} {{0}}_b" for symbol in BINARY]
    forms += ["-{0}_a", "abs({0}_a)", "~{0}_a", "{0}_a ** 2", "min({0}_a, {0}_b)"]
    forms += ["max({0}_a, {0}_b)"]
    sources = [form.format(name) for name in INTEGERS for form in forms]
    sources += [f"{name}_a ** ({name}_b & 63)" for name in INTEGERS]
    inexact = [form for form in forms if not set("<>&|^~") & set(form)]
    sources += [form.format(name) for name in FLOATS for form in inexact]
    sources += [f"int64_a {symbol} uint64_b" for symbol in COMPARISONS]
    sources += [f"uint8_a {symbol} {n}" for symbol in ("<", "==", ">=") for n in (-1, 256)]
    sources += ["uint64_a > int8_b", "bool_a + bool_b", "bool_a * bool_b", "bool_a // bool_b"]
    # A fused multiply-add would keep the product's rounding error.
    sources += [f"{name}_a * {name}_b - {name}_b * {name}_a * 1" for name in FLOATS]
    sources += [f"{name}_a * 0.1 + {name}_b" for name in FLOATS]
    sources += [f"np.{name}({t}_a, {t}_b)" for name in ("fmin", "fmax") for t in FLOATS[::2]]
    # An integer has no negative zero.
    zeros = [
        Expression(
            f"1 / np.{t}(min({f}_a, 1) if -1 < {f}_a else 1)",
            f"1 / where(-1 < {f}_a, min({f}_a, 1), 1).astype('{t}')",
        )
        for t in ("int32", "int64")
        for f in FLOATS[2:]
    ]
    bits = [
        Expression(f"{name}({t}_a)", f"on_bits('{name}', {t}_a)")
        for name in ("popc", "clz", "ffs", "brev")
        for t in INTEGERS
    ]
    halves = [
        Expression(f"{half}({t}_a)", f"{t}_a.astype('{half}')")
        for half in FLOATS[:2]
        for t in REALS
    ]
    return [*map(Expression.of, sources), *zeros, *bits, *halves]


@functools.cache
def expression_case(seed):
    if seed is None:
        expressions = every_operator()
    else:
        rng = random.Random(seed)
        expressions = [random_expression(rng, COLUMNS, 3) for _ in range(80)]
    return expressions, dv.jit(expression_kernel(expressions, COLUMNS))


def check_expressions(device, seed):
    expressions, kernel = expression_case(seed)
    integers, floats = (np.zeros((len(expressions), COUNT), dtype) for dtype in ("i8", "f8"))
    with dv.using(device=device):
        kernel[COUNT // 32, 32](integers, floats, *COLUMNS.values())
    for k, expression in enumerate(expressions):
        expected = expression.evaluate(COLUMNS)
        actual = floats[k] if is_float(expected) else integers[k]
        np.testing.assert_array_equal(actual, expected.astype(actual.dtype), expression.source)


def test_every_operator_on_edge_values(device):
    check_expressions(device, None)


def test_random_expressions(device, seed):
    check_expressions(device, seed)


@functools.cache
def program_case(seed):
    writer = ProgramWriter(seed)
    names = [f"program{k}" for k in range(6)]
    functions = [writer.function(name) for name in names]
    x, y = COLUMNS["int64_a"][:64], np.random.default_rng(seed).integers(-50, 50, 64)

    scope = {"np": np}
    exec("".join(functions), scope)
    with np.errstate(all="ignore"):
        expected = [[scope[name](*pair) for pair in zip(x, y, strict=True)] for name in names]

    calls = [
        f"    out[{k}, i, 0], out[{k}, i, 1], out[{k}, i, 2] = {name}(x[i], y[i])\n"
        for k, name in enumerate(names)
    ]
    kernel = dv.jit("".join([*functions, "def programs(out, x, y):\n    i = grid(1)\n", *calls]))
    return kernel, x, y, functions, np.array(expected)


def test_random_programs(device, seed):
    kernel, x, y, functions, expected = program_case(seed)
    out = dv.zeros(expected.shape, "i8", device=device)
    kernel[2, 32](out, x, y)
    for actual, wanted, source in zip(out.get(), expected, functions, strict=True):
        np.testing.assert_array_equal(actual, wanted, source)


@pytest.fixture(params=[1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 23))])
def seed(request):
    return request.param


def check_against_python(device, kernel, sources, *inputs, rtol):
    out = dv.zeros((len(sources), len(inputs[0])), "c16", device=device)
    kernel[1, len(inputs[0])](out, *inputs)
    for actual, source in zip(out.get(), sources, strict=True):
        rows = [dict(zip("ab", row, strict=True)) for row in zip(*inputs, strict=True)]
        expected = [eval(source, {"math": math, "np": np} | row) for row in rows]
        np.testing.assert_allclose(actual, np.array(expected, "c16"), rtol, err_msg=source)


def table_kernel(sources):
    lines = [f"    out[{k}, i] = {source}\n" for k, source in enumerate(sources)]
    head = "def table(out, x, y):\n    i = grid(1)\n    a, b = x[i], y[i]\n"
    return dv.jit(head + "".join(lines))


UNARY_MATH = "sin cos tan asin acos atan sinh cosh tanh asinh atanh exp expm1 log log2 log10 log1p"
UNARY_MATH += " sqrt erf erfc gamma lgamma fabs degrees radians isnan isinf isfinite"
MATH = [
    *(f"math.{name}(a)" for name in UNARY_MATH.split()),
    *(
        f"math.{name}(a, b)"
        for name in ["atan2", "hypot", "pow", "fmod", "copysign", "remainder", "log"]
    ),
    *(f"math.{name}(b - 4)" for name in ("floor", "ceil")),
    *("math.acosh(b)", "math.ldexp(a, 5)", "math.frexp(b)[0]", "math.frexp(b)[1]", "a ** b"),
    *("math.modf(-b)[0]", "math.modf(-b)[1]", "round(b)", "int(-b)", "math.pi * a", "np.sqrt(b)"),
    "np.trunc(b - 4)",
    "np.round(b, decimals=1)",
    "round(a, ndigits=2)",
    "np.round(b)",
    *("divmod(b, a)[0]", "math.sqrt(int(b))", "math.isinf(a * math.inf)", "math.isnan(math.nan)"),
]
MATH_KERNEL = table_kernel(MATH)


@pytest.mark.parametrize(("dtype", "rtol"), [("f4", 2e-5), ("f8", 1e-13)])
def test_math_functions(device, dtype, rtol):
    a, b = np.linspace(0.11, 0.93, 8, dtype=dtype), np.linspace(1.3, 7.7, 8, dtype=dtype)
    check_against_python(device, MATH_KERNEL, MATH, a, b, rtol=rtol)


COMPLEX = [
    *(f"a {symbol} b" for symbol in ("+", "-", "*", "/", "**", "==", "!=")),
    *("a ** 2", "a ** -3", "a ** 0", "-a", "abs(a)", "a.real", "a.imag", "a.conjugate()", "1 / a"),
    *("a * 2.5j", "complex(a.imag, 2)", "np.complex64(3) + a", "not a", "a == a", "complex(a) * b"),
]
COMPLEX_KERNEL = table_kernel(COMPLEX)


@pytest.mark.parametrize(("dtype", "rtol"), [("c8", 2e-5), ("c16", 1e-13)])
def test_complex_numbers(device, dtype, rtol):
    parts = np.random.default_rng(0).normal(size=(2, 8, 2)).astype("f8")
    a, b = parts.view("c16")[..., 0].astype(dtype)
    check_against_python(device, COMPLEX_KERNEL, COMPLEX, a, b, rtol=rtol)


CMATH = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh exp log log10 sqrt"
CMATH = [f"cmath.{name}(a)" for name in f"{CMATH} phase isnan isinf isfinite".split()]
CMATH += ["complex(cmath.polar(a)[0], cmath.polar(a)[1])", "cmath.rect(a.real, a.imag)"]
CMATH_KERNEL = table_kernel(CMATH)


@pytest.mark.parametrize(("dtype", "rtol"), [("c8", 2e-6), ("c16", 4e-15)])
def test_cmath_on_branch_cuts_and_special_values(device, dtype, rtol):
    limits = np.finfo(dtype)
    sizes = [
        0,
        1e-20,
        0.3,
        1,
        2.5,
        50,
        math.log(limits.max) + 0.2,
        1e17,
        limits.max / 1.1,
        math.inf,
    ]
    parts = [*(sign * size for size in map(float, sizes) for sign in (1, -1)), math.nan]
    z = np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)
    out = dv.zeros((len(CMATH), len(z)), dtype, device=device)
    CMATH_KERNEL[len(parts), len(parts)](out, z, z)
    for actual, source in zip(out.get(), CMATH, strict=True):
        function, expected = eval(f"lambda a: {source}", {"cmath": cmath}), actual.copy()
        for i, a in enumerate(z.tolist()):
            with contextlib.suppress(ValueError, OverflowError), np.errstate(over="ignore"):
                expected[i] = function(a)
        got, wanted = (each.view(limits.dtype).reshape(-1, 2) for each in (actual, expected))
        is_close = np.isclose(got, wanted, rtol, atol=limits.tiny, equal_nan=True)
        has_sign = (np.signbit(got) == np.signbit(wanted)) | ~np.isfinite(z)[:, None]
        wrong = ~(is_close & has_sign).all(axis=1)
        assert not wrong.any(), (source, z[wrong], actual[wrong], expected[wrong])


@dv.jit
def rounded(out, values):
    i, k = dv.lang.grid(2)
    out[k, i] = round(values[i], k - 4)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "u8"])
def test_round_to_digits(device, dtype):
    values = np.array([0, 0.125, 0.3425, 2.5, 2.675, 15, 25, 149.99, 150, 250, 123456.789], "f8")
    values = np.concatenate([values, values if dtype == "u8" else -values]).astype(dtype)
    out = dv.zeros((9, len(values)), dtype, device=device)
    rounded[1, (len(values), 9)](out, values)
    wide = values.astype("f8") if dtype == "f4" else values
    np.testing.assert_array_equal(
        out.get(), [np.round(wide, k - 4).astype(dtype) for k in range(9)]
    )


def test_round_survives_where_numpys_scaling_would_not(device):
    for values in (np.array([1e308, -np.inf]), np.array([2**64 - 5001, 2**63 + 1], "u8")):
        out = dv.zeros((9, 2), values.dtype, device=device)
        rounded[1, (2, 9)](out, values)
        assert out.get()[3:].tolist() == [
            [round(v, k) for v in values.tolist()] for k in range(-1, 5)
        ]


HALF_MATH = ["np.sqrt(a)", "np.exp(-a)", "np.hypot(a, b)", "np.floor(b)", "np.isnan(a)", "a ** b"]
HALF_KERNEL = table_kernel(HALF_MATH)


@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_math_on_16_bit_floats(device, dtype, rtol):
    a, b = np.linspace(0.11, 0.93, 8).astype(dtype), np.linspace(1.3, 3.7, 8).astype(dtype)
    check_against_python(device, HALF_KERNEL, HALF_MATH, a, b, rtol=rtol)


def hashing(out, h, n):
    slot = h % n
    out[0], out[1], out[2] = h % n, int(h // n) % 1000, (slot + 1) * 2 % n
    out[3], out[4] = h * n % 2 + (h - n - h), divmod(n, h + 1)[1] % 7
    out[5] = (h & n) + (h >> n % 8) % 9
    out[6:][int(slot % 2)] = 1


HASHING = dv.jit(hashing, device=True)


@dv.jit
def hash_each(out, hashes, sizes):
    i = dv.lang.grid(1)
    HASHING(out[i], hashes[i], sizes[i])


def test_mixed_signs_are_exact_where_the_result_is_used_as_an_integer(device):
    pairs = [(2**62 + 5, 16), (2**63 - 25, 6), (2**61 + 1, -7), (3, 1000), (2**55 + 1, -1)]
    hashes, sizes = (
        np.array(each, t) for each, t in zip(zip(*pairs, strict=True), ("u8", "i8"), strict=True)
    )
    out, expected = dv.zeros((5, 8), "i8", device=device), np.zeros((5, 8), "i8")
    hash_each[1, 5](out, hashes, sizes)
    for row, pair in zip(expected, pairs, strict=True):
        hashing(row, *pair)
    np.testing.assert_array_equal(out.get(), expected)
