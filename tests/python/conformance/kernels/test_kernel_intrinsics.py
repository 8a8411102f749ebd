"""Atomics, votes, fences, dynamic shared memory and random numbers."""

import functools
import operator
import pickle

import numpy as np
import pytest

import devferry as dv
from devferry import lang as cuda
from devferry.lang import random

INTEGERS = ["int32", "uint32", "int64", "uint64"]
FLOATS = ["float32", "float64"]
ATOMICS = {
    "sub": (operator.sub, INTEGERS + FLOATS),
    "and_": (operator.and_, INTEGERS),
    "or_": (operator.or_, INTEGERS),
    "xor": (operator.xor, INTEGERS),
    "inc": (lambda old, limit: old.dtype.type(0) if old >= limit else old + 1, INTEGERS[1::2]),
    "dec": (lambda old, limit: limit if old == 0 or old > limit else old - 1, INTEGERS[1::2]),
    "nanmin": (np.fmin, INTEGERS + FLOATS),
    "nanmax": (np.fmax, INTEGERS + FLOATS),
}
THREADS = 16


@functools.cache
def atomics_kernel(dtype):
    """Each thread applies each operation to one global cell, and to one in its block."""
    names = [name for name, (_, types) in ATOMICS.items() if dtype in types]
    lines = ["t, b = threadIdx.x, blockIdx.x", f"tile = shared.array({len(names)}, {dtype})"]
    lines += ["if t == 0:", "    tile[:] = start", "syncthreads()"]
    for k, name in enumerate(names):
        lines += [f"olds[{k}, b, t] = atomic.{name}(tile, {k}, values[{k}, t])"]
        lines += [f"atomic.{name}(cells, ({k}, 0), values[{k}, t])"]
    lines += ["syncthreads()", "if t == 0:", "    cells[:, 1 + b] = tile"]
    source = "def atomics(cells, olds, start, values):\n" + "".join(f"    {x}\n" for x in lines)
    return names, dv.jit(source)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_atomics(device, dtype):
    names, kernel = atomics_kernel(dtype)
    rng = np.random.default_rng(0)
    values = rng.integers(-(2**10), 2**10, (len(names), THREADS)).astype(dtype)
    start = np.full(len(names), -3).astype(dtype)
    for k, name in enumerate(names):
        if name in ("inc", "dec"):
            values[k] = 6
        elif name == "and_":
            values[k] = ~(1 << rng.integers(20, size=THREADS))
        elif name.startswith("nan") and dtype in FLOATS:
            start[k] = values[k, ::3] = np.nan
    cells = np.repeat(start[:, None], 4, axis=1)
    olds = np.zeros((len(names), 3, THREADS), dtype)
    with dv.using(device=device):
        kernel[3, THREADS](cells, olds, start, values)
    for k, name in enumerate(names):
        with np.errstate(over="ignore"):
            once, thrice = (
                functools.reduce(ATOMICS[name][0], np.tile(values[k], n), start[k]) for n in (1, 3)
            )
        np.testing.assert_array_equal(cells[k], [thrice, once, once, once], name)
        assert (np.isclose(olds[k], start[k], 0, 0, equal_nan=True)).any(axis=1).all(), name


@cuda.jit
def last_block_sums(partial, tickets, total, winners):
    """The block that takes the last ticket may read what the others published before theirs."""
    block = cuda.blockIdx.x
    cuda.atomic.exch(partial, block, block + 1)
    cuda.threadfence()
    if cuda.atomic.inc(tickets, 0, cuda.gridDim.x - 1) == cuda.gridDim.x - 1:
        cuda.threadfence_system()
        for i in range(len(partial)):
            total[0] += cuda.atomic.add(partial, i, 0)
    cuda.threadfence_block()
    if cuda.atomic.compare_and_swap(winners, 0, block + 1) == 0:
        cuda.atomic.add(winners, 1, 1)


def test_fences_and_compare_and_swap(device):
    partial, tickets, total, winners = (dv.zeros(n, "u4", device=device) for n in (40, 1, 1, 2))
    last_block_sums[40, 1](partial, tickets, total, winners)
    assert (total.item(), tickets.item(), winners.get()[1]) == (820, 0, 1)


@cuda.jit
def votes(out, flags, n):
    i = cuda.grid(1)
    if i >= n:
        return
    out[i, 0] = cuda.syncthreads_count(flags[i])
    out[i, 1] = cuda.syncthreads_and(flags[i])
    out[i, 2] = cuda.syncthreads_or(flags[i] > 1)
    left = flags[i]
    while cuda.syncthreads_or(left > 0):
        left -= 1
        out[i, 3] += 1


def test_votes_count_only_threads_that_have_not_returned(device):
    flags = np.array([[0] * 8, [1] * 8, [0, 3, 0, 1, 0, 0, 2, 0], [1, 2, 1, 0, 0, 0, 0, 9]])
    out = dv.zeros((32, 4), "i8", device=device)
    votes[4, 8](out, flags.ravel(), 27)
    expected = np.repeat([[0, 0, 0, 0], [8, 1, 0, 1], [3, 0, 1, 3], [3, 1, 1, 2]], 8, axis=0)
    expected[27:] = 0
    np.testing.assert_array_equal(out.get(), expected)


@cuda.jit(device=True)
def counts_after(count):
    return cuda.shared.array(0, np.int32)[2 * count :]


@cuda.jit
def reverse_blocks(a, sizes):
    t, n = cuda.threadIdx.x, cuda.blockDim.x
    values, fixed = cuda.shared.array(0, a.dtype), cuda.shared.array(64, np.int32)
    sizes[cuda.grid(1)] = values.size
    if values.size >= 2 * n:
        values[t], counts_after(n)[t], fixed[t] = a[cuda.grid(1)], t, 100
        cuda.syncthreads()
        a[cuda.grid(1)] = values[n - 1 - t] + counts_after(n)[n - 1 - t] + fixed[n - 1 - t]


