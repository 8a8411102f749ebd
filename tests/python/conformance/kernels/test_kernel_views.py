"""Slices and records. Each function also runs as plain Python, on NumPy's arrays."""

import functools
import pickle
import random
import re

import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from devferry import lang as cuda
from random_programs import random_record, random_subscript, record_paths
from support import ramp

FIELDS = [("id", "i2"), ("mass", "f8"), ("at", "f4", 3), ("z", "c8"), ("alive", "?")]
FIELDS += [("name", "U3"), ("cell", [("row", "u1"), ("sums", "i8", (2, 2))]), ("h", "f2")]
PACKED, ALIGNED = np.dtype(FIELDS), np.dtype(FIELDS, align=True)


@pytest.fixture(params=[1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))])
def seed(request):
    return request.param


def particles(dtype, count=5):
    array = np.zeros(count, dtype).view(np.recarray)
    array.id, array.mass, array.z = np.arange(count), np.arange(count) / 3, np.arange(count) + 2j
    array.at, array.cell.sums = ramp(count, 3), ramp(count, 2, 2)
    array.name, array.alive, array.h = [f"n{i}" for i in range(count)], True, 0.1
    return array


def check_like_python(device, function, kernel, *arrays):
    on_device = [dv.to_device(np.asarray(each), device=device) for each in arrays]
    pickle.loads(pickle.dumps(kernel))[1, 1](*on_device)
    function(*arrays)
    for actual, expected in zip(on_device, arrays, strict=True):
        np.testing.assert_array_equal(actual.get(), expected)


@functools.cache
def slicing_case(seed, boundscheck):
    rng, lines = random.Random(seed), []
    for k in range(12):
        subscript = random_subscript(rng, (5, 6, 7))
        lines += [f"v0 = a{subscript}", f"out[{k}, 0], out[{k}, 1] = v0.size, v0.ndim"]
        rank = eval(f"a{subscript}", {"a": ramp(5, 6, 7), "n": range(-9, 10)}).ndim
        lines += [f"{'    ' * d}for v{d + 1} in v{d}:" for d in range(rank)]
        lines += [f"{'    ' * rank}out[{k}, 2] = (out[{k}, 2] * 3 + v{rank}) % 10007"]
        lines += [f"b{random_subscript(rng, (5, 6, 7))} += {k + 1}"]
    source = "def slices(out, a, b, n):\n" + "".join(f"    {line}\n" for line in lines)
    scope = {}
    exec(source, scope)
    return scope["slices"], dv.jit(source, boundscheck=boundscheck)


@pytest.mark.parametrize("boundscheck", [False, True])
def test_random_slices(device, seed, boundscheck):
    a = ramp(5, 6, 7, dtype="i8")
    arrays = np.zeros((12, 3), "i8"), np.asfortranarray(a) if boundscheck else a, a.copy()
    check_like_python(device, *slicing_case(seed, boundscheck), *arrays, np.arange(-9, 10))


def slice_assignments(m, rows, z):
    m[0] = m[3]
    m[1, ::-1] = rows[0]
    m[2:, 1:3] = rows[1, :2]
    m[4:] -= rows[1:]
    last = m[-1]
    last *= 2
    rows[0, :3] = (7, 8.5, m.T[1, 0])
    first, second = rows[:, 0]
    rows[1, 9:] = first
    np.multiply(m[0], second, rows[1])
    z.imag[1:] = z.real[0] + m[::2].strides[0] + m[1:].nbytes + m.shape[1:][0]


SLICE_ASSIGNMENTS = dv.jit(slice_assignments)


def test_slice_assignments(device):
    arrays = ramp(5, 4, dtype="f4"), ramp(2, 4, dtype="f8") + 0.5, np.arange(3) + 1j
    check_like_python(device, slice_assignments, SLICE_ASSIGNMENTS, *arrays)


@dv.jit(boundscheck=True)
def out_of_range(a, records, case):
    if case == 0:
        a[1:, 4][None][0, 0] = 1
    elif case == 1:
        a[1:3][2, 0] = 1
    elif case == 2:
        records[5].cell.sums[1:][0, 0] = 1
    elif case == 3:
        a[0, :3] = records[0].cell.sums[0]
    else:
        _, _ = a[0]


@pytest.mark.parametrize(
    ("case", "message"),
    list(enumerate(["4 .* axis 1", "2 .* size 2", "5 .* size 5", "size 2", "size 2"])),
)
def test_a_view_is_bounds_checked_and_a_bad_one_writes_nothing(device, case, message):
    a, records = ramp(5, 4), particles(PACKED)
    with dv.using(device=device), pytest.raises(IndexError, match=message):
        out_of_range[1, 1](a, np.asarray(records), case)
    np.testing.assert_array_equal(a, ramp(5, 4))
    np.testing.assert_array_equal(records, particles(PACKED))


def use_records(all_, out):
    def push(p, by):
        p.at[:] += by
        p["cell"]["sums"][1, 0] -= p.id
        return p

    all_[0] = all_[4]
    held = push(all_[1], 2)
    held.mass *= 3
    all_[2].at = all_[3].at
    all_[2].z += 1j
    all_.cell.row[::2] = 9
    all_["alive"][3] = False
    all_[3].h = all_[3].h * 3
    for i, p in enumerate(all_):
        out[i] = p.mass + p.at[2] + p.z.imag + p.alive + p[0] + p.cell.sums[1, 0]
    all_[3:] = all_[0] if out[0] > 1 else all_[1]


USE_RECORDS = dv.jit(use_records)


@pytest.mark.parametrize(
    "dtype", [PACKED, ALIGNED, ALIGNED.newbyteorder()], ids=["packed", "aligned", "swapped"]
)
def test_records(device, dtype):
    check_like_python(device, use_records, USE_RECORDS, particles(dtype), np.zeros(5))


