"""`devferry info` and `devferry bench`."""

from __future__ import annotations

import importlib.metadata
import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from devferry import _core
from devferry._command.terminal import Report, progress_bar, size_text, table
from devferry._core import Device
from devferry._errors import DeviceError

_TRANSFERS = ("upload", "download", "copy", "transpose")
_ROUNDS = 5
_ROW = 1024


def version() -> str:
    try:
        return importlib.metadata.version("devferry")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def info() -> Report:
    devices = [
        {"spec": str(device), "backend": device.backend, "name": device.name, "kinds": device.kinds}
        for device in _core.devices()
    ]
    missing = {}
    for backend in _core.backend_names():
        try:
            Device(backend)
        except DeviceError as error:
            missing[backend] = str(error).split("available: ", 1)[-1].rsplit(". Present: ", 1)[0]
    default = str(_core.empty(0, "u1").device)
    return {"version": version(), "default": default, "devices": devices, "missing": missing}


def show_info(report: Report) -> Iterator[str]:
    yield f"devferry {report['version']}, default device {report['default']}"
    yield ""
    rows = [(one["spec"], ", ".join(one["kinds"]), one["name"]) for one in report["devices"]]
    yield from table([("DEVICE", "KINDS", "NAME"), *rows])
    if report["missing"]:
        yield ""
        yield from table([("MISSING", "REASON"), *report["missing"].items()])


def _best_time(work: Callable[[], object]) -> float:
    work()  # Warm up: the first run touches new pages, and may build a copy kernel.
    best = math.inf
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - start)
    return best


def _rates(device: Device, kind: str, nbytes: int) -> Report:
    host = np.arange(nbytes // 4, dtype=np.uint32).reshape(-1, _ROW)
    back = np.empty_like(host)
    first, second = (_core.empty(host.shape, host.dtype, device=device, kind=kind) for _ in "12")
    transposed = second.reshape(_ROW, -1)
    seconds = (
        _best_time(lambda: _core.copy(first, host)),
        _best_time(lambda: _core.copy(back, first)),
        _best_time(lambda: _core.copy(second, first)),
        _best_time(lambda: _core.copy(transposed, first.T)),
    )
    if not (np.array_equal(back, host) and np.array_equal(transposed.T.get(), host)):
        raise DeviceError(f"'{kind}' memory of {device} gave back other values than it was given")
    rates = {name: nbytes / time for name, time in zip(_TRANSFERS, seconds, strict=True)}
    return {"device": str(device), "kind": kind, "bytes_per_second": rates}


def bench(specs: Sequence[str] | None, nbytes: int) -> Report:
    devices = [Device(spec) for spec in specs] if specs else _core.devices()
    # On `cpu` all memory kinds are the same memory, so only one is measured.
    places = [
        (d, kind) for d in devices for kind in (d.kinds if d.backend != "cpu" else ["device"])
    ]
    results = []
    with progress_bar("measuring", "kind") as advance:
        for done, (device, kind) in enumerate(places):
            advance(done, len(places))
            results.append(_rates(device, kind, nbytes))
    return {"nbytes": nbytes, "results": results}


def show_rates(report: Report) -> Iterator[str]:
    yield f"GB/s for {size_text(report['nbytes'])}, the best of {_ROUNDS}"
    yield ""
    rows = [
        (one["device"], one["kind"], *(f"{r / 1e9:.1f}" for r in one["bytes_per_second"].values()))
        for one in report["results"]
    ]
    yield from table([("DEVICE", "KIND", *map(str.upper, _TRANSFERS)), *rows])
