"""Saving from the GPU and loading onto it, within the page cache, beside safetensors."""

import importlib
import importlib.util
import inspect
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import MIB, Contender, producer
from numpy.typing import NDArray

import devferry as dv
from gpu_cases.bench import Bench, Race, Target
from gpu_cases.contenders import holds, random_array
from gpu_cases.libraries import DEVICE, Library

Tensors = Mapping[str, Any]


@dataclass(frozen=True)
class Format:
    """How to save a library's device arrays, and load them."""

    library: Library
    save: Callable[[Tensors, Path], object]
    load: Callable[[Path], Tensors]


def _find_formats(bench: Bench) -> dict[str, Format]:
    ours = bench.ours
    found = {
        "devferry": Format(
            ours,
            lambda tensors, path: dv.save(path, tensors, durable=False),
            partial(dv.load, device=DEVICE),
        )
    }
    if not importlib.util.find_spec("safetensors"):
        return found
    if "PyTorch" in bench.libraries:
        module = importlib.import_module("safetensors.torch")
        load = partial(module.load_file, device=DEVICE)
        found["safetensors"] = Format(bench.libraries["PyTorch"], module.save_file, load)
    else:
        # safetensors needs PyTorch to reach a GPU. This stand-in does not count for the target.
        module = importlib.import_module("safetensors.numpy")
        found["safetensors via NumPy"] = Format(
            ours,
            lambda tensors, path: module.save_file({k: v.get() for k, v in tensors.items()}, path),
            lambda path: {k: ours.to_device(v) for k, v in module.load_file(path).items()},
        )
    return found


def _gigabytes(values: Mapping[str, NDArray[Any]]) -> float:
    return sum(each.nbytes for each in values.values()) / 1e9


def _save(formats: Mapping[str, Format], values: Tensors, folder: Path) -> Race:
    def saver(way: Format, path: Path) -> Contender:
        tensors = {name: way.library.to_device(each) for name, each in values.items()}
        way.library.synchronize()

        def is_correct() -> bool:
            loaded = dv.load(path, device="cpu")
            return loaded.keys() == values.keys() and all(
                np.array_equal(loaded[name], each) for name, each in values.items()
            )

        return Contender(
            lambda: way.save(tensors, path), lambda: path.unlink(missing_ok=True), is_correct
        )

    path = folder / "saved.safetensors"
    return Race(_gigabytes(values), {name: saver(way, path) for name, way in formats.items()})


def _load(formats: Mapping[str, Format], values: Tensors, folder: Path) -> Race:
    """Every contender reads the same file, which has checksums. Only devferry verifies them."""
    path = folder / "loaded.safetensors"
    if not path.exists():
        dv.save(path, values)  # Durable, so that writing it back does not disturb the loads.

    def loader(way: Format) -> Contender:
        def load() -> Tensors:
            tensors = way.load(path)
            way.library.synchronize()
            return tensors

        def is_correct(tensors: Tensors) -> bool:
            return tensors.keys() == values.keys() and all(
                str(tensors[name].device) == DEVICE and holds(way.library, tensors[name], each)
                for name, each in values.items()
            )

        return producer(load, is_correct)

    return Race(_gigabytes(values), {name: loader(way) for name, way in formats.items()})


def _with_pread(formats: Mapping[str, Format]) -> dict[str, Format] | None:
    """Return the formats with safetensors' other way to read, if this version has it."""
    peer = formats.get("safetensors")
    if peer is None or "backend" not in inspect.signature(peer.load).parameters:
        return None
    return {**formats, "safetensors": replace(peer, load=partial(peer.load, backend="pread"))}


def report(bench: Bench) -> None:
    """Measure a checkpoint of large tensors, and one of many small tensors."""
    formats = _find_formats(bench)
    target = Target("checkpoint loads", 2, "safetensors")
    for count, nbytes, targets in [(64, 16 * MIB, [target]), (1024, MIB // 4, [])]:
        if bench.is_small:
            count, nbytes = count // 16, nbytes // 16
        values = {f"layer.{i}": random_array("f4", (nbytes // 4,), i) for i in range(count)}
        size = f"{count} x {nbytes / MIB:.3g} MiB"
        with tempfile.TemporaryDirectory(dir=bench.folder) as name:
            folder = Path(name)
            bench.measure(f"load {size}", partial(_load, formats, values, folder), *targets)
            if others := _with_pread(formats):
                bench.measure(f"load {size}, peer by pread", partial(_load, others, values, folder))
            bench.measure(f"save {size}", partial(_save, formats, values, folder))
    bench.print_table("Checkpoints in the page cache, GB/s")
