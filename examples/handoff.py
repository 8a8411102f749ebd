"""Hands views of a device array to a spawned worker, as a pickle and in shared memory.

A compiled stencil follows, whose work the worker resumes.

usage: python handoff.py [ARRAY.npy] [DEVICE]
"""

import argparse
import hashlib
import multiprocessing
import pickle
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import devferry as dv
from devferry import lang

AnyArray = TypeVar("AnyArray", dv.Array, NDArray[Any])
STEPS = 4


@dataclass
class Report:
    """What the worker found. The digests are keyed by the name of the view."""

    device: str
    received: dict[str, bytes]
    after_write: dict[str, bytes]


def take_views(whole: AnyArray) -> dict[str, AnyArray]:
    """Takes the same views of a devferry or NumPy array. NumPy's give the expected values."""
    return {
        "whole": whole,
        "interior": whole[tuple(slice(1, -1) if n > 2 else slice(None) for n in whole.shape)],
        "face": whole[..., 0],
        "transposed": whole.T,
    }


def digests(views: dict[str, AnyArray]) -> dict[str, bytes]:
    return {name: hashlib.sha256(view.tobytes()).digest() for name, view in views.items()}


def reverse_in_place(views: dict[str, AnyArray]) -> None:
    """Writes through one view. The other views see the write only if they share its memory."""
    views["transposed"][...] = views["transposed"][::-1]


def receive(message: dict[str, dv.Array] | dv.Shared) -> dict[str, dv.Array]:
    views: dict[str, dv.Array] = message.open() if isinstance(message, dv.Shared) else message
    return views


def worker(message: dict[str, dv.Array] | dv.Shared) -> Report:
    views = receive(message)
    received = digests(views)
    reverse_in_place(views)
    return Report(str(views["whole"].device), received, digests(views))


@dv.jit
def diffuse(new: Any, old: Any) -> None:
    k, j, i = lang.grid(3)
    if 1 <= i < old.shape[0] - 1 and 1 <= j < old.shape[1] - 1 and 1 <= k < old.shape[2] - 1:
        ends = old[i - 1, j, k] + old[i + 1, j, k] + old[i, j - 1, k] + old[i, j + 1, k]
        new[i, j, k] = (ends + old[i, j, k - 1] + old[i, j, k + 1]) / 6


def diffuse_in_numpy(field: NDArray[Any], steps: int) -> NDArray[Any]:
    field, inner = field.copy(), slice(1, -1)
    for _ in range(steps):
        ends = field[:-2, inner, inner] + field[2:, inner, inner] + field[inner, :-2, inner]
        ends = ends + field[inner, 2:, inner] + field[inner, inner, :-2] + field[inner, inner, 2:]
        field[inner, inner, inner] = ends / 6
    return field


