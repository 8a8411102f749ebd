"""Test data, and contenders whose results are checked on the host."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from harness import Contender
from numpy.typing import NDArray

from gpu_cases.libraries import Library


def random_array(dtype: str, shape: Sequence[int], seed: int = 0) -> NDArray[Any]:
    """Return random finite numbers."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    words = np.random.default_rng(seed).bit_generator.random_raw(nbytes // 8 + 1)
    words &= np.uint64(0x3F3F3F3F3F3F3F3F)
    return words.view(np.uint8)[:nbytes].view(dtype).reshape(shape)


def compact(view: NDArray[Any]) -> NDArray[Any]:
    """Return NumPy's copy of `view` in C order. On one thread, a large transpose takes seconds."""
    out = np.empty(view.shape, view.dtype)
    with ThreadPoolExecutor() as threads:
        list(threads.map(np.copyto, np.array_split(out, 32), np.array_split(view, 32)))
    return out


def holds(library: Library, array: Any, expected: NDArray[Any]) -> bool:
    """Return whether one of the library's device arrays has exactly the expected bytes."""
    actual = np.empty(expected.shape, expected.dtype)
    library.download(array, actual)
    return np.array_equal(actual.view(np.uint8), expected.view(np.uint8))


def device_writer(
    library: Library, run: Callable[[], object], dst: Any, expected: NDArray[Any], blank: int = 0
) -> Contender:
    """Return a contender that has to leave `expected` in `dst`, which starts full of `blank`."""

    def reset() -> None:
        library.fill(dst, blank)
        library.synchronize()

    return Contender(run, reset, lambda: holds(library, dst, expected))


def repeated(library: Library, enqueue: Callable[[], object], times: int) -> Callable[[], None]:
    """Return a function that calls `enqueue` several times, with one wait at the end."""

    def run() -> None:
        for _ in range(times):
            enqueue()
        library.synchronize()

    return run
