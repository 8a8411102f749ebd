"""Transfers between the host and the device."""

from functools import partial
from typing import Any

import numpy as np
from harness import MIB, Contender
from numpy.typing import NDArray

import devferry as dv
from gpu_cases.bench import Bench, Race, Target
from gpu_cases.contenders import compact, device_writer, random_array, repeated
from gpu_cases.libraries import DEVICE, Library

Index = tuple[slice, ...]

WHOLE = np.s_[:, :]
PARTS = {"[::2, ::2]": np.s_[::2, ::2], "[1:-1, 1:-1]": np.s_[1:-1, 1:-1]}


def _pageable_upload(bench: Bench, host: NDArray[Any]) -> Race:
    contenders = {}
    for name, library in bench.libraries.items():
        dst = library.to_device(host)
        run = repeated(library, partial(library.upload, dst, host), 1)
        contenders[name] = device_writer(library, run, dst, host)
    return Race(host.nbytes / 1e9, contenders)


def _pageable_download(bench: Bench, host: NDArray[Any], index: Index) -> Race:
    def downloader(library: Library) -> Contender:
        view, out = library.to_device(host)[index], np.empty(host[index].shape, host.dtype)
        return Contender(
            lambda: library.download(view, out),
            lambda: out.fill(0),
            lambda: np.array_equal(out, host[index]),
        )

    contenders = {name: downloader(library) for name, library in bench.libraries.items()}
    return Race(host[index].nbytes / 1e9, contenders)


def _pinned(bench: Bench, host: NDArray[Any], index: Index, way: str) -> Race:
    """Copy between a view of pinned memory and a dense device array.

    The driver copies as many contiguous bytes.
    """
    part, contenders = compact(host[index]), {}
    for name, copy, whole, where in [
        ("devferry", dv.copy, host, index),
        ("driver", bench.driver.copy, part, WHOLE),
    ]:
        pinned, dense = dv.to_device(whole, device=DEVICE, kind="host"), bench.ours.to_device(part)
        if way == "upload":
            run, dst, expected = partial(copy, dense, pinned[where]), dense, part
        else:
            run, dst, expected = partial(copy, pinned[where], dense), pinned, np.zeros_like(whole)
            expected[where] = part
        contenders[name] = device_writer(bench.ours, run, dst, expected)
    return Race(part.nbytes / 1e9, contenders)


def report(bench: Bench) -> None:
    """Measure pinned and pageable transfers, contiguous and strided."""
    side = 1024 if bench.is_small else 8192
    host = random_array("f4", (side, side))
    target = Target("pinned transfers", 0.95, "driver")
    for way in ("upload", "download"):
        bench.measure(f"pinned {way}", partial(_pinned, bench, host, WHOLE, way), target)
    for label, index in PARTS.items():
        for way in ("upload", "download"):
            bench.measure(f"pinned {label} {way}", partial(_pinned, bench, host, index, way))

    target = Target("pageable transfers", 1.5, "CuPy")
    bench.measure("pageable upload", partial(_pageable_upload, bench, host), target)
    bench.measure("pageable download", partial(_pageable_download, bench, host, WHOLE), target)
    target = Target("strided downloads", 2, "CuPy")
    for label, index in PARTS.items():
        prepare = partial(_pageable_download, bench, host, index)
        bench.measure(f"pageable download of {label}", prepare, target)
    bench.print_table(f"Transfers of a {host.nbytes // MIB} MiB array, payload GB/s")