@dataclass
class Simulation:
    """A computation in progress: its state, and the kernel that advances it."""

    field: dv.Array
    scratch: dv.Array
    kernel: dv.Kernel

    def advance(self, steps: int) -> None:
        block = (32, 4, 1)
        grid = [-(-n // size) for n, size in zip(self.field.shape[::-1], block, strict=True)]
        for _ in range(steps):
            self.kernel[grid, block](self.scratch, self.field)
            self.field, self.scratch = self.scratch, self.field


def resume(simulation: Simulation) -> tuple[NDArray[Any], int]:
    simulation.advance(STEPS)
    return simulation.field.get(), simulation.kernel.cache_info().compiled


def hand_off_simulation(pool: ProcessPoolExecutor, host: NDArray[Any], device: dv.Device) -> bool:
    """Runs half the steps here and half in the worker.

    If `host` is not a 3-D array of real numbers, a random field is used instead.
    """
    if host.ndim != 3 or host.dtype.kind not in "biuf":
        host = np.random.default_rng(0).random((32, 32, 32))
    start = np.ascontiguousarray(host, np.float32)
    field = dv.to_device(start, device=device)
    simulation = Simulation(field, field.copy(), diffuse)
    simulation.advance(STEPS)
    result, compiled = pool.submit(resume, simulation).result()
    print(f"stencil: {STEPS} steps here, {STEPS} in the worker, which compiled {compiled} programs")
    return np.allclose(result, diffuse_in_numpy(start, 2 * STEPS), rtol=1e-5, equal_nan=True)


def count(message: dict[str, dv.Array] | dv.Shared) -> int:
    return len(receive(message))


def show(label: str, nbytes: int, start: float) -> float:
    seconds = time.perf_counter() - start
    print(f"{label:<22}{nbytes:>15,} bytes {nbytes / seconds / 1e9:8.2f} GB/s")
    return seconds


def hand_off_shared(
    pool: ProcessPoolExecutor, views: dict[str, dv.Array], pickle_seconds: float
) -> list[Report]:
    """Returns the worker's report, and one of what this process sees before and after it."""
    try:
        for label in ("share, first time", "share, warm"):
            start = time.perf_counter()
            with dv.share(views) as handle:
                pool.submit(count, handle).result()
            seconds = show(label, views["whole"].nbytes, start)
    except dv.DeviceError as error:
        print(f"not shared: {error}")
        return []
    with dv.share(views) as handle:
        times = f"{pickle_seconds * 1e3:.1f} ms as a pickle, {seconds * 1e3:.1f} ms shared"
        print(f"difference: {times}, {pickle_seconds / seconds:.1f} times sooner")
        ours = handle.open()
        before = digests(ours)
        report = pool.submit(worker, handle).result()
    return [report, Report(str(ours["whole"].device), before, digests(ours))]


def hand_off(host: NDArray[Any], device: dv.Device | None) -> bool:
    """Returns whether the worker both received and computed the right values."""
    device = dv.zeros(1, "uint8", device=device).device  # Opens the driver outside the timing.
    print(f"{host.dtype} {host.shape} on {device} ({device.name})")
    start = time.perf_counter()
    views = take_views(dv.to_device(host, device=device))
    show("upload", host.nbytes, start)

    for name, view in views.items():
        out = np.ones(view.shape, view.dtype)  # Touches its pages outside the timing.
        start = time.perf_counter()
        view.get(out)
        show(f"download {name}", view.nbytes, start)

    start = time.perf_counter()
    pickled = len(pickle.dumps(views, protocol=5))
    show("pickle all views", pickled, start)
    print(f"{'  as separate copies':<22}{sum(view.nbytes for view in views.values()):>15,} bytes")

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(count, {"warm-up": dv.zeros(1, "uint8", device=device)}).result()
        start = time.perf_counter()
        pool.submit(count, views).result()
        seconds = show("send through a pipe", pickled, start)
        reports = [pool.submit(worker, views).result(), *hand_off_shared(pool, views, seconds)]
        continued = hand_off_simulation(pool, host, device)

    expected = take_views(host.astype(views["whole"].dtype))
    checks = {"values": all(each.received == digests(expected) for each in reports)}
    reverse_in_place(expected)
    checks["aliasing"] = all(each.after_write == digests(expected) for each in reports)
    checks["stencil"] = continued
    for name, passed in checks.items():
        print(f"{name} in the worker, on {reports[0].device}: {'ok' if passed else 'WRONG'}")
    return all(checks.values())


def load(path: str | None) -> NDArray[Any]:
    if path is None:
        return np.random.default_rng(0).random((256, 256, 256), dtype=np.float32)
    host: NDArray[Any] = np.atleast_1d(np.load(path))
    if host.size == 0:
        raise ValueError(f"{path} has no elements")
    return host


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="a .npy file (default: 64 MiB of random float32)")
    parser.add_argument("device", nargs="?", help="such as cpu or opencl:0 (default: a GPU or cpu)")
    arguments = parser.parse_args()
    path, spec = arguments.file, arguments.device
    if path is not None and spec is None and not path.endswith(".npy"):
        path, spec = None, path
    try:
        host, device = load(path), None if spec is None else dv.Device(spec)
    except (OSError, EOFError, ValueError, dv.DeviceError) as error:
        parser.error(str(error))
    return 0 if hand_off(host, device) else 1


if __name__ == "__main__":
    sys.exit(main())
