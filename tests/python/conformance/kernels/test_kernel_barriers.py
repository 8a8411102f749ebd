"""Barriers, where the threads of a block take different paths."""

import itertools
import random
import re
import textwrap

import numpy as np
import pytest

import devferry as dv
import kernel_samples as samples
from devferry import lang as cuda
from devferry._compiler.emitter import emit
from devferry._compiler.passes import one_barrier
from devferry._compiler.translate import translate

WIDTH = 8


@cuda.jit
def reverse_blocks(out, a):
    tile = cuda.shared.array(WIDTH, np.int64)
    i, me = cuda.grid(1), cuda.threadIdx.x
    if i >= len(a):
        return
    tile[me] = a[i]
    cuda.syncthreads()
    out[i] = tile[min(WIDTH, len(a) - i + me) - 1 - me]


@pytest.mark.parametrize("boundscheck", [False, True])
def test_threads_that_return_before_a_barrier_do_nothing_more(device, boundscheck):
    whole = dv.zeros(32, "i8", device=device)
    dv.jit(reverse_blocks, boundscheck=boundscheck)[4, WIDTH](whole[:11], np.arange(1, 12))
    assert whole.get().tolist() == [*range(8, 0, -1), 11, 10, 9] + [0] * 21


@cuda.jit(device=True)
def sum_of_first(count, value):
    partial = cuda.shared.array(WIDTH, np.int64)
    me = cuda.threadIdx.x
    partial[me] = value
    step = 1
    while step < count:
        cuda.syncthreads()
        if me % (2 * step) or me + step >= count:
            if me:
                return -1
        else:
            partial[me] += partial[me + step]
        step *= 2
    return partial[0]


@cuda.jit
def guarded_sums(out, a):
    i = cuda.grid(1)
    if i >= len(a):
        return
    out[i] = sum_of_first(min(WIDTH, len(a) - cuda.blockIdx.x * WIDTH), a[i])


def test_returns_from_a_kernel_and_from_a_loop_in_its_device_function(device):
    out = dv.zeros(24, "i8", device=device)
    guarded_sums[3, WIDTH](out, np.arange(12))
    assert out.get().tolist() == [28, *[-1] * 7, 38, *[-1] * 3] + [0] * 12


def test_loops_end_once_every_thread_has_returned(device):
    kernel = dv.jit("""
        def kernel(out, step):
            if threadIdx.x >= step:
                return
            total = 0
            while total < 5:
                total += step
            while total < 9:
                total += step
                syncthreads()
            out[threadIdx.x] = total
    """)
    out = dv.zeros(4, "i8", device=device)
    kernel[1, 4](out, 0)
    kernel[1, 4](out, 2)
    assert out.get().tolist() == [10, 10, 0, 0]


OUTLIVING = """
def exchanged(cells, t, value):
    cells[t] = value
    syncthreads()
    return cells[blockDim.x - 1 - t] - value

def kernel(out, order):
    cells = shared.array(64, np.float64)
    t = threadIdx.x
    x = np.float64(t + blockIdx.x)
    {}
    out[blockIdx.x, t] = x
"""
# Each key names what a thread must keep across a barrier. Each value has the statements, and the
# expected result for thread `t` of `n` in block `b`.
KEPT = {
    "address": (
        "own = order[t]; cells[own] = 100; syncthreads(); cells[own] += 5\n"
        "    if own == 0: x = cells[0]",
        lambda t, n, b: np.where(t == n - 1, 105, t + b),
    ),
    "negation": (
        "syncthreads(); cells[t] = -x; syncthreads(); x = -x",
        lambda t, n, b: -(t + b),
    ),
    "branch": (
        "cells[t] = x + 7; y = np.float64(3 * t); syncthreads()\n"
        "    if t == 1: y += cells[1]\n"
        "    cells[t] -= y; syncthreads(); x += 2 * y",
        lambda t, n, b: 7 * t + b + 2 * (t == 1) * (8 + b),
    ),
    "position": (
        "syncthreads(); cells[t] = -np.float64(threadIdx.x); syncthreads()\n"
        "    x = -np.float64(threadIdx.x)",
        lambda t, n, b: -t + 0 * b,
    ),
    "local array": (
        "own = local.array(1, np.float64); syncthreads(); own[0] = -x; syncthreads(); x = own[0]",
        lambda t, n, b: -(t + b),
    ),
    "call": (
        "for _ in range(len(out)): x += exchanged(cells, t, x); syncthreads()",
        lambda t, n, b: n - 1 - t + b,
    ),
}


