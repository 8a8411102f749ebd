"""Permutations, narrow layouts and fills, within the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpu_cases.bench import Bench, Race, Target
from gpu_cases.contenders import compact, device_writer, random_array, repeated

# Work within the device is so short that it is timed in a batch, with one wait at the end.
BATCH = 30


@dataclass(frozen=True)
class Layout:
    """The source of a copy into C order: `array[index].transpose(axes)`."""

    dtype: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    index: tuple[slice, ...] = ()

    def __str__(self) -> str:
        return f"{np.dtype(self.dtype)} {'x'.join(map(str, self.shape))}"


# Each array is several times the size of a GPU's cache.
PERMUTATIONS = [
    Layout("f4", (8192, 8192), (1, 0)),
    Layout("f4", (8000, 8003), (1, 0)),
    Layout("f8", (4096, 8192), (1, 0)),
    Layout("f2", (8192, 16384), (1, 0)),
    Layout("u1", (16384, 16384), (1, 0)),
    Layout("f4", (256, 64, 56, 56), (0, 2, 3, 1)),
    Layout("f4", (256, 56, 56, 64), (0, 3, 1, 2)),
    Layout("u1", (32, 1080, 1920, 3), (0, 3, 1, 2)),
    Layout("u1", (32, 3, 1080, 1920), (0, 2, 3, 1)),
    Layout("f4", (32, 16, 16, 16, 16, 32), (4, 1, 5, 0, 3, 2)),
]

FRAMES = (32, 1080, 1920, 3)
NARROW_LAYOUTS = {
    "crop": Layout("u1", (16384, 16384), (0, 1), np.s_[1:-2, 3:-2]),
    "image crop": Layout("u1", FRAMES, (0, 1, 2, 3), np.s_[:, 5:-6, 7:-8]),
    "BGR to RGB": Layout("u1", FRAMES, (0, 1, 2, 3), np.s_[:, :, :, ::-1]),
    "odd transpose": Layout("u1", (16001, 16003), (1, 0)),
    "odd transposes": Layout("u1", (256, 999, 1001), (0, 2, 1)),
    "pixel transpose": Layout("u1", FRAMES, (0, 2, 1, 3)),
    "float pixel transpose": Layout("f4", (8, 1080, 1920, 3), (0, 2, 1, 3)),
}

# Each fill's dtype, value, and the part of a 256 MiB matrix that it covers.
FILLS = {
    "float32 zeros": ("f4", 0, ()),
    "float32 ones": ("f4", 1, ()),
    "float64 ones": ("f8", 1, ()),
    "uint8 [1:-1, 1:-1]": ("u1", 7, np.s_[1:-1, 1:-1]),
    "float32 [:, ::2]": ("f4", 1, np.s_[:, ::2]),
}


def _sized(bench: Bench, shape: Sequence[int]) -> tuple[int, ...]:
    """On the double, shrink each axis that is longer than a pixel, and keep it odd or even."""
    return tuple(n if n <= 3 or not bench.is_small else max(4, n // 64 * 2) + n % 2 for n in shape)


def _copy(bench: Bench, layout: Layout) -> Race:
    batch = 1 if bench.is_small else BATCH
    host = random_array(layout.dtype, _sized(bench, layout.shape))
    view = host[layout.index].transpose(layout.axes)
    expected = compact(view)
    contenders = {}
    for name, library in bench.libraries.items():
        if library.has_negative_strides or min(view.strides) >= 0:
            src = library.permute(library.to_device(host)[layout.index], layout.axes)
            dst = library.to_device(expected)
            run = repeated(library, partial(library.copy, dst, src), batch)
            contenders[name] = device_writer(library, run, dst, expected)
    dst, src = bench.ours.to_device(expected), bench.ours.to_device(expected)
    plain = partial(bench.driver.copy, dst, src, batch)
    contenders["device copy"] = device_writer(bench.ours, plain, dst, expected)
    return Race(expected.nbytes * batch / 1e9, contenders)


def report_permutations(bench: Bench) -> None:
    """Measure transposes and permutations."""
    factors = {"device copy": 0.85, "CuPy": 1, "PyTorch": 1}
    targets = [Target("permutations", factor, name) for name, factor in factors.items()]
    for layout in PERMUTATIONS:
        label = f"{layout} axes {''.join(map(str, layout.axes))}"
        bench.measure(label, partial(_copy, bench, layout), *targets)
    bench.print_table("Permutations, payload GB/s")


def report_narrow_layouts(bench: Bench) -> None:
    """Measure copies whose rows or pixels are not made of whole, aligned words."""
    target = Target("narrow layouts", 0.85, "device copy")
    for name, layout in NARROW_LAYOUTS.items():
        bench.measure(f"{name}, {layout}", partial(_copy, bench, layout), target)
    bench.print_table("Narrow layouts, payload GB/s")


def _fill(bench: Bench, dtype: str, value: int, index: Any) -> Race:
    batch, blank = 1 if bench.is_small else BATCH, 3
    expected = np.full(_sized(bench, (16384 // np.dtype(dtype).itemsize, 16384)), blank, dtype)
    expected[index] = value
    contenders = {}
    for name, library in bench.libraries.items():
        dst = library.to_device(expected)
        run = repeated(library, partial(library.fill, dst[index], value), batch)
        contenders[name] = device_writer(library, run, dst, expected, blank)
    sevens = np.full(expected[index].nbytes, 7, np.uint8)
    dst = bench.ours.to_device(sevens)
    memset = partial(bench.driver.fill, dst, 7, batch)
    contenders["memset"] = device_writer(bench.ours, memset, dst, sevens)
    return Race(sevens.nbytes * batch / 1e9, contenders)


def report_fills(bench: Bench) -> None:
    """Measure fills, against the driver's fill of as many contiguous bytes."""
    for label, case in FILLS.items():
        bench.measure(label, partial(_fill, bench, *case))
    bench.print_table("Fills, payload GB/s")
