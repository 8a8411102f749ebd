"""Background saves, saves and loads by real ranks, and the planning of a large simulated job."""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from harness import MIB, Contender, figure, import_torch, print_table, race
from storage import RAW, Raw, evict, remove, warm

import devferry as dv
from devferry import _core

torch = import_torch()

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh  # noqa: E402

from devferry.interop.torch import StorageReader, StorageWriter  # noqa: E402

NBYTES = 512 * MIB
DCP = "torch.distributed.checkpoint"

State = dict[str, Any]


def tensors(count: int) -> State:
    generator = torch.Generator().manual_seed(0)
    shape = (NBYTES // count // 4 // 512, 512)
    return {f"layer{i}.weight": torch.rand(shape, generator=generator) for i in range(count)}


def time_held(folder: Path, rounds: int) -> None:
    rows = []
    for count in (1, 64, 1024):
        times = held_by(tensors(count), folder, rounds)
        copy, ours = times["dv.copy"], times["save_async"]
        rows.append(
            [str(count), *(figure(1e3 * value) for value in times.values()), figure(ours / copy)]
        )
    title = "The caller is held for 512 MiB of tensors, in ms, from the second save on"
    print_table(title, ["tensors", *times, "save_async / dv.copy"], rows)


def held_by(state: State, folder: Path, rounds: int) -> dict[str, float]:
    """Medians, since the best would reward a lucky turn on a machine that shares its memory."""
    source, target = np.ones(NBYTES, "u1"), np.zeros(NBYTES, "u1")
    last, futures = next(reversed(state)), []

    def background(start: Callable[[Path], Any], reader: Callable[[Path], Any]) -> Contender:
        path = folder / "held"

        def is_correct() -> bool:
            futures.pop().result()
            loaded = {last: torch.empty_like(state[last])}
            dcp.load(loaded, storage_reader=reader(path), no_dist=True)
            return torch.equal(loaded[last], state[last])

        return Contender(lambda: futures.append(start(path)), lambda: remove(path), is_correct)

    def through(writer: Callable[[Path], Any]) -> Callable[[Path], Any]:
        return lambda path: dcp.async_save(state, storage_writer=writer(path), no_dist=True)

    contenders = {
        "dv.copy": Contender(lambda: dv.copy(target, source), lambda: target.fill(0), target.all),
        "save_async": background(lambda path: dv.save_async(path, state), StorageReader),
        "plug-in": background(through(StorageWriter), StorageReader),
        "dcp.async_save": background(through(dcp.FileSystemWriter), dcp.FileSystemReader),
    }
    _, *turns = (race(contenders, rounds=1) for _ in range(1 + rounds))
    return {name: statistics.median(turn[name] for turn in turns) for name in contenders}


SAVES: dict[str, Callable[[State, Path], object]] = {
    "devferry": lambda state, path: dv.save(path, state, group=dist.group.WORLD),
    "plug-in": lambda state, path: dcp.save(state, storage_writer=StorageWriter(path)),
    DCP: lambda state, path: dcp.save(state, checkpoint_id=path),
}
LOADS: dict[str, Callable[[State, Path], object]] = {
    "devferry": lambda state, path: dv.load_into(path, state),
    "plug-in": lambda state, path: dcp.load(state, storage_reader=StorageReader(path)),
    DCP: lambda state, path: dcp.load(state, checkpoint_id=path),
}


def median_times(
    ways: Mapping[str, Callable[[State, Path], object]],
    state: State,
    folder: Path,
    prepare: Callable[[Path], object],
    rounds: int,
) -> dict[str, float]:
    """Each time runs from one barrier to the next. A disk is too uneven for the best to be fair."""
    expected = {name: tensor.to_local().clone() for name, tensor in state.items()}
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _, (name, way) in itertools.product(range(rounds), ways.items()):
        if dist.get_rank() == 0:
            prepare(folder / ("raw" if name == RAW else name))
        for tensor in state.values() if ways is LOADS else ():
            tensor.to_local().zero_()
        dist.barrier()
        start = time.perf_counter()
        way(state, folder / name)
        dist.barrier()
        times[name].append(time.perf_counter() - start)
        if not all(torch.equal(state[key].to_local(), local) for key, local in expected.items()):
            raise RuntimeError(f"{name} gave a wrong result")
    return {name: statistics.median(values) for name, values in times.items()}


def be_rank(
    rank: int, size: int, axis: int | None, folder: Path, rounds: int, results: Any
) -> None:
    """Saves by rows if `axis` is None, and otherwise loads along that axis."""
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (size,))
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(axis or 0)], src_data_rank=None)
        for name, tensor in tensors(64).items()
    }
    steps = [(LOADS, evict), (LOADS, warm)]
    if axis is None:
        raw = Raw(folder / "raw") if rank == 0 else None
        steps = [(SAVES | {RAW: lambda *_: raw and raw.transfer("write_raw")}, remove)]
    for ways, prepare in steps:
        times = median_times(ways, state, folder, prepare, rounds)
        if rank == 0:
            results.put(({remove: "durable", evict: "cold", warm: "cached"}[prepare], times))
    dist.destroy_process_group()


