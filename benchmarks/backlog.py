"""How time and memory grow with the number of pending operations, and of queues."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import MIB, figure, print_table, resident_bytes

import devferry as dv

COUNTS = (10_000, 100_000)
GATE = "DV_KERNEL void gate(int* open) { while (*(volatile int*)open == 0) {} }"

# A function that enqueues the operations, and a function that checks their result.
Work = tuple[Callable[[], object], Callable[[], bool]]
Case = Callable[[int, dv.Queue, dv.Queue], Work]


def ramp(rows: int, columns: int) -> dv.Array:
    return dv.to_device(np.arange(rows * columns, dtype="i4").reshape(rows, columns))


def column_writes(count: int, queue: dv.Queue, _: dv.Queue) -> Work:
    """Write each column of a matrix. The columns' byte ranges all overlap, but no elements do."""
    source, matrix = ramp(count, 4), dv.zeros((4, count), "i4")

    def enqueue() -> None:
        for column in range(count):
            dv.copy(matrix[:, column], source[column], queue=queue)

    return enqueue, lambda: np.array_equal(matrix.get().T, source.get())


def rows_then_columns(count: int, writer: dv.Queue, reader: dv.Queue) -> Work:
    """Write rows on one queue and read columns on another. Every read depends on every write."""
    rows = count // 2
    source, matrix, ends = ramp(rows, 4), dv.zeros((rows, 4), "i4"), dv.zeros((rows, 2), "i4")

    def enqueue() -> None:
        for row in range(rows):
            dv.copy(matrix[row], source[row], queue=writer)
        for turn in range(rows):
            dv.copy(ends[turn], matrix[:: rows - 1, turn % 4], queue=reader)

    expected = np.resize(source.get()[:: rows - 1].T, (rows, 2))
    return enqueue, lambda: np.array_equal(ends.get(), expected)


def columns_in_turns(count: int, first: dv.Queue, second: dv.Queue) -> Work:
    """Alternate between two queues, so that each operation waits for one on the other queue."""
    matrix = dv.zeros((4, count + 1), "i4")
    matrix[:, 0] = 7

    def enqueue() -> None:
        for column in range(count):
            dv.copy(matrix[:, column + 1], matrix[:, column], queue=(first, second)[column % 2])

    return enqueue, lambda: bool((matrix.get() == 7).all())


def new_queues(count: int, *_: dv.Queue) -> Work:
    queues: list[dv.Queue] = []
    return lambda: queues.extend(dv.Queue() for _ in range(count)), lambda: len(queues) == count


CASES: dict[str, Case] = {
    "column writes": column_writes,
    "row writes, then column reads": rows_then_columns,
    "columns, on two queues in turn": columns_in_turns,
    "new queues": new_queues,
}


def pin_threads_to_one_core() -> None:
    """Pin every thread to one core, so that short and long runs are comparable.

    Waking a thread on another core costs more, and only a short run can avoid that cost by luck.
    """
    core = min(os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})


def measure(case: Case, count: int) -> None:
    """Print the total seconds and the peak extra bytes of one case. Runs in a new process."""
    dv.set_default(device="cpu")
    queues, is_open = (dv.Queue(), dv.Queue()), np.zeros(1, "i4")
    enqueue, is_correct = case(count, *queues)
    dv.Kernel(GATE, "gate", "void(int32*)", language="portable")[1, 1, queues[0]](dv.view(is_open))
    queues[1].wait(queues[0].record())
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    enqueue()
    pin_threads_to_one_core()
    is_open[0] = 1
    for queue in queues:
        queue.synchronize()
    print(time.perf_counter() - start, resident_bytes("VmHWM") - before)
    if not is_correct():
        raise RuntimeError("the operations gave a wrong result")


def best_of(rounds: int, name: str, count: int) -> tuple[float, ...]:
    command = [sys.executable, __file__, "--measure", name, str(count)]
    return min(tuple(map(float, subprocess.check_output(command).split())) for _ in range(rounds))


def main() -> None:
    """Measure each case at both counts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each measurement")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(CASES[arguments.measure[0]], int(arguments.measure[1]))
        return
    rows = []
    for name in CASES:
        (short, small), (long, large) = (best_of(arguments.rounds, name, n) for n in COUNTS)
        cells = [short * 1e3, long * 1e3, long / short, small / MIB, large / MIB, large / small]
        rows.append([name, *map(figure, cells)])
    header = ["Work", "ms", "ms at 10x", "ratio", "MiB", "MiB at 10x", "ratio"]
    print_table("10,000 and 100,000 operations, all pending at once on cpu", header, rows)


if __name__ == "__main__":
    main()
