"""Copies that convert, and plans of many small copies."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from harness import Contender, import_torch

import devferry as dv
from gpu_cases.bench import Bench, Race, Target
from gpu_cases.contenders import repeated
from gpu_cases.libraries import DEVICE

BATCH = 30
MI = 1 << 20

# Each case's source type, shape and order of axes, and the destination's type.
CONVERSIONS = [
    ("float32", (96 * MI,), (0,), "bfloat16"),
    ("float32", (96 * MI,), (0,), "float16"),
    ("float32", (96 * MI,), (0,), "float8_e4m3fn"),
    ("bfloat16", (96 * MI,), (0,), "float32"),
    ("float64", (48 * MI,), (0,), "float32"),
    ("uint8", (512, 224, 224, 3), (0, 3, 1, 2), "float32"),
    ("uint8", (512, 224, 224, 3), (0, 3, 1, 2), "bfloat16"),
    ("float32", (8192, 11008), (1, 0), "bfloat16"),
    ("float64", (384, 384, 384), (2, 1, 0), "float32"),
    ("int16", (32 * MI, 2), (1, 0), "float32"),
]


def _dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def _writer(run: Callable[[], object], dsts: Sequence[Any], expected: Sequence[Any]) -> Contender:
    """Return a contender that has to leave the bytes of `expected` in any library's arrays."""
    views = [dv.view(dst) for dst in dsts]
    blank = dv.plan((view, np.zeros((), view.dtype)) for view in views)
    return Contender(
        run,
        blank.run,
        lambda: all(v.tobytes() == e.tobytes() for v, e in zip(views, expected, strict=True)),
    )


def _convert(bench: Bench, case: tuple[Any, ...], source_device: str, target_device: str) -> Race:
    """The host's conversion is the expected result here. The tests compare that with NumPy's."""
    of, shape, axes, to = case
    if bench.is_small:
        shape = tuple(n if n <= 3 else min(n // 16, 4096) for n in shape)
    is_within = source_device == target_device
    batch = BATCH if is_within and not bench.is_small else 1
    noise = np.random.default_rng(0).integers(-30000, 30000, shape, np.int16)
    host = dv.view(noise).astype(_dtype(of)).get()
    if to.startswith("float8"):
        host /= 128  # PyTorch and ml_dtypes disagree about values that overflow.
    expected = dv.view(host.transpose(axes)).astype(_dtype(to), order="C").get()
    src = dv.to_device(host, device=source_device)
    dst = dv.empty(expected.shape, expected.dtype, device=target_device)
    copy = partial(bench.ours.copy if is_within else dv.copy, casting="unsafe")
    run = repeated(bench.ours, partial(copy, dst, src.transpose(*axes)), batch)
    contenders = {"devferry": _writer(run, [dst], [expected])}
    if peer := bench.libraries.get("PyTorch"):
        torch = import_torch()
        theirs = torch.from_dlpack(src.copy()).permute(axes)
        out = torch.empty(expected.shape, dtype=getattr(torch, to), device=target_device)
        run = repeated(peer, partial(peer.copy, out, theirs), batch)
        contenders["PyTorch"] = _writer(run, [out], [expected])
    mean = (host.nbytes + expected.nbytes) // 2
    if is_within:
        ones = np.ones(mean, "u1")
        plain = [bench.ours.to_device(ones) for _ in range(2)]
        run = partial(bench.driver.copy, *plain, batch)
        contenders["device copy"] = _writer(run, plain[:1], [ones])
    return Race(mean * batch / 1e9, contenders)


def report_conversions(bench: Bench) -> None:
    """Measure conversions on the device, and some to and from pageable memory."""
    targets = [Target("conversions", 0.85, "device copy"), Target("conversions", 1, "PyTorch")]
    places = [(case, DEVICE, DEVICE, "") for case in CONVERSIONS]
    places += [(CONVERSIONS[i], "cpu", DEVICE, "upload ") for i in (0, 6)]
    places += [(CONVERSIONS[3], DEVICE, "cpu", "download ")]
    for case, source, target, way in places:
        of, shape, axes, to = case
        label = f"{way}{of} {'x'.join(map(str, shape))} axes {''.join(map(str, axes))} to {to}"
        bench.measure(label, partial(_convert, bench, case, source, target), *targets[bool(way) :])
    bench.print_table("Conversions, GB/s of the mean of the bytes read and written")


def _planned(bench: Bench, hosts: Sequence[Any], indices: Sequence[Any], where: str) -> Race:
    """Copy each index of each array to an array of its own. Both are PyTorch's if it is there."""
    peer = bench.libraries.get("PyTorch")
    owner = peer or bench.ours
    sources = [whole[index] for whole in map(owner.to_device, hosts) for index in indices]
    expected = [np.ascontiguousarray(host[index]) for host in hosts for index in indices]
    on_host = (lambda each: import_torch().from_numpy(each.copy())) if peer else np.copy
    copies = [(owner.to_device if where == DEVICE else on_host)(each) for each in expected]
    pairs = list(zip(copies, sources, strict=True))

    def one_by_one() -> None:
        for dst, src in pairs:
            owner.copy(dst, src)

    planned = _writer(dv.plan(pairs).run, copies, expected)
    contenders = {"devferry": planned, "loop": replace(planned, run=repeated(owner, one_by_one, 1))}
    if peer:
        foreach = partial(import_torch()._foreach_copy_, copies, sources)
        contenders["_foreach_copy_"] = replace(planned, run=repeated(peer, foreach, 1))
    return Race(1e-3, contenders)


def report_plans(bench: Bench) -> None:
    """Measure plans, with the wait for their results."""
    random = np.random.default_rng(0)
    low, inner, high = slice(1, 2), slice(1, -1), slice(-2, -1)
    halo = [way for way in itertools.product((low, inner, high), repeat=3) if way != (inner,) * 3]
    grids = [random.random((66, 66, 66))]
    count = 20 if bench.is_small else 2000
    small = list(random.random((count, 256), np.float32))
    for where, way in [(DEVICE, ""), ("cpu", " to the host")]:
        bench.measure(f"26 halo pieces{way}", partial(_planned, bench, grids, halo, where))
        label = f"{count} arrays of 1 KiB{way}"
        bench.measure(label, partial(_planned, bench, small, [slice(None)], where))
    bench.print_table("Plans, runs a millisecond")