def time_ranks(folder: Path, rounds: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    results, rows = multiprocessing.get_context("spawn").SimpleQueue(), []
    jobs = {
        "save, 2 ranks by rows": (2, None),
        "load, 1 rank": (1, 0),
        "load, 3 ranks by rows": (3, 0),
        "load, 2 ranks by columns": (2, 1),
    }
    for label, (size, axis) in jobs.items():
        (folder / "store").unlink(missing_ok=True)
        torch.multiprocessing.spawn(be_rank, (size, axis, folder, rounds, results), size)
        while not results.empty():
            case, times = results.get()
            cells = [figure(1e3 * times[name] if name in times else None) for name in [*SAVES, RAW]]
            ratios = [figure(times[DCP] / times[name]) for name in ("devferry", "plug-in")]
            rows.append([f"{label}, {case}", *cells, *ratios])
    header = ["", *SAVES, RAW, "speed-up", "of the plug-in"]
    print_table("64 DTensors, 512 MiB in all, on gloo ranks, in ms", header, rows)


def best_ms(work: Callable[[], object], rounds: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return 1e3 * min(once() for _ in range(rounds))


def simulate(folder: Path, ranks: int, rounds: int, case: str) -> list[str]:
    """One process writes every rank's real file. Each rank has one row of each of 1,000 arrays."""
    tails = list(itertools.product(range(1, 11), repeat=3))
    tails = tails if case == "1,000 shapes" else tails[:10] * 100

    def state(rank: int) -> State:
        return {
            f"model.layers.{i}.weight": dv.Shard(
                np.full((1, *tail), rank % 256, "u1"), shape=(ranks, *tail), offset=(rank, 0, 0, 0)
            )
            for i, tail in enumerate(tails)
        }

    place = None, folder
    _core.prepare_folder(place)
    own = [{f"rng{rank}": np.zeros(8)} if "key" in case else {} for rank in range(ranks)]
    shares = [
        _core.write_share(place, state(rank) | own[rank], rank, ranks) for rank in range(ranks)
    ]
    target = state(ranks - 1)
    tree = dict.fromkeys(itertools.chain(target, *own))
    for shard in target.values():
        shard.local.fill(0)
    times = [
        best_ms(lambda: _core.commit_shares(place, shares, tree, None), rounds),
        best_ms(lambda: dv.open(folder), rounds),
        best_ms(lambda: dv.load_into(folder, target, strict=False), rounds),
    ]
    if any((shard.local != (ranks - 1) % 256).any() for shard in target.values()):
        raise RuntimeError("the load gave a wrong result")
    manifest = (folder / "devferry.sharded.json").stat().st_size
    remove(folder)
    label = f"{ranks} ranks, {case}"
    return [label, *map(figure, times), figure(manifest / MIB)]


def time_scaling(folder: Path, rounds: int) -> None:
    rows = [
        simulate(folder / "simulated", ranks, rounds, case)
        for case in ("10 shapes", "10 shapes and a key each", "1,000 shapes")
        for ranks in (64, 256, 1024)
    ]
    header = ["", "plan and commit", "open", "open and load one rank's part", "manifest, MiB"]
    print_table("A simulated job with 1,000 arrays, in ms", header, rows)


def main() -> None:
    parts = {"held": time_held, "ranks": time_ranks, "scaling": time_scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--part", choices=parts, action="append")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    for name in options.part or parts:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            parts[name](Path(folder), options.rounds)


if __name__ == "__main__":
    main()
