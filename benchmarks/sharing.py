"""Handing tensors to a spawned worker through a pipe, beside `torch.multiprocessing` and pickle."""

import argparse
import multiprocessing
import pickle
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from harness import MIB, figure, import_torch, print_table

import devferry as dv

# Importing it makes pipes send tensors in the way of `torch.multiprocessing`.
torch = import_torch()

# The number of tensors, and the bytes in each.
CASES = {"1 x 256 MiB": (1, 256 * MIB), "1 x 4 MiB": (1, 4 * MIB), "300 x 4 KiB": (300, 4096)}
POOL = dv.Pool("cpu", shareable=True)


def work(pipe: Connection) -> None:
    """Answer once the tensors can be used, again once they have been read, and then drop them."""
    while (message := pipe.recv()) is not None:
        if isinstance(message, bytes):
            message = pickle.loads(message)
        tensors = message.open() if isinstance(message, dv.Shared) else message
        pipe.send(None)
        pipe.send([(int(each.min()), int(each.max())) for each in tensors])
        del message, tensors
        pipe.send(None)


def ordinary(nbytes: int) -> Any:
    """Return a tensor in PyTorch's own memory."""
    return torch.empty(nbytes, dtype=torch.uint8)


def pooled(nbytes: int) -> Any:
    """Return a tensor in shareable memory."""
    return torch.from_dlpack(dv.empty(nbytes, "u1", allocator=POOL))


# How each contender allocates its tensors, and what it sends for them.
CONTENDERS: dict[str, tuple[Callable[[int], Any], Callable[[Any], Any]]] = {
    "share": (ordinary, dv.share),
    "share from a pool": (pooled, dv.share),
    "torch.multiprocessing": (ordinary, lambda tensors: tensors),
    "pickle": (ordinary, pickle.dumps),
}


def hand_off(pipe: Connection, name: str, case: str, value: int) -> tuple[float, float]:
    """Return the seconds until new tensors have arrived, and until they have also been read."""
    (allocate, wrap), (count, nbytes) = CONTENDERS[name], CASES[case]
    tensors = [allocate(nbytes).fill_(value) for _ in range(count)]
    start = time.perf_counter()
    pipe.send(wrap(tensors))
    pipe.recv()
    arrived = time.perf_counter()
    extremes = pipe.recv()
    read = time.perf_counter()
    pipe.recv()
    if extremes != [(value, value)] * count:
        raise RuntimeError(f"{name} gave a wrong result")
    return arrived - start, read - start


def measure(pipe: Connection, case: str, rounds: int) -> dict[str, list[tuple[float, float]]]:
    """Let the contenders take turns. A first hand-off in each turn warms the segments."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in ["cold", *CONTENDERS]}
    for value in range(rounds):
        dv.Device("cpu").trim()
        times["cold"].append(hand_off(pipe, "share", case, value % 256))
        for name in CONTENDERS:
            hand_off(pipe, name, case, 255)
            times[name].append(hand_off(pipe, name, case, value % 256))
    return times


def main() -> None:
    """Print the median times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    rounds = parser.parse_known_args()[0].rounds
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    worker = context.Process(target=work, args=(far_end,), daemon=True)
    worker.start()
    far_end.close()
    hand_off(pipe, "share", "1 x 4 MiB", 0)
    times = {case: measure(pipe, case, rounds) for case in CASES}
    pipe.send(None)
    worker.join()

    for index, moment in enumerate(["have arrived", "have also been read once"]):
        rows = []
        for case, by_name in times.items():
            medians = {
                name: statistics.median(pair[index] for pair in pairs)
                for name, pairs in by_name.items()
            }
            baseline = medians["torch.multiprocessing"]
            cells = [f"{figure(s * 1e3)} ({figure(baseline / s)})" for s in medians.values()]
            rows.append([case, *cells])
        title = f"Until new tensors {moment}, ms (times sooner than torch.multiprocessing)"
        print_table(title, ["Tensors", "share, cold", *CONTENDERS], rows)


if __name__ == "__main__":
    main()