@functools.cache
def record_case(seed):
    rng = random.Random(seed)
    dtype = random_record(rng, 2)
    lines = [f"b[0]{path} = a[{k % 3}]{path}" for k, path in enumerate(record_paths(dtype))]
    lines += [
        f"b[1:]{path} = a[2]{path}" for path in record_paths(dtype) if not re.search(r"\d", path)
    ]
    lines += ["a[1] = b[0]"]
    source = "def fields(a, b):\n" + "".join(f"    {line}\n" for line in lines)
    scope = {}
    exec(source, scope)
    return dtype, scope["fields"], dv.jit(source)


@pytest.mark.parametrize("variant", range(3))
def test_random_records(device, seed, variant):
    dtype, function, kernel = record_case(3 * seed + variant)
    a = np.zeros(3, dtype)
    for k, path in enumerate(record_paths(dtype)):
        for i in range(3):
            exec(f"a[{i}]{path} = {(7 * k + i) % 100 + 1}", {"a": a})
    check_like_python(device, function, kernel, a, np.zeros(3, dtype))


TABLE = np.asarray(particles(PACKED))
ONE = TABLE[2]


@cuda.jit
def records_in_every_space(out, one, weights):
    i = cuda.threadIdx.x
    tile, own = cuda.shared.array(4, PACKED), cuda.local.array(1, out.dtype)
    own[0] = cuda.const.array_like(TABLE)[i]
    own[0].mass += ONE.id + one.id
    tile[i] = own[0]
    cuda.syncthreads()
    out[i] = tile[3 - i]
    cuda.atomic.add(weights.mass, 1, tile[i].id)
    if i == 0:
        one.mass = -1


def test_records_in_every_space_and_one_passed_alone(device):
    out, alone = dv.zeros(9, PACKED, device=device), np.asarray(particles(ALIGNED))
    weights = dv.zeros(2, ALIGNED, device=device)
    pickle.loads(pickle.dumps(records_in_every_space))[1, 4](out[1::2], alone[3], weights)
    expected = TABLE[3::-1].copy()
    expected["mass"] += 5
    np.testing.assert_array_equal(out.get()[1::2], expected)
    assert (alone["mass"][3], weights.get()["mass"].tolist()) == (-1, [0, 6])


@cuda.jit
def bump(points):
    points[cuda.grid(1)].y += 1


@pytest.mark.parametrize("offset", [0, 1, 4, 12])
def test_records_at_any_address(device, offset):
    dtype = np.dtype([("x", "f4"), ("y", "f4"), ("z", "f4")])
    memory = dv.zeros(64, "u1", device=device)
    points = dv.Array(3, dtype, buffer=memory.buffer, offset=offset)
    bump[1, 3](points)
    assert points.get().tolist() == [(0, 1, 0)] * 3


PARTICLE = cuda.from_dtype(PACKED)


@dv.vectorize([cuda.float64(PARTICLE, cuda.bfloat16)])
def momentum(p, scale):
    return p.mass * p.at[1] * scale


@dv.vectorize([PARTICLE(PARTICLE, PARTICLE)])
def heavier(p, q):
    return p if p.mass > q.mass else q


def test_records_in_ufuncs(device):
    p, half = TABLE, ml_dtypes.bfloat16(0.5)
    on_device = dv.to_device(p, device=device)
    np.testing.assert_array_equal(momentum(on_device, half).get(), p["mass"] * p["at"][:, 1] / 2)
    np.testing.assert_array_equal(heavier(on_device, p[::-1]).get(), p[[4, 3, 2, 3, 4]])
    np.testing.assert_array_equal(heavier(p, p[3], device=device), p[[3, 3, 3, 3, 4]])
    with pytest.raises(TypeError, match="has no loop"):
        momentum(particles(ALIGNED), half)


@cuda.jit
def shift(x, y):
    x[1:] = y[:-1]


@cuda.jit
def double_rows(x, y):
    np.add(y[cuda.grid(1)], y[cuda.grid(1)], x[cuda.grid(1)])


def test_a_launch_refuses_overlapping_arguments_that_a_slice_assignment_would_spoil(device):
    a = dv.to_device(ramp(3, 4), device=device)
    for kernel, x, y in [(shift, a[0], a[0]), (double_rows, a[:, 1:], a[:, :-1])]:
        with pytest.raises(ValueError, match=r"arguments 1 and 2 .* overlap"):
            pickle.loads(pickle.dumps(kernel))[1, 1](x, y)
    double_rows[1, 3](a, a)
    shift[1, 1](a[:, 0], a[:, 1])
    assert a.get().tolist() == [[0, 2, 4, 6], [2, 10, 12, 14], [10, 18, 20, 22]]


UNION = np.dtype({"names": ["real", "bits"], "formats": ["f4", "i4"], "offsets": [0, 0]})


@cuda.jit
def two_types(out, wide, half, unions):
    reals, bits = cuda.shared.array(0, np.float32), cuda.shared.array(0, np.int32)
    bits[0] = unions[0].bits = 1
    reals[out[3]] = unions[out[3]].real = 2
    out[:3] = bits[0], unions[0].bits, 2**60 + 1
    out[3:] = (out[2], 0.0)
    wide[1:] = (0.1, half)


def test_memory_used_as_two_types_and_tuples_of_mixed_types(device):
    out, wide = dv.zeros(5, "i8", device=device), np.zeros(3)
    two_types[1, 1, None, 16](out, wide, np.float16(2), np.zeros(1, UNION))
    assert (out.get().tolist(), wide.tolist()) == ([2**30] * 2 + [2**60 + 1] * 2 + [0], [0, 0.1, 2])