@pytest.mark.parametrize(("threads", "nbytes"), [(4, 64), (32, 519), (4, 24 * 1024), (4, 0)])
def test_dynamic_shared_memory(device, queue, threads, nbytes):
    a = np.arange(3.0 * threads).reshape(3, threads)
    expected = (a + np.arange(threads) + 100)[:, ::-1] if nbytes else a
    for launch in (
        reverse_blocks[3, threads, queue, nbytes],
        pickle.loads(pickle.dumps(reverse_blocks.forall(a.size, threads, 0, nbytes))),
    ):
        on_device, sizes = dv.to_device(a.ravel(), device=device), np.zeros(a.size, "i8")
        launch(on_device, sizes)
        queue.synchronize()
        np.testing.assert_array_equal(on_device.get(), expected.ravel())
        assert set(sizes) == {nbytes // 8}


HAND_WRITTEN = dv.Kernel(
    """
    DV_KERNEL void turn(DV_ARRAY(dv_f16, 1, a), dv_f16 scale, DV_DYNAMIC_SHARED_PARAMETER) {
      DV_IN_SHARED float* tile = (DV_IN_SHARED float*)DV_DYNAMIC_SHARED;
      tile[DV_GRID(0)] = dv_f32_from_f16(DV_AT1(a, DV_GRID(0))) * dv_f32_from_f16(scale);
      DV_BARRIER();
      DV_AT1(a, DV_GRID(0)) = dv_f16_from_f32(tile[DV_DYNAMIC_SHARED_BYTES / 4 - 1 - DV_GRID(0)]);
    }
    """,
    "turn",
    "void(float16[:], float16)",
    language="portable",
)


def test_hand_written_source_has_dynamic_shared_memory_and_halves(device):
    a = dv.to_device(np.arange(4, dtype="f2"), device=device)
    HAND_WRITTEN[1, 4, None, 16](a, 0.1)
    np.testing.assert_array_equal(a.get(), np.arange(4, dtype="f2")[::-1] * np.float16(0.1))


@cuda.jit
def scalar_intrinsics(out, x, h):
    out[0], out[1] = cuda.fma(x, x, -1.0), cuda.cbrt(-27.0 * x / x)
    out[2], out[3] = cuda.fp16.hfma(h, h, 1), cuda.fp16.hmax(np.nan, h)
    out[4], out[5] = cuda.fp16.hrsqrt(x * 4), cuda.fp16.hle(h, 0.1)
    out[6] = cuda.fp16.hfma(x + 2**-10, x - 2**-10, 2050)


def test_scalar_intrinsics(device):
    out, h = dv.zeros(7, "f8", device=device), np.float16(0.1)
    scalar_intrinsics[1, 1](out, 1 + 2.0**-30, h)
    expected = [2.0**-29 + 2.0**-60, -3, np.float16(float(h) ** 2 + 1), h, 0.5, 1, 2050]
    np.testing.assert_allclose(out.get(), expected, rtol=1e-15)


@cuda.jit
def draw(states, out):
    i = cuda.grid(1)
    for row in out[i]:
        row[0] = random.xoroshiro128p_uniform_float32(states, i)
        row[1] = random.xoroshiro128p_uniform_float64(states, i)
        row[2] = random.xoroshiro128p_normal_float32(states, i)
        row[3] = random.xoroshiro128p_normal_float64(states, i)


@functools.cache
def numbas_streams(seed, start):
    """From Numba's own generator, which is compiled for the CPU."""
    from numba.cuda import random as theirs

    states = np.empty(11, theirs.xoroshiro128p_dtype)
    theirs.init_xoroshiro128p_states_cpu(states, seed, start)
    first = states.copy()
    names = [f"xoroshiro128p_{a}_float{b}" for a in ("uniform", "normal") for b in (32, 64)]
    draws = [
        getattr(theirs, name)(states, i) for i in range(11) for _ in range(6) for name in names
    ]
    return first, np.reshape(draws, (11, 6, 4)), states


@pytest.mark.parametrize(("seed", "start"), [(1, 0), (-5, 37)])
def test_random_streams_are_numbas_and_resume_from_a_checkpoint(device, tmp_path, seed, start):
    first, expected, last = numbas_streams(seed, start)
    out = dv.zeros(expected.shape, "f8", device=device)
    with dv.using(device=device):
        states = random.create_xoroshiro128p_states(11, seed, start)
        np.testing.assert_array_equal(states.get(), first)
        draw[1, 11](states, out[:, :2])
        dv.save(tmp_path / "state", {"states": states, "step": draw})
        resumed = dv.load(tmp_path / "state", trust_code=True)
    resumed["step"][1, 11](resumed["states"], out[:, 2:])
    np.testing.assert_array_equal(resumed["states"].get(), last)
    np.testing.assert_array_equal(out.get()[..., :2], expected[..., :2])
    np.testing.assert_allclose(out.get()[..., 2], expected[..., 2], atol=2e-6)
    np.testing.assert_allclose(out.get()[..., 3], expected[..., 3], atol=1e-14)


def test_a_far_subsequence_is_reached_at_once(device):
    with dv.using(device=device):
        early, late = (random.create_xoroshiro128p_states(4, 7, 2**50 + k).get() for k in (-2, 0))
        assert random.create_xoroshiro128p_states(0, 7).shape == (0,)
        with pytest.raises(TypeError, match="xoroshiro128p_dtype"):
            random.init_xoroshiro128p_states(np.zeros(4), 7)
    np.testing.assert_array_equal(early[2:], late[:2])
