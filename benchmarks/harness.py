"""Timing, checking and tables, shared by the benchmarks."""

import ctypes
import functools
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devferry._core import thread_count

MIB = 1 << 20

# Several times the last-level cache that one core of a current CPU can use.
FLUSH_BYTES = 128 * MIB


@dataclass(frozen=True)
class Contender:
    """One way to do a piece of work. Only `run` is timed."""

    run: Callable[[], object]
    reset: Callable[[], object]
    is_correct: Callable[[], bool]


def producer(make: Callable[[], Any], is_correct: Callable[[Any], bool]) -> Contender:
    """Return a contender that makes a new result. Freeing the result is not timed."""
    made: list[Any] = []
    return Contender(lambda: made.append(make()), made.clear, lambda: is_correct(made.pop()))


def race(
    contenders: Mapping[str, Contender], *, rounds: int, calls: int = 1, cold: bool = True
) -> dict[str, float]:
    """Return each contender's best time for one call, in seconds.

    Contenders take turns, so that a drift in the machine's speed affects all of them. In each turn
    a contender runs `calls` times, after a cache flush if `cold`, and then its result is checked.
    """
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, contender in contenders.items():
            run = contender.run
            contender.reset()
            if cold:
                flush_caches()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            best[name] = min(best[name], (time.perf_counter() - start) / calls)
            if not contender.is_correct():
                raise RuntimeError(f"{name} gave a wrong result")
    return best


def import_torch() -> ModuleType:
    """Import PyTorch, configured so that its idle threads sleep."""
    # By default they spin after each operation, and take cores from the next contender.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    import torch

    return torch


def resident_bytes(field: str) -> int:
    """Return one of Linux's memory counters for this process, such as `VmRSS`, in bytes."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def compile_library(name: str) -> ctypes.CDLL:
    """Build and load one of this folder's C++ files."""
    source = Path(__file__).with_name(name)
    flags = ["-std=c++20", "-O2", "-march=native", "-shared", "-fPIC", "-pthread"]
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, source.stem + ".so")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", binary], check=True)
        return ctypes.CDLL(str(binary))


@functools.cache
def _limit_library() -> ctypes.CDLL:
    library = compile_library("limit.cpp")
    address, size, cores = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.copy_at_limit.argtypes = [address, address, size, cores]
    library.flush_caches.argtypes = [address, size, cores]
    return library


@functools.cache
def _junk() -> NDArray[np.uint8]:
    return np.ones(FLUSH_BYTES, np.uint8)


def flush_caches() -> None:
    """Push everything out of every core's caches."""
    _limit_library().flush_caches(_junk().ctypes.data, FLUSH_BYTES, thread_count())


def copy_at_limit(dst: NDArray[np.uint8], src: NDArray[np.uint8]) -> None:
    """Copy contiguous bytes on all cores with streaming stores."""
    _limit_library().copy_at_limit(dst.ctypes.data, src.ctypes.data, dst.nbytes, thread_count())


def figure(value: float | None) -> str:
    """Format a measurement to about three digits. `None` means that it could not be taken."""
    if value is None:
        return "-"
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:.{decimals}f}"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a Markdown table that also lines up in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    print(f"\n{title}\n")
    for label, *cells in (header, rule, *rows):
        padded = [label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
        print(f"| {' | '.join(padded)} |")
    print(flush=True)
