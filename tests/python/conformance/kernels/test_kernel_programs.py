"""Whole programs and the constructs of the kernel language, from one source on every back end."""

import math

import numpy as np
import pytest

import devferry as dv
import kernel_samples as samples
from devferry import lang as cuda
from support import assert_same, noise, ramp


def test_tiled_matrix_product(device):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-5, 5, shape).astype("f4") for shape in ((13, 21), (10, 21)))
    c = dv.zeros((13, 10), "f4", device=device)
    samples.tiled_product[(2, 2), (8, 8)](a, dv.to_device(b, device=device).T, c)
    assert_same(c, a @ b.T)


def test_block_reduction(device):
    values = noise(1000, "u1")
    sums = dv.zeros(5, "i8", device=device)
    samples.reduce_blocks[5, samples.WIDTH](values, sums)
    block_of = np.arange(1000) // samples.WIDTH % 5
    assert sums.get().tolist() == [values[block_of == block].sum() for block in range(5)]


def test_histogram(device):
    values = noise(20000, "u1")
    counts = dv.zeros(256, "u4", device=device)
    samples.histogram[7, 32](values, counts)
    assert_same(counts, np.bincount(values).astype("u4"))


def test_mandelbrot(device):
    image = dv.zeros((15, 22), "u1", device=device)
    samples.mandelbrot[(2, 3), (8, 8)](image, -2 - 1j, 0.125, 40)
    expected = [
        [samples.escape_time(-2 - 1j + complex(column, row) * 0.125, 40) for column in range(22)]
        for row in range(15)
    ]
    assert image.get().tolist() == expected


def test_stencil(device):
    a = np.random.default_rng(0).random((5, 9, 37), dtype="f4")
    out = dv.zeros(a.shape, "f4", device=device)
    samples.stencil[(3, 3, 3), (16, 4, 2)](out, a)
    expected = np.zeros_like(a)
    ends = a[:-2, 1:-1, 1:-1] + a[2:, 1:-1, 1:-1] + a[1:-1, :-2, 1:-1] + a[1:-1, 2:, 1:-1]
    expected[1:-1, 1:-1, 1:-1] = (ends + a[1:-1, 1:-1, :-2] + a[1:-1, 1:-1, 2:]) / 6
    assert_same(out, expected)


@cuda.jit
def coordinates(out):
    x, y, z = cuda.grid(3)
    row = out[z, y][x]
    row[0], row[1], row[2] = cuda.threadIdx.x, cuda.threadIdx.y, cuda.threadIdx.z
    row[3], row[4], row[5] = cuda.blockIdx.x, cuda.blockIdx.y, cuda.blockIdx.z
    row[6] = cuda.blockDim.x * 100 + cuda.blockDim.y * 10 + cuda.blockDim.z
    row[7] = cuda.gridDim.x * 100 + cuda.gridDim.y * 10 + cuda.gridDim.z
    for axis, size in enumerate(cuda.gridsize(3)):
        row[8 + axis] = size


