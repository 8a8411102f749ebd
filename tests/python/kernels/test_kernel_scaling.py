"""Translation time and the size of the generated C are polynomial in the kernel's size.

Most kernels here nest so deeply that the test would never end if each level doubled the work.
"""

import textwrap

import numpy as np
import pytest

import devferry as dv
from devferry._compiler.frontend import lower
from devferry._compiler.frontend.statements import StatementLowering
from devferry._compiler.translate import translate

DEPTH = 40
FOR = "for i{0} in range(n):"
WHILE = "while s{0} < n:"


def kernel_of(body, functions=""):
    return f"{functions}def kernel(a, u, n):\n{textwrap.indent(body, ' ')}"


def c_source(source):
    return translate(dv.jit(source)._definition, "void(f8[:], u8, i8)", boundscheck=False)[0]


def result_of(source, first=1.5, n=1):
    a = np.array([first])
    with dv.using(device="cpu"):
        dv.jit(source)[1, 1](a, np.uint64(1), n)
    return a[0]


def nested_sums(depth, header, term):
    """Each level starts its sum as an integer, then adds the float sum of the level inside it."""
    body = f"s{depth} = {term}\n"
    for i in reversed(range(depth)):
        inner = textwrap.indent(f"{body}s{i} += s{i + 1}\n", " ")
        body = f"s{i} = 0\n{header.format(i)}\n{inner}"
    return f"{body}a[0] = -s0\n"


def nested_calls(depth, body, innermost, start):
    """In `body`, `f` is the function one level down."""
    functions = f"def f0(a, x, y=0): {innermost}\n"
    for i in range(depth):
        functions += f"def f{i + 1}(a, x, y=0): {body.replace('f(', f'f{i}(')}\n"
    return kernel_of(start.replace("f(", f"f{depth}("), functions)


@pytest.mark.parametrize("header", [FOR, WHILE], ids=["for", "while"])
@pytest.mark.parametrize("reads_every_sum", [False, True])
def test_nested_loops_that_widen_take_quadratically_many_passes(
    header, reads_every_sum, monkeypatch
):
    depth, passes, lower_once = 16, [], StatementLowering._pass

    def counted(self, node, *arguments):
        passes.append(node)
        assert len(passes) <= (8 if reads_every_sum else 2) * depth**2
        return lower_once(self, node, *arguments)

    monkeypatch.setattr(StatementLowering, "_pass", counted)
    term = " + ".join(["a[0]", *(f"s{i}" for i in range(depth * reads_every_sum))])
    assert result_of(kernel_of(nested_sums(depth, header, term))) == -1.5
    assert len(passes) >= depth


@pytest.mark.parametrize("quotient", ["x / x", "divided()"])
def test_an_inner_loop_keeps_no_type_from_an_earlier_pass_of_the_outer_one(quotient):
    """The quotient is float64 while `x` is an integer, and float32 once it has widened."""
    body = f"""
x = np.int8(1)
divided = lambda: x / x
for i in range(n):
    total = np.float32(2**24)
    for j in range(n):
        total += {quotient}
    a[0] = total
    x = np.float32(x)
"""
    assert result_of(kernel_of(body)) == np.float32(2**24) + np.float32(1) == 2**24


def repeated(template, innermost):
    for _ in range(DEPTH):
        innermost = template.format(innermost)
    return innermost


TWICE = "f(a, x); f(a, x)"
DEFAULTS = "".join(f"g{i + 1} = lambda p=g{i}, q=g{i}: 1\n" for i in range(DEPTH))
DOUBLING = {
    "calls": nested_calls(DEPTH, "return f(a, x) + f(a, x + 1)", "return a[x]", "f(a, grid(1))"),
    "calls with barriers": nested_calls(DEPTH, TWICE, "syncthreads()", "f(a, n)"),
    "calls with barriers in a branch": nested_calls(
        DEPTH, TWICE, "\n if x: syncthreads()", "f(a, n)"
    ),
    "comparisons of mixed signs": kernel_of(f"a[0] = {repeated('(({} < u) + n)', 'n')}"),
    "tuples of mixed signs": kernel_of(f"a[0] = {repeated('((u,) == (n + {},))', 'n')}"),
    "remainders of mixed signs": kernel_of(f"a[0] = {repeated('((u + {}) % n)', 'n')}"),
    "choices of mixed signs": kernel_of(f"a[0] = {repeated('(1 if u > {} else -1)', 'n')}"),
    "functions as defaults": kernel_of(f"g0 = 0\n{DEFAULTS}a[0] = (lambda: g{DEPTH} is None)()"),
}


