"""Checkpoint speed against NumPy and safetensors, within the page cache, and how it scales."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from harness import MIB, Contender, figure, print_table, race

import devferry as dv

Tensors = dict[str, Any]

SMALL_BYTES = 256

# Each format's save and load functions. devferry always computes or verifies its checksums.
FORMATS: dict[str, tuple[Callable[[Path, Tensors], object], Callable[[Path], Tensors]]] = {
    "devferry": (lambda path, tensors: dv.save(path, tensors, durable=False), dv.load),
    "safetensors": (
        lambda path, tensors: safetensors.numpy.save_file(tensors, path),
        safetensors.numpy.load_file,
    ),
    "NumPy": (
        lambda path, tensors: np.save(path, tensors["layer.0"]),
        lambda path: {"layer.0": np.load(path)},
    ),
}


def make_tensors(count: int, nbytes: int) -> Tensors:
    return {f"layer.{i}": np.arange(i, i + nbytes // 4, dtype="u4") for i in range(count)}


def are_equal(loaded: Tensors, tensors: Tensors) -> bool:
    return loaded.keys() == tensors.keys() and all(
        np.array_equal(loaded[name], tensor) for name, tensor in tensors.items()
    )


def contenders(path: Path, name: str, tensors: Tensors) -> tuple[Contender, Contender]:
    """Return contenders that save and load. Freeing an earlier file or result is not timed."""
    save, load = FORMATS[name]
    results: list[Tensors] = []
    return (
        Contender(
            lambda: save(path, tensors),
            lambda: path.unlink(missing_ok=True),
            lambda: path.stat().st_size > sum(tensor.nbytes for tensor in tensors.values()),
        ),
        Contender(
            lambda: results.append(load(path)),
            results.clear,
            lambda: are_equal(results.pop(), tensors),
        ),
    )


def measure(
    folder: Path, names: list[str], tensors: Tensors, rounds: int
) -> list[dict[str, float]]:
    """Each format's time to save, and to load what it saved."""
    pairs = {name: contenders(folder / f"{name}.npy", name, tensors) for name in names}
    return [
        race({name: pair[step] for name, pair in pairs.items()}, rounds=rounds) for step in (0, 1)
    ]


def beside_peers(folder: Path, rounds: int) -> None:
    cases = [
        ("256 MiB", list(FORMATS), 1, 256 * MIB),
        (
            f"10,000 tensors of {SMALL_BYTES} bytes",
            ["devferry", "safetensors"],
            10_000,
            SMALL_BYTES,
        ),
    ]
    rows = []
    for title, names, count, nbytes in cases:
        steps = measure(folder, names, make_tensors(count, nbytes), rounds)
        for step, times in zip(("save", "load"), steps, strict=True):
            peers = [times.get(name) for name in ("safetensors", "NumPy")]
            rows.append(
                [
                    f"{step} {title}",
                    *(figure(seconds and seconds * 1e3) for seconds in (times["devferry"], *peers)),
                    *(figure(seconds and seconds / times["devferry"]) for seconds in peers),
                ]
            )
    header = ["Work", "devferry", "safetensors", "NumPy", "x safetensors", "x NumPy"]
    print_table("Checkpoints in ms, with checksums on and durable=False", header, rows)


def time_packing(columns: int, rounds: int) -> float:
    """Time packing the columns of a matrix, whose byte ranges all overlap each other."""
    views = list(dv.to_device(np.ones((4, columns), "f4")).T)
    results: list[dv.Packed] = []
    contender = Contender(
        lambda: results.append(dv.pack(views)),
        results.clear,
        lambda: results[0].nbytes == 16 * columns,
    )
    return race({"pack": contender}, rounds=rounds)["pack"]


def scaling(folder: Path, rounds: int) -> None:
    cases = {
        "50 and 500 MiB": [(1, 50 * MIB), (1, 500 * MIB)],
        "10,000 and 100,000 tensors": [(10_000, SMALL_BYTES), (100_000, SMALL_BYTES)],
    }
    pairs = {}
    for title, sizes in cases.items():
        small, large = (measure(folder, ["devferry"], make_tensors(*s), rounds) for s in sizes)
        for step, first, second in zip(("save", "load"), small, large, strict=True):
            pairs[f"{step} {title}"] = first["devferry"], second["devferry"]
    pairs["pack 10,000 and 100,000 columns"] = tuple(
        time_packing(n, rounds) for n in (10**4, 10**5)
    )
    rows = [
        [title, figure(small * 1e3), figure(large * 1e3), figure(large / small)]
        for title, (small, large) in pairs.items()
    ]
    print_table("Ten times the work, in ms", ["Work", "Small", "Large", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, dv.using(device="cpu"):
        beside_peers(Path(folder), arguments.rounds)
        scaling(Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