def test_coordinates(device):
    out = dv.zeros((8, 6, 6, 11), "i4", device=device)
    coordinates[(3, 2, 4), (2, 3, 2)](out)
    z, y, x = np.indices((8, 6, 6))
    columns = [x % 2, y % 3, z % 2, x // 2, y // 3, z // 2, 232, 324, 6, 6, 8]
    assert_same(out, np.stack(np.broadcast_arrays(*columns), axis=-1).astype("i4"))


@pytest.mark.parametrize("grid", [(3, 7, 50), (5, 90, 2), (1, 1, 300), (200, 3, 1)])
def test_each_thread_runs_once_where_blocks_are_joined(grid):
    count = dv.jit("def count(out):\n    x, y, z = cuda.grid(3)\n    out[z, y, x] += 1")
    out = dv.zeros((2 * grid[2], 3 * grid[1], 4 * grid[0]), "i4", device="cpu")
    count[grid, (4, 3, 2)](out)
    assert (out.get() == 1).all()


WEIGHTS = (0.5, 2, -1)
TABLE = ramp(2, 3, dtype="i2")


def extremes(values):
    low = high = values[0]
    for value in values:
        low, high = min(low, value), max(high, value)
    return low, high


def pick_row(matrix, first):
    if first:
        return matrix[0]
    return matrix[-1]


def scaled(x, factor=3, shift=0):
    return x * factor + shift


def constructs(extremes, pick_row, scaled, scratch):
    """Builds the same function for Python and for a kernel."""

    def run(out, octets, matrix):
        total = 0
        for octet in octets:
            total += np.int64(octet)
        out[0] = total
        mean = 0
        for i in range(3):
            mean = mean / 2 + matrix[1, i]
        out[1] = mean
        x = octets[0]
        x += octets[1]
        out[2] = x
        x = x * 0.25
        out[3] = x
        out[4], out[5] = extremes(matrix[1])
        out[6] = pick_row(matrix, octets[0] < 5)[-2] + pick_row(matrix, True)[1]
        out[7] = matrix.size * 100 + matrix.ndim * 10 + len(matrix) + matrix.shape[-1] / 8
        out[8] = scaled(2) + scaled(1.5, shift=1) + scaled(factor=2, x=matrix[0, 1])
        for i, weight in enumerate(WEIGHTS):
            out[9] += weight * TABLE[-1, i] + WEIGHTS[i - 1]
        a, (b, c) = 1, (2, 3)
        for _ in range(5):
            a, b, c = b, c, a + b
        out[10] = a * 10000 + b * 100 + c

        def clamp(value):
            return min(max(value, a), c)

        out[11] = clamp(0) + clamp(1000) * 100
        for i in range(len(octets) - 1, -1, -1):
            if i < len(octets) - 1:
                out[12] += previous * i  # noqa: F821
            previous = float(octets[i])  # noqa: F841
        own = scratch((2, 2), np.float32)
        own[0, 0], own[-1, -1] = 1.5, math.e
        out[13] = own[0][0] + own[1, 1]
        for big in range(9223372036854775800, 9223372036854775807, 5):
            out[14] += big % 10
        while True:
            total //= 3
            if total < 4:
                break
        out[15] = total
        out[16] = len(octets) > 9 and octets[10**9]

    return run


CONSTRUCTS = cuda.jit(
    constructs(*(cuda.jit(f, device=True) for f in (extremes, pick_row, scaled)), cuda.local.array)
)


def test_constructs_do_what_python_does(device):
    octets, matrix = np.array([200, 100, 7, 255], "u1"), ramp(3, 4)[:, ::-1] * 3 % 7
    expected = np.zeros(17)
    with np.errstate(over="ignore"):
        constructs(extremes, pick_row, scaled, np.empty)(expected, octets, matrix)
    out = dv.zeros(17, "f8", device=device)
    CONSTRUCTS[1, 1](out, octets, matrix)
    assert_same(out, expected)


@cuda.jit(device=True)
def contend(cells, olds, me):
    cuda.atomic.add(cells, 0, me)
    cuda.atomic.min(cells, 1, 1000 - me)
    cuda.atomic.max(cells, 2, me)
    olds[me] = cuda.atomic.exch(cells, 3, me + 1)
    if cuda.atomic.cas(cells, 4, 0, me + 1) == 0:
        cuda.atomic.add(cells, 5, 1)


@cuda.jit(device=True)
def contend_in_both_spaces(cells, olds):
    own = cuda.shared.array(6, cells.dtype)
    me = cuda.threadIdx.x
    if me < 6:
        own[me] = cells[1, me]
    cuda.syncthreads()
    contend(cells[0], olds[0], cuda.grid(1))
    if cuda.blockIdx.x == 0:
        contend(own, olds[1], me)
    cuda.syncthreads()
    if cuda.blockIdx.x == 0 and me < 6:
        cells[2, me] = own[me]


@cuda.jit
def atomics(a, olds_a, b, olds_b, c, olds_c, d, olds_d, e, olds_e, f, olds_f):
    contend_in_both_spaces(a, olds_a)
    contend_in_both_spaces(b, olds_b)
    contend_in_both_spaces(c, olds_c)
    contend_in_both_spaces(d, olds_d)
    contend_in_both_spaces(e, olds_e)
    contend_in_both_spaces(f, olds_f)


def test_atomics(device):
    pairs = [
        (np.array([[0, 5000, 0, 0, 0, 0]] * 3, dtype), np.zeros((2, 512), dtype))
        for dtype in ("i4", "u4", "i8", "u8", "f4", "f8")
    ]
    with dv.using(device=device):
        atomics[32, 16](*(array for pair in pairs for array in pair))
    for cells, olds in pairs:
        for row, seen, count in ((cells[0], olds[0], 512), (cells[2], olds[1, :16], 16)):
            assert row[:3].tolist() == [sum(range(count)), 1001 - count, count - 1]
            assert sorted([row[3], *seen]) == list(range(count + 1))
            assert 1 <= row[4] <= count
            assert row[5] == 1


GUARDS = [
    "if i < n: out[i] += 1",
    "if not i >= n and n - 9 <= i: out[i] += a[i - 9]",
    "if 2 < i + 1 <= n: out[i - 2] += i",
    "if i > n or i < 3: return\n    out[i - 4] += i",
    "if i < n or i == 20: out[i] += 1",
    "if i < n: out[i] += 1\n    else: out[i] -= 1",
    "if i < n: out[i] += 1\n    out[i] += 5",
    "j = i\n    j = 2 * j\n    if j < n: out[i] += 1",
    "if i < n:\n        if i >= 4: out[i] += a[i - 5]",
    "if i < n + cuda.threadIdx.x: out[i] += 1",
    "if i <= n * 2**59: out[i] += 1",
]


@pytest.mark.parametrize("body", GUARDS)
def test_guards_keep_their_meaning_where_loops_are_clipped(body):
    source = f"def guarded(out, a, n):\n    i = cuda.grid(1)\n    {body}\n"
    kernel = dv.jit(source)
    for n in (-3, 0, 13):
        out, expected, a = np.zeros(24, "i8"), np.zeros(24, "i8"), ramp(24) + 1
        with dv.using(device="cpu"):
            kernel[3, 8](out, a, n)
        for i in range(24):
            scope = {"i": i}
            exec(
                source.replace("cuda.grid(1)", str(i)).replace("cuda.threadIdx.x", str(i % 8)),
                scope,
            )
            scope["guarded"](expected, a, n)
        assert_same(out, expected)
