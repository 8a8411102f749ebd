"""Pickle round trips: tiny arrays against NumPy's, and how time and memory grow."""

import argparse
import pickle
import subprocess
import sys
from typing import Any

import numpy as np
from harness import MIB, Contender, figure, print_table, producer, race, resident_bytes

import devferry as dv


def round_trip(value: Any, protocol: int = 5) -> Any:
    """Pickle in band, and load again."""
    return pickle.loads(pickle.dumps(value, protocol))


def tiny(rounds: int) -> None:
    """Measure round trips of an array of four float32 values."""
    host = np.arange(4, dtype="f4")

    def contender(array: Any, protocol: int) -> Contender:
        def run() -> Any:
            return round_trip(array, protocol)

        return Contender(run, lambda: None, lambda: np.array_equal(run(), host))

    rows = []
    for protocol in (4, 5):
        arrays = {"devferry": dv.to_device(host, device="cpu"), "NumPy": host}
        both = {name: contender(array, protocol) for name, array in arrays.items()}
        ours, numpy = race(both, rounds=4 * rounds, calls=1000, cold=False).values()
        rows.append([str(protocol), figure(ours * 1e6), figure(numpy * 1e6), figure(numpy / ours)])
    header = ["Protocol", "devferry", "NumPy", "speed-up"]
    print_table("Pickle round trip of 16 bytes on cpu, microseconds", header, rows)


def measure_growth(work: str, count: int, nbytes: int, rounds: int) -> None:
    """Runs in a new process. Prints the seconds, and the peak memory in addition to the input."""
    host = np.arange(nbytes // 4, dtype="u4").reshape(-1, 4 if nbytes < MIB else 2048)
    arrays = [dv.to_device(host, device="cpu") for _ in range(count)]
    runs = {
        "transposed copy": lambda: [array.T.copy(order="C").T for array in arrays],
        "pickle and load": lambda: round_trip(arrays),
        "pack and unpack": lambda: dv.pack(arrays).unpack(),
    }
    before = resident_bytes("VmRSS")
    runs[work]()
    peak = resident_bytes("VmHWM") - before
    contender = producer(runs[work], lambda made: np.array_equal(made[-1].get(), host))
    print(race({work: contender}, rounds=rounds)[work], peak)


def growth(rounds: int) -> None:
    """Measure how time and memory grow with ten times the bytes, and with ten times the arrays."""
    steps = {
        "40 to 400 MiB": [(1, 40 * MIB), (1, 400 * MIB)],
        "10,000 to 100,000 arrays": [(10_000, 64), (100_000, 64)],
    }
    rows = []
    for work in ("transposed copy", "pickle and load", "pack and unpack"):
        for label, sizes in steps.items():
            command = [sys.executable, __file__, f"--rounds={rounds}", "--growth", work]
            outputs = [subprocess.check_output([*command, *map(str, size)]) for size in sizes]
            (short, small), (long, large) = (map(float, output.split()) for output in outputs)
            times = [short * 1e3, long * 1e3, long / short]
            sizes_mib = [small / MIB, large / MIB, large / small]
            rows.append([f"{work}, {label}", *map(figure, times + sizes_mib)])
    header = ["Work", "ms", "ms at 10x", "ratio", "MiB", "MiB at 10x", "ratio"]
    print_table("Time and peak extra memory on cpu", header, rows)


def main() -> None:
    """Run both sections."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--growth", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.growth:
        work, count, nbytes = arguments.growth
        measure_growth(work, int(count), int(nbytes), arguments.rounds)
        return
    tiny(arguments.rounds)
    growth(arguments.rounds)


if __name__ == "__main__":
    main()
