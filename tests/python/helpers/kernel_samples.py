"""Kernels that several tests use, written as they would be for Numba."""

import collections
import enum

import ml_dtypes
import numpy as np

import devferry as dv
from devferry import lang as cuda

TILE = 8
WIDTH = 64


@cuda.jit
def tiled_product(a, b, c):
    tile_a = cuda.shared.array(shape=(TILE, TILE), dtype=np.float32)
    tile_b = cuda.shared.array(shape=(TILE, TILE), dtype=np.float32)
    x, y = cuda.grid(2)
    tx, ty = cuda.threadIdx.x, cuda.threadIdx.y
    total = np.float32(0.0)
    for start in range(0, a.shape[1], TILE):
        tile_a[ty, tx] = a[y, start + tx] if y < a.shape[0] and start + tx < a.shape[1] else 0
        tile_b[ty, tx] = b[start + ty, x] if x < b.shape[1] and start + ty < b.shape[0] else 0
        cuda.syncthreads()
        for k in range(TILE):
            total += tile_a[ty, k] * tile_b[k, tx]
        cuda.syncthreads()
    if y < c.shape[0] and x < c.shape[1]:
        c[y, x] = total


@cuda.jit(device=True)
def block_sum(value):
    partial = cuda.shared.array(WIDTH, np.int64)
    me = cuda.threadIdx.x
    partial[me] = value
    cuda.syncthreads()
    step = cuda.blockDim.x // 2
    while step > 0:
        if me < step:
            partial[me] += partial[me + step]
        cuda.syncthreads()
        step //= 2
    return partial[0]


@cuda.jit
def reduce_blocks(values, sums):
    own = 0
    for i in range(cuda.grid(1), len(values), cuda.gridsize(1)):
        own += values[i]
    total = block_sum(own)
    if cuda.threadIdx.x == 0:
        sums[cuda.blockIdx.x] = total


@cuda.jit
def histogram(values, counts):
    own = cuda.shared.array(256, counts.dtype)
    for k in range(cuda.threadIdx.x, 256, cuda.blockDim.x):
        own[k] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), values.size, cuda.gridsize(1)):
        cuda.atomic.add(own, values[i], 1)
    cuda.syncthreads()
    for k in range(cuda.threadIdx.x, 256, cuda.blockDim.x):
        cuda.atomic.add(counts, k, own[k])


def escape_time(c, limit):
    z = 0
    for count in range(limit):
        z = z * z + c
        if z.real * z.real + z.imag * z.imag >= 4:
            return count
    return limit


escape_time_on_device = cuda.jit(escape_time, device=True)


@cuda.jit
def mandelbrot(image, corner, step, limit):
    row, column = cuda.grid(2)
    if row < image.shape[0] and column < image.shape[1]:
        image[row, column] = escape_time_on_device(corner + complex(column, row) * step, limit)


@cuda.jit
def stencil(out, a):
    k, j, i = cuda.grid(3)
    if 1 <= i < a.shape[0] - 1 and 1 <= j < a.shape[1] - 1 and 1 <= k < a.shape[2] - 1:
        ends = a[i - 1, j, k] + a[i + 1, j, k] + a[i, j - 1, k] + a[i, j + 1, k]
        out[i, j, k] = (ends + a[i, j, k - 1] + a[i, j, k + 1]) / 6


@cuda.jit
def add(out, a, b):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = a[i] + b[i]


PORTABLE_SCALE = """
DV_KERNEL void scale(DV_ARRAY(float, 2, matrix), DV_GLOBAL const float* factors, int shift) {
  dv_i64 column = DV_GRID(0), row = DV_GRID(1);
  if (row < DV_SHAPE(matrix, 0) && column < DV_SHAPE(matrix, 1)) {
    DV_AT2(matrix, row, column) = DV_AT2(matrix, row, column) * factors[row] + shift * SIGN;
  }
}
"""


def portable_scale():
    signature = "void(float32[:, :], const float32*, int32)"
    return dv.Kernel(PORTABLE_SCALE, "scale", signature, language="portable", options=["-DSIGN=-1"])


def travellers():
    """A new instance of each kind of picklable kernel object, defined in a closure."""
    offset, table = np.int16(10), np.array([3, 1, 4], "u1")

    @dv.jit(device=True)
    def bump(x, by=offset):
        return x + by + table[-1]

    @dv.jit("void(intp[:])")
    def declared(a):
        """Bumps each element."""
        i = cuda.grid(1)
        if i < a.size:
            a[i] = bump(a[i])

    @dv.jit
    def inferred(a):
        i = cuda.grid(1)
        if i < a.size:
            a[i] = bump(a[i])

    @dv.vectorize(["intp(intp)", "float64(float64)"])
    def ufunc(x):
        return 3 * bump(x)

    return {
        "declared": declared,
        "inferred": inferred,
        "configured": inferred[5, 8],
        "forall": declared.forall(4),
        "function": bump,
        "ufunc": ufunc,
        "written": portable_scale(),
    }


def traveller_with_records():
    """A launch that has every stored form that `travellers()` lacks."""
    Sign = enum.Enum("Sign", {"plus": 1, "minus": -1})
    limits = collections.namedtuple("Limits", "low high")(1, 2)
    table = np.array([(1, 0.5), (2, 1.5)], [("id", "u1"), ("weight", "f2")])
    tenth = ml_dtypes.bfloat16(0.1)

    @dv.jit
    def kernel(records, pair, sign):
        tile, bounds = cuda.shared.array(0, table.dtype), limits
        tile[0] = table[1]
        tile[0].weight += tenth * pair[1] + bounds.high + tile.size
        tile[0].id = cuda.popc(pair[0]) + (Sign.plus if sign is None else Sign.minus).value
        records[0] = tile[0]

    return kernel[1, 1, None, 6]


def check_traveller_with_records(launch, device):
    for pair in ((7, 10), (np.uint8(7), 10.0)):
        records = dv.zeros(1, [("id", "u1"), ("weight", "f2")], device=device)
        launch(records, pair, None)
        assert records.get()["id"] == 4
        assert abs(records.get()["weight"] - 6.5) < 0.01


def check_travellers(things, device):
    """Checks that each object from `travellers()` gives the right values on `device`."""
    launches = [things["declared"][1, 4], things["inferred"][5, 8]]
    for launch in [*launches, things["configured"], things["forall"]]:
        a = dv.to_device([0, 1, 2, 3], device=device)
        launch(a)
        assert a.get().tolist() == [14, 15, 16, 17]
    assert (things["configured"].griddim, things["configured"].blockdim) == ((5, 1, 1), (8, 1, 1))

    for values in ([1, 2], [0.5, 1.5]):
        result = things["ufunc"](dv.to_device(values, device=device)).get()
        assert result.dtype == np.array(values).dtype
        assert result.tolist() == [3 * (value + 14) for value in values]

    matrix = dv.to_device(np.ones((2, 3), "f4"), device=device)
    things["written"][1, (4, 2)](matrix, np.array([2, 3], "f4"), 1)
    assert matrix.get().tolist() == [[1, 1, 1], [2, 2, 2]]
