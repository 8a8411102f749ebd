"""Hands views of a device array to a spawned worker, which checks their values and aliasing.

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

AnyArray = TypeVar("AnyArray", dv.Array, NDArray[Any])


@dataclass
class Report:
    """What the worker found. Digests are by the name of the view."""

    device: str
    received: dict[str, bytes]
    after_write: dict[str, bytes]


def take_views(whole: AnyArray) -> dict[str, AnyArray]:
    """The same expressions serve devferry and NumPy, which gives the expected values."""
    return {
        "whole": whole,
        "interior": whole[tuple(slice(1, -1) if n > 2 else slice(None) for n in whole.shape)],
        "face": whole[..., 0],
        "transposed": whole.T,
    }


def digests(views: dict[str, AnyArray]) -> dict[str, bytes]:
    return {name: hashlib.sha256(view.tobytes()).digest() for name, view in views.items()}


def reverse_in_place(views: dict[str, AnyArray]) -> None:
    """A write through one view, which the others see only if they share its memory."""
    views["transposed"][...] = views["transposed"][::-1]


def worker(views: dict[str, dv.Array]) -> Report:
    received = digests(views)
    reverse_in_place(views)
    return Report(str(views["whole"].device), received, digests(views))


def count(views: dict[str, dv.Array]) -> int:
    return len(views)


def show(label: str, nbytes: int, start: float) -> None:
    rate = nbytes / (time.perf_counter() - start) / 1e9
    print(f"{label:<22}{nbytes:>15,} bytes {rate:8.2f} GB/s")


def hand_off(host: NDArray[Any], device: dv.Device | None) -> bool:
    """Returns whether the worker saw the right values, before and after its write."""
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
        show("send through a pipe", pickled, start)
        report = pool.submit(worker, views).result()

    expected = take_views(host.astype(views["whole"].dtype))
    checks = {"values": report.received == digests(expected)}
    reverse_in_place(expected)
    checks["aliasing"] = report.after_write == digests(expected)
    for name, passed in checks.items():
        print(f"{name} in the worker, on {report.device}: {'ok' if passed else 'WRONG'}")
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
