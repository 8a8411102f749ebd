"""Kernels: time to first result in a new process, warm launch cost, a stencil and a ufunc."""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# By default Numba's idle threads spin, and take cores from the next contender.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import numpy as np
from harness import Contender, figure, print_table, race

import devferry as dv
from devferry import lang as cuda

LAUNCHES = 1000
BLOCK = 64


def axpy(out: dv.Array, x: dv.Array, factor: float) -> None:
    i = cuda.grid(1)
    if i < out.shape[0]:
        out[i] += factor * x[i]


AXPY_OPENCL = """
__kernel void axpy(__global float* out, __global const float* x, float factor, long size) {
  long i = get_global_id(0);
  if (i < size) out[i] += factor * x[i];
}
"""


def time_first_result(spec: str, shipped: str | None, keep: str | None) -> None:
    """Runs in a new process. Timing starts after the driver is open and the data is uploaded."""
    out, x = (dv.to_device(np.ones(BLOCK, "f4"), device=spec) for _ in range(2))
    stored = Path(shipped).read_bytes() if shipped else None
    start = time.perf_counter()
    kernel = pickle.loads(stored) if stored else dv.jit(axpy)
    kernel[1, BLOCK](out, x, np.float32(2))
    result = out.get()
    seconds = time.perf_counter() - start
    if not (result == 3).all() or kernel.cache_info().compiled != (0 if stored else 1):
        raise RuntimeError(f"a wrong result, or the wrong route: {kernel.cache_info()}")
    if keep:
        Path(keep).write_bytes(pickle.dumps(kernel))
    print(seconds)


def in_new_process(*arguments: str) -> float:
    """Run this script with every cache empty, including the driver's, and return its timing."""
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("DEVFERRY_CACHE_DIR", "POCL_CACHE_DIR", "XDG_CACHE_HOME"), folder)
        command = [sys.executable, __file__, *arguments]
        return float(subprocess.check_output(command, env=os.environ | caches))


def first_results(specs: list[str], rounds: int) -> None:
    rows = []
    for spec in specs:
        with tempfile.NamedTemporaryFile() as file:
            turns = [
                [
                    in_new_process("--first", spec, role, file.name)
                    for role in ("--keep", "--shipped")
                ]
                for _ in range(rounds)
            ]
        source, shipped = map(min, zip(*turns, strict=True))
        rows.append([spec, *map(figure, (1e3 * source, 1e3 * shipped, source / shipped))])
    header = ["Device", "from source", "shipped", "sooner by"]
    print_table("First result in a new process, ms", header, rows)


def warm_launches(spec: str, rounds: int) -> None:
    import pyopencl as cl
    import pyopencl.array

    device, factor, ones = dv.Device(spec), np.float32(2), np.ones(BLOCK, "f4")
    queue, kernel = dv.Queue(device), dv.jit(axpy)
    out, x = dv.to_device(ones, device=device), dv.to_device(ones, device=device)

    def ours() -> None:
        for _ in range(LAUNCHES):
            kernel[1, BLOCK, queue](out, x, factor)
        queue.synchronize()

    def ours_prepared() -> None:
        configured = kernel[1, BLOCK, queue]
        for _ in range(LAUNCHES):
            configured(out, x, factor)
        queue.synchronize()

    found = [each for platform in cl.get_platforms() for each in platform.get_devices()]
    context = cl.Context([next(each for each in found if each.name == device.name)])
    cl_queue = cl.CommandQueue(context)
    program = cl.Program(context, AXPY_OPENCL).build()
    cl_kernel, cl_typed = cl.Kernel(program, "axpy"), cl.Kernel(program, "axpy")
    cl_typed.set_scalar_arg_dtypes([None, None, np.float32, np.int64])
    cl_out, cl_x = cl.array.to_device(cl_queue, ones), cl.array.to_device(cl_queue, ones)

    def theirs() -> None:
        size = np.int64(BLOCK)
        for _ in range(LAUNCHES):
            cl_kernel(cl_queue, (BLOCK,), (BLOCK,), cl_out.data, cl_x.data, factor, size)
        cl_queue.finish()

    def theirs_prepared() -> None:
        out_memory, x_memory, sizes = cl_out.data, cl_x.data, (BLOCK,)
        for _ in range(LAUNCHES):
            cl_typed(cl_queue, sizes, sizes, out_memory, x_memory, factor, BLOCK)
        cl_queue.finish()

    def contender(run: Callable[[], None], array: Any) -> Contender:
        expected = 1 + 2 * LAUNCHES
        return Contender(run, lambda: array.set(ones), lambda: (array.get() == expected).all())

    rows = []
    styles = {"as usually written": (ours, theirs), "prepared": (ours_prepared, theirs_prepared)}
    for style, (first, second) in styles.items():
        contenders = {"devferry": contender(first, out), "PyOpenCL": contender(second, cl_out)}
        own, peer = race(contenders, rounds=10 * rounds, cold=False).values()
        rows.append(
            [style, *map(figure, (1e6 * own / LAUNCHES, 1e6 * peer / LAUNCHES, own / peer))]
        )
    title = f"Warm launch on a queue of {spec}, synchronized once in {LAUNCHES:,}, µs"
    print_table(title, ["Call", *contenders, "ratio"], rows)


