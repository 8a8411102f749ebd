"""Many small copies by a plan, against loops of copies and PyTorch's `_foreach_copy_`."""

import argparse
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from harness import Contender, figure, import_torch, print_table, race

import devferry as dv

torch = import_torch()

Pairs = Sequence[tuple[Any, Any]]
Row = list[str]

SIDE = 66
SMALL_COPIES = 2000


def halo_indices() -> list[tuple[slice, ...]]:
    """Return the 26 faces, edges and corners that a grid sends to its neighbours."""
    low, inner, high = slice(1, 2), slice(1, -1), slice(-2, -1)
    return [
        index for index in itertools.product((low, inner, high), repeat=3) if index != (inner,) * 3
    ]


def loop(copy: Callable[[Any, Any], object], pairs: Pairs) -> Callable[[], None]:
    """Return a function that makes the copies one by one."""

    def run() -> None:
        for dst, src in pairs:
            copy(dst, src)

    return run


def measure(
    label: str, runs: Mapping[str, Callable[[], object]], pairs: Pairs, rounds: int, calls: int
) -> Row:
    """Race ways of making the copies of `pairs`. The last one is the peer."""
    views = [(dv.view(dst), dv.view(src).get()) for dst, src in pairs]

    def reset() -> None:
        for dst, _ in views:
            dst.set(0)

    def is_correct() -> bool:
        return all(np.array_equal(dst.get(), expected) for dst, expected in views)

    contenders = {name: Contender(run, reset, is_correct) for name, run in runs.items()}
    seconds = race(contenders, rounds=rounds, calls=calls, cold=False)
    *_, peer = seconds
    times = [figure(seconds[name] * 1e6) for name in ("plan", "loop")]
    return [
        label,
        *times,
        peer,
        figure(seconds[peer] * 1e6),
        figure(seconds[peer] / seconds["plan"]),
    ]


def ours(pairs: Pairs) -> dict[str, Callable[[], object]]:
    """Return a plan and a loop of `dv.copy`."""
    return {"plan": dv.plan(pairs).run, "loop": loop(dv.copy, pairs)}


def measure_halos(rounds: int) -> list[Row]:
    """Pack the halo of a float64 grid into one buffer for each piece."""
    grid = np.random.default_rng(0).random((SIDE,) * 3)
    pairs = [(np.empty(grid[index].shape), grid[index]) for index in halo_indices()]
    runs = {**ours(pairs), "NumPy's loop": loop(np.copyto, pairs)}
    rows = [measure("26 halo pieces, cpu", runs, pairs, 4 * rounds, 100)]
    on_device = dv.to_device(grid, device="opencl")
    for label, device in [("opencl", "opencl"), ("opencl to cpu", "cpu")]:
        pieces = [on_device[index] for index in halo_indices()]
        pairs = [(dv.empty(piece.shape, "f8", device=device), piece) for piece in pieces]
        rows.append(measure(f"26 halo pieces, {label}", ours(pairs), pairs, 2 * rounds, 10))
    return rows


def measure_small_copies(rounds: int) -> list[Row]:
    """Copy many separate arrays of 1 KiB."""
    sources = [torch.rand(256) for _ in range(SMALL_COPIES)]
    copies = [torch.empty(256) for _ in sources]
    pairs = list(zip(copies, sources, strict=True))
    runs = {**ours(pairs), "_foreach_copy_": lambda: torch._foreach_copy_(copies, sources)}
    rows = [measure("2,000 tensors of 1 KiB", runs, pairs, 2 * rounds, 10)]
    for label, device in [("opencl", "opencl"), ("cpu to opencl", "cpu")]:
        pairs = [
            (dv.empty(256, "f4", device="opencl"), dv.to_device(each, device=device))
            for each in sources
        ]
        rows.append(measure(f"2,000 arrays of 1 KiB, {label}", ours(pairs), pairs, rounds, 1))
    return rows


def measure_model(rounds: int) -> Row:
    """Copy the parameters of one model to another."""
    copies, sources = (
        [p.detach() for p in torch.nn.Transformer(batch_first=True).parameters()] for _ in range(2)
    )
    pairs = list(zip(copies, sources, strict=True))
    runs = {**ours(pairs), "_foreach_copy_": lambda: torch._foreach_copy_(copies, sources)}
    return measure("184 parameters, 168 MiB", runs, pairs, rounds, 1)


def main() -> None:
    """Print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    rows = [*measure_halos(rounds), *measure_small_copies(rounds), measure_model(rounds)]
    header = ["Work", "plan", "loop", "Peer", "peer", "speed-up"]
    print_table("Plans, microseconds a run; the loop is of dv.copy", header, rows)


if __name__ == "__main__":
    main()