@pytest.mark.parametrize("kept", KEPT)
def test_threads_keep_their_own_values_over_a_barrier(device, kept):
    statements, expected = KEPT[kept]
    kernel = dv.jit(OUTLIVING.format(statements))
    for n in (3, 21, 64):  # CPU compilers emit separate code for each full SIMD vector of threads.
        out, t = dv.zeros((3, n), "f8", device=device), np.arange(n)
        kernel[3, n](out, t[::-1])
        np.testing.assert_array_equal(out.get(), expected(t, n, np.arange(3)[:, None]))


def test_a_failed_bounds_check_ends_a_loop_with_a_barrier(device):
    source = """
        def search(a):
            i = 0
            while a[i] != 7:
                i += 1
                syncthreads()
    """
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        dv.jit(source, boundscheck=True)[2, 4](dv.zeros(3, "i4", device=device))


def test_threads_cannot_meet_at_different_barriers():
    source = """
        def kernel(a):
            if threadIdx.x % 2:
                syncthreads()
            else:
                syncthreads()
    """
    with pytest.raises(dv.CompileError, match="on line 4 and that on line 6"):
        dv.jit("void(f4[:])")(source)


@pytest.mark.parametrize(
    ("kernel", "signature", "barriers"),
    [
        (samples.tiled_product, "void(f4[:, :], f4[:, :], f4[:, :])", 2),
        (samples.reduce_blocks, "void(u1[:], i8[:])", 2),
        (samples.histogram, "void(u1[:], u4[:])", 2),
    ],
)
def test_kernels_whose_threads_stay_together_pay_nothing(kernel, signature, barriers):
    source = c_source(kernel, signature)
    assert source.count("DV_BARRIER") == barriers
    assert "goto" not in source


class Writer:
    """Writes programs whose threads diverge between exchanges of `v` with a neighbour.

    `EXCHANGE(place)` and `CALL(place)` stand for statements with barriers. Sorting the places gives
    their order in the program.
    """

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.numbers = itertools.count()

    def program(self):
        """Returns a program with few barriers, because PoCL is slow to compile each one."""
        while True:
            bodies = [textwrap.indent(self.body(is_kernel=each), "    ") for each in (False, True)]
            inner, outer = (body.count("EXCHANGE") for body in bodies)
            if 3 <= outer + inner * bodies[1].count("CALL") <= 5:
                return PROGRAM.format(*bodies)

    def body(self, *, is_kernel):
        self.is_kernel = is_kernel
        return self.block(2, "*at, ", [], syncs=True) + self.leave()

    def leave(self):
        return "out[b, t] = v\nreturn\n" if self.is_kernel else "return v + 1\n"

    def block(self, depth, place, counters, *, syncs):
        count = self.rng.randint(2, 3)
        return "".join(self.statement(depth, place, counters, syncs) for _ in range(count))

    def statement(self, depth, place, counters, syncs):
        rng, number = self.rng, next(self.numbers)
        common = ["n > 3", "b == 1", "flags[b]", *(f"{k} == 1" for k in counters)]
        test = rng.choice([rng.choice(common), rng.choice(["t >= n", "v % 3 == 0", "t % 4 == b"])])
        forms = [
            "assign",
            "leave",
            *["exchange"] * 2 * syncs,
            *["if", "for", "while"] * bool(depth),
        ]
        form = rng.choice(forms + ["call"] * (syncs and self.is_kernel))

        def nested(place=place, counters=counters, syncs=syncs):
            return textwrap.indent(self.block(depth - 1, place, counters, syncs=syncs), "    ")

        if form == "assign":
            return f"v = (v * 5 + {rng.choice(['t', 'n', *counters])}) % 1009\n"
        if form in ("exchange", "call"):
            return f"{form.upper()}({place}{number})\n"
        if form == "leave":
            jump = rng.choice([self.leave(), *["break\n", "continue\n"] * bool(counters)])
            return f"if {test}:\n{textwrap.indent(jump, '    ')}"
        if form == "if":
            return f"if {test}:\n{nested()}else:\n{nested(syncs=syncs and test in common)}"
        k, limit = f"k{number}", rng.choice(["3", "n % 4", "t % 3", "flags[b] + 1"])
        body = nested(f"{place}{number}, {k}, ", [*counters, k])
        if form == "for":
            return f"for {k} in range({limit}):\n{body}"
        return f"{k} = 0\nwhile {k} < {limit}:\n    {k} += 1\n{body}"


PROGRAM = """
def helper(cells, flags, n, t, b, v, at):
{}
def kernel(out, flags, n):
    cells, t, b, at = shared.array(WIDTH, np.int64), threadIdx.x, blockIdx.x, ()
    v = cells[t] = t
{}"""