@dv.jit
def smooth(out: dv.Array, a: dv.Array) -> None:
    i, j, k = cuda.grid(3)
    if 1 <= i < a.shape[0] - 1 and 1 <= j < a.shape[1] - 1 and 1 <= k < a.shape[2] - 1:
        ends = a[i - 1, j, k] + a[i + 1, j, k] + a[i, j - 1, k] + a[i, j + 1, k]
        out[i, j, k] = (ends + a[i, j, k - 1] + a[i, j, k + 1]) * np.float32(0.125)


def stencils(rounds: int) -> None:
    import numba

    @numba.njit(parallel=True)
    def smooth_numba(out: np.ndarray, a: np.ndarray) -> None:
        for i in numba.prange(1, a.shape[0] - 1):
            for j in range(1, a.shape[1] - 1):
                for k in range(1, a.shape[2] - 1):
                    ends = a[i - 1, j, k] + a[i + 1, j, k] + a[i, j - 1, k] + a[i, j + 1, k]
                    out[i, j, k] = (ends + a[i, j, k - 1] + a[i, j, k + 1]) * np.float32(0.125)

    def measure(size: int, dtype: str, block: tuple[int, int, int]) -> list[str]:
        a = np.random.default_rng(0).random((size,) * 3).astype(dtype)
        out, expected, middle = np.zeros_like(a), np.zeros_like(a), slice(1, -1)
        ends = a[:-2, middle, middle] + a[2:, middle, middle] + a[middle, :-2, middle]
        ends += a[middle, 2:, middle]
        expected[middle, middle, middle] = (
            ends + a[middle, middle, :-2] + a[middle, middle, 2:]
        ) / 8
        launch = smooth[tuple(-(-size // extent) for extent in block), block]
        views = dv.view(out), dv.view(a)
        runs = {"devferry": lambda: launch(*views), "Numba": lambda: smooth_numba(out, a)}
        contenders = {
            name: Contender(run, lambda: out.fill(0), lambda: np.array_equal(out, expected))
            for name, run in runs.items()
        }
        own, peer = race(contenders, rounds=2 * rounds, calls=5, cold=False).values()
        label = f"{dtype} {size}^3, blocks {block}"
        return [label, *map(figure, (1e3 * own, 1e3 * peer, own / peer))]

    cases = [
        (256, "float32", (8, 8, 8)),
        (256, "float32", (1, 4, 64)),
        (256, "float64", (8, 8, 8)),
        (100, "float32", (8, 8, 8)),
    ]
    rows = [measure(*case) for case in cases]
    print_table("Six-point stencil on cpu, ms", ["Case", "devferry", "Numba", "ratio"], rows)


@dv.vectorize("float32(uint8)")
def to_unit_range(level: np.uint8) -> np.float32:
    return level * np.float32(1 / 255)


def transposed_operands(specs: list[str], rounds: int) -> None:
    def measure(spec: str, shape: tuple[int, ...], axes: tuple[int, ...]) -> list[str]:
        levels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        expected = levels.transpose(axes) * np.float32(1 / 255)
        x = dv.to_device(levels, device=spec).transpose(axes)
        out, compact = dv.empty(x.shape, "f4", device=spec), dv.empty(x.shape, "u1", device=spec)

        def copy_first() -> None:
            dv.copy(compact, x)
            to_unit_range(compact, out=out)

        runs = {"direct": lambda: to_unit_range(x, out=out), "copy first": copy_first}
        contenders = {
            name: Contender(run, lambda: out.fill(0), lambda: np.array_equal(out.get(), expected))
            for name, run in runs.items()
        }
        direct, copied = race(contenders, rounds=3 * rounds).values()
        label = f"{spec}, {shape} to axes {axes}"
        return [label, *map(figure, (1e3 * direct, 1e3 * copied, direct / copied))]

    cases = [((64, 224, 224, 3), (0, 3, 1, 2)), ((4096, 4096), (1, 0))]
    rows = [measure(spec, *case) for spec in specs for case in cases]
    header = ["Case", "direct", "copy first", "ratio"]
    print_table("A ufunc from transposed uint8 to float32, ms", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--opencl", default="opencl:0", metavar="SPEC")
    for name in ("--first", "--shipped", "--keep"):
        parser.add_argument(name, help=argparse.SUPPRESS)
    arguments, _ = parser.parse_known_args()
    if arguments.first:
        time_first_result(arguments.first, arguments.shipped, arguments.keep)
        return
    first_results([arguments.opencl, "cpu"], arguments.rounds)
    warm_launches(arguments.opencl, arguments.rounds)
    stencils(arguments.rounds)
    transposed_operands(["cpu", arguments.opencl], arguments.rounds)


if __name__ == "__main__":
    main()
