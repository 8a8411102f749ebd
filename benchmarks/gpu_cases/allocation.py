"""Loops that allocate an array and drop the previous one."""

from collections.abc import Callable
from functools import partial
from typing import Any

from harness import MIB, Contender, producer

from gpu_cases.bench import Bench, Race
from gpu_cases.contenders import holds, random_array
from gpu_cases.libraries import Library

STEPS = 200
SIZES = {"4 KiB": 4096, "16 MiB": 16 * MIB}


def _loop(library: Library, step: Callable[[Any], Any], first: Any, steps: int) -> Any:
    array = first
    for _ in range(steps):
        array = step(array)
    library.synchronize()
    return array


def _empty(library: Library, nbytes: int, steps: int, *, pinned: bool = False) -> Contender:
    allocate = library.allocate_pinned if pinned else library.allocate
    loop = partial(_loop, library, lambda _: allocate(nbytes), None, steps)
    return producer(loop, lambda last: last.nbytes == nbytes)


def _chain(library: Library, nbytes: int, steps: int) -> Contender:
    """Each array is a copy of the previous one, which is dropped while that copy is pending."""
    values = random_array("u1", (nbytes,))
    loop = partial(_loop, library, library.clone, library.to_device(values), steps)
    return producer(loop, lambda last: holds(library, last, values))


def _race(bench: Bench, contender: Callable[[Library, int, int], Contender], nbytes: int) -> Race:
    steps = 4 if bench.is_small else STEPS
    contenders = {name: contender(each, nbytes, steps) for name, each in bench.libraries.items()}
    return Race(steps / 1e3, contenders)


def report(bench: Bench) -> None:
    """Measure allocation alone, and with the GPU busy."""
    loops = {"empty": _empty, "empty pinned": partial(_empty, pinned=True), "queued copy": _chain}
    for name, contender in loops.items():
        for size, nbytes in SIZES.items():
            bench.measure(f"{name}, {size}", partial(_race, bench, contender, nbytes))
    bench.print_table("Allocation loops, thousands of steps a second")