@pytest.mark.parametrize("name", DOUBLING)
def test_what_is_used_twice_at_each_level_is_translated_once(name):
    assert len(c_source(DOUBLING[name])) < 2000 * DEPTH


@pytest.mark.parametrize("n", [-3, 0, 1])
def test_nested_comparisons_of_mixed_signs_go_by_value(n):
    expression = repeated("(({} < u) + n)", "n")
    assert result_of(kernel_of(f"a[0] = {expression}"), n=n) == eval(expression, {"u": 1, "n": n})


def test_arguments_may_follow_the_axes_in_any_order():
    names = [f"p{i}" for i in range(DEPTH)]
    own, turned, swapped = (
        ", ".join(each) for each in (names, [*names[1:], names[0]], [*names[1::-1], *names[2:]])
    )
    functions = f"def f0(a, {own}): a[p0] = 1\n"
    for i in range(DEPTH):
        functions += f"def f{i + 1}(a, {own}): f{i}(a, {turned}); f{i}(a, {swapped})\n"
    call = f"x, y = grid(2)\nf{DEPTH}(a, {'y, x + y, ' * (DEPTH // 2)})"
    assert "DV_INNER_AXIS 1" in c_source(kernel_of(call, functions))


@pytest.fixture
def few_versions(monkeypatch):
    monkeypatch.setattr(lower, "_MAX_VERSIONS", 16)


TREE = "return f(a, 2 * x) if a[0] else f(a, 2 * x + 1)"


@pytest.mark.usefixtures("few_versions")
def test_constants_that_multiply_the_versions_of_a_function_are_passed_at_run_time():
    source = nested_calls(DEPTH, TREE, "return x", "a[0] = f(a, 1)")
    assert "noinline" in c_source(source)  # Or the C compiler would use up all memory.
    assert result_of(source, first=0.0) == 2 ** (DEPTH + 1) - 1


@pytest.mark.usefixtures("few_versions")
def test_separate_calls_keep_their_constants():
    calls = "".join(f"a[0] += f(a, {size})\n" for size in range(1, 33))
    source = nested_calls(0, "", "return len(local.array(x, np.int8))", calls)
    assert result_of(source, first=0.0) == sum(range(33))


@pytest.mark.usefixtures("few_versions")
@pytest.mark.parametrize(
    ("body", "innermost", "message"),
    [
        (TREE, "return len(local.array(x, np.int8))", "(?s)must be a constant.*over 16 compiled"),
        ("f(a, (x, 1.0)); f(a, (x, 1j))", "pass", "over 16 compiled versions; call it with fewer"),
    ],
    ids=["constants", "types"],
)
def test_too_many_versions_that_are_all_needed_are_refused(body, innermost, message):
    with pytest.raises(dv.CompileError, match=message):
        c_source(nested_calls(DEPTH, body, innermost, "f(a, 1)"))


TOO_LARGE = {
    "tuples": ("t = ()\n" + "t = (t, t)\n" * DEPTH, "nested tuples hold 32766 items"),
    "powers": (f"a[0] = {repeated('({}) ** 2048', '2')}", "too large for float64"),
    "digits": ("a[0] = n + (2**2048) ** 2048", "of 4194305 bits is out of bounds"),
    "terms": ("a[0] = n" + " + n" * 600, "nested too deeply"),
    "more terms": ("a[0] = n" + " + n" * 5000, "nested too deeply"),
    "signs": ("a[0] = " + "-" * 20000 + "n", "nested too deeply"),
    "attributes": ("a[0] = n" + ".real" * 2000, "nested too deeply"),
    "lambdas": ("f = " + "lambda: " * 1000 + "n", "nested too deeply"),
    "branches": ("if n: pass\n" + "elif n: pass\n" * 2000, "nested too deeply"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_is_too_large_or_deep_is_a_compile_error(name):
    body, message = TOO_LARGE[name]
    with pytest.raises(dv.CompileError, match=message):
        c_source(kernel_of(body))


def test_a_function_with_too_deep_a_constant_is_a_compile_error():
    constant = ()
    for _ in range(2000):
        constant = (constant,)

    def kernel(a):
        a[0] = len(constant)

    with pytest.raises(dv.CompileError, match=r"in kernel: .* nested too deeply"):
        dv.jit(kernel)