def expand(template, exchange, call):
    source = re.sub(r"EXCHANGE\((.*)\)", exchange, template)
    return re.sub(r"CALL\((.*)\)", call, source)


def simulate(template, out, flags, n):
    """Runs each thread as a generator. The threads waiting at the earliest place exchange next."""
    start = "cells, t, b, at = shared.array(WIDTH, np.int64), threadIdx.x, blockIdx.x, ()"
    template = template.replace(start, "yield ()").replace("at):", "at):\n    yield from ()")
    template = template.replace("(out, flags, n)", "(out, flags, n, cells, t, b, at=())")
    scope = {}
    call = r"v = yield from helper(cells, flags, n, t, b, v, (\1,))"
    exec(expand(template, r"v += yield (\1,), v", call), scope)
    for b in range(len(out)):
        cells = list(range(WIDTH))
        threads = [scope["kernel"](out, flags, n, cells, t, b) for t in range(WIDTH)]
        waiting = {t: (next(thread), t) for t, thread in enumerate(threads)}
        while waiting:
            earliest = min(place for place, _ in waiting.values())
            present = [t for t, (place, _) in waiting.items() if place == earliest]
            for t in present:
                cells[t] = waiting.pop(t)[1]
            for t in present:
                try:
                    waiting[t] = threads[t].send(cells[t - 1])
                except StopIteration:
                    continue


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 22))]
)
def test_random_programs_equal_a_simulation(device, seed):
    assert_equals_the_simulation(device, Writer(seed).program())


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))]
)
def test_functions_that_are_not_inlined_equal_a_simulation(device, seed, monkeypatch):
    monkeypatch.setattr(one_barrier, "_MAX_COPIES", 0)
    writer = Writer(seed)
    for _ in range(5):  # Some programs are so simple that their barriers are not rewritten.
        helper, kernel = "", ""
        while "EXCHANGE" not in helper or kernel.count("CALL") < 2:
            helper, start, kernel = writer.program().partition("def kernel")
        checked = assert_equals_the_simulation(device, helper + start + kernel)
        if resumes_inside_a_function(c_source(checked, "void(i8[:, :], i8[:], i8)")):
            return
    pytest.fail("every function was inlined")


def c_source(kernel, signature):
    return translate(kernel._definition, signature, boundscheck=False)[0]


def resumes_inside_a_function(source):
    return str(one_barrier._FIRST_FUNCTION) in source


@pytest.mark.parametrize("in_branch", [False, True])
def test_calls_within_calls_reach_every_barrier(device, in_branch, monkeypatch):
    """Only the branch makes the compiler add the form with one barrier."""
    monkeypatch.setattr(emit, "_MAX_INLINED", 1)
    monkeypatch.setattr(one_barrier, "_MAX_COPIES", 1)
    source = """
def level0(cells, t, v, n):
    if t < n:
        cells[t] = v
        syncthreads()
        v = (3 * v + cells[(t + 1) % n]) % 1009
        syncthreads()
    return v
"""
    for i in range(2):
        inner = f"level{i}(cells, t, v, n)"
        source += f"def level{i + 1}(cells, t, v, n): v = {inner}; return {inner}\n"
    source += "def kernel(out, n):\n    t = threadIdx.x\n    " + "if n > 0: " * in_branch
    source += "out[t] = level2(shared.array(WIDTH, np.int64), t, t, n)"
    out, expected = dv.zeros(WIDTH, "i8", device=device), np.arange(WIDTH)
    kernel = dv.jit(source)
    translated = c_source(kernel, "void(i8[:], i8)")
    assert "noinline" in translated
    assert resumes_inside_a_function(translated) == in_branch
    kernel[1, WIDTH](out, 5)
    for _ in range(4):
        expected[:5] = (3 * expected[:5] + np.roll(expected[:5], -1)) % 1009
    np.testing.assert_array_equal(out.get(), expected)


def assert_equals_the_simulation(device, template):
    exchange = "syncthreads(); cells[t] = v; syncthreads(); v += cells[t - 1]"
    kernel = dv.jit(expand(template, exchange, "v = helper(cells, flags, n, t, b, v, at)"))
    flags = np.array([0, 1, 2])
    for n in (0, 3, 6):
        out, expected = dv.zeros((3, WIDTH), "i8", device=device), np.zeros((3, WIDTH), "i8")
        kernel[3, WIDTH](out, flags, n)
        simulate(template, expected, flags, n)
        np.testing.assert_array_equal(out.get(), expected, template)
    return kernel
