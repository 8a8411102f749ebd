"""Host copies of strided views: devferry, NumPy, PyTorch and the memory system's limit."""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from harness import MIB, Contender, copy_at_limit, figure, import_torch, print_table, race
from numpy.typing import DTypeLike, NDArray

import devferry as dv

torch = import_torch()

View = NDArray[Any]

PEERS = ("NumPy", "PyTorch")
COLUMNS = ("devferry", *PEERS, "limit")
SOURCE_BYTES = 512 * MIB
MAX_COPY_BYTES = 256 * MIB
CHART = Path(__file__).parents[1] / "build" / "host-copies.svg"


@dataclass(frozen=True)
class Result:
    """The speeds of one copy, in payload GB/s by contender."""

    label: str
    speeds: dict[str, float]

    @property
    def against_peers(self) -> float:
        """The ratio of devferry's speed to the better peer's."""
        return self.speeds["devferry"] / max(self.speeds.get(peer, 0) for peer in PEERS)

    @property
    def against_limit(self) -> float:
        """The ratio of devferry's speed to the limit."""
        return self.speeds["devferry"] / self.speeds["limit"]


@functools.cache
def source_bytes() -> NDArray[np.uint8]:
    """Return random bytes that are finite numbers in any type, at any alignment."""
    words = np.random.default_rng(0).integers(1 << 64, size=SOURCE_BYTES // 8, dtype=np.uint64)
    words &= np.uint64(0x3F3F3F3F3F3F3F3F)
    return words.view(np.uint8)


@functools.cache
def output_bytes() -> NDArray[np.uint8]:
    """Return the memory that all contenders write to, with its pages already faulted in."""
    return np.ones(MAX_COPY_BYTES, np.uint8)


def source(dtype: DTypeLike, *shape: int, offset: int = 0) -> View:
    """Return a C-order array that starts `offset` items into the random bytes."""
    return source_bytes().view(dtype)[offset : offset + math.prod(shape)].reshape(shape)


def dense_cases() -> dict[str, View]:
    """Return the views that use every byte they span, or nearly."""
    return {
        "float32 4096x4096 .T": source("f4", 4096, 4096).T,
        "float32 5000x5003 .T": source("f4", 5000, 5003).T,
        "float64 4096x4096 .T": source("f8", 4096, 4096).T,
        "uint8 8192x8192 .T": source("u1", 8192, 8192).T,
        "float32 (64,64,56,56) NCHW to NHWC": source("f4", 64, 64, 56, 56).transpose(0, 2, 3, 1),
        "float32 (64,56,56,64) NHWC to NCHW": source("f4", 64, 56, 56, 64).transpose(0, 3, 1, 2),
        "uint8 (16,1080,1920,3) channels first": np.moveaxis(source("u1", 16, 1080, 1920, 3), 3, 1),
        "uint8 (16,3,1080,1920) channels last": np.moveaxis(source("u1", 16, 3, 1080, 1920), 1, 3),
        "float32 (16,16,16,16,16,32) axes (4,1,5,0,3,2)": (
            source("f4", 16, 16, 16, 16, 16, 32).transpose(4, 1, 5, 0, 3, 2)
        ),
        "float32 4096x8192 [::-1, ::-1]": source("f4", 4096, 8192)[::-1, ::-1],
        "float32 384^3 [1:-1, 1:-1, 1:-1]": source("f4", 384, 384, 384)[1:-1, 1:-1, 1:-1],
        "contiguous, 256 MiB": source("f4", 64 * MIB),
    }


def sparse_cases() -> dict[str, View]:
    """Return the views with gaps, for which a copy reads more bytes than it writes."""
    return {
        "sparse: float32 8192x8192 [::2, ::2]": source("f4", 8192, 8192)[::2, ::2],
        "sparse: float32 512^3 [:, :, :2]": source("f4", 512, 512, 512)[:, :, :2],
        "sparse: float32 (2^24,4) [:, 1]": source("f4", 1 << 24, 4)[:, 1],
    }


def random_case(seed: int) -> tuple[str, View]:
    """Return a permuted, partly reversed array of 32 MiB or more, with a random alignment."""
    random = np.random.default_rng(seed)
    dtype = np.dtype(random.choice(["u1", "i2", "f4", "f8", "c16"]))
    rank = int(random.integers(2, 7))
    short = [int(random.integers(2, 9)) for _ in range(random.binomial(rank - 1, 0.4))]
    long_axes = rank - len(short)
    side = (32 * MIB / dtype.itemsize / math.prod(short)) ** (1 / long_axes)
    long = [math.ceil(side * random.uniform(1, 1.1)) | 1 for _ in range(long_axes)]
    shape = random.permutation(short + long).tolist()
    order = random.permutation(rank).tolist()
    flipped = tuple(axis for axis in range(rank) if random.random() < 0.2)
    array = source(dtype, *shape, offset=int(random.integers(64)))
    label = f"{dtype} {shape} axes {order} flipped {list(flipped)}".replace(", ", ",")
    return label, np.flip(array.transpose(order), flipped)


def writer(run: Callable[[], object], out: NDArray[np.uint8], expected: View) -> Contender:
    """Return a contender that has to leave the bytes of `expected` in `out`."""
    wanted = expected.reshape(-1).view(np.uint8)
    return Contender(run, lambda: out.fill(0xFF), lambda: np.array_equal(out, wanted))


def contenders(view: View) -> dict[str, Contender]:
    """Return a contender for each library that can copy `view` into an existing C-order array."""
    flat = output_bytes()[: view.nbytes]
    out = flat.view(view.dtype).reshape(view.shape)
    runs = {
        "devferry": functools.partial(dv.copy, out, view),
        "NumPy": functools.partial(np.copyto, out, view),
    }
    if min(view.strides) >= 0:  # PyTorch has no negative strides.
        runs["PyTorch"] = functools.partial(torch.from_numpy(out).copy_, torch.from_numpy(view))
    expected = np.ascontiguousarray(view)
    return {name: writer(run, flat, expected) for name, run in runs.items()}


def measure(label: str, view: View, rounds: int) -> Result:
    """Race the contenders and the limit, with flushed caches."""
    dst, src = output_bytes()[: view.nbytes], source_bytes()[: view.nbytes]
    limit = writer(lambda: copy_at_limit(dst, src), dst, src)
    seconds = race({**contenders(view), "limit": limit}, rounds=rounds)
    return Result(label, {name: view.nbytes / best / 1e9 for name, best in seconds.items()})


def print_results(title: str, results: Sequence[Result]) -> None:
    """Print speeds, and devferry's ratios to the better peer and to the limit."""
    rows = [
        [
            result.label,
            *(figure(result.speeds.get(name)) for name in COLUMNS),
            figure(result.against_peers),
            figure(result.against_limit),
        ]
        for result in results
    ]
    print_table(f"{title}, payload GB/s", ["Case", *COLUMNS, "/ peer", "/ limit"], rows)


def print_means(results: Sequence[Result], dense: Sequence[Result]) -> None:
    """Print the geometric means and the worst case."""
    ratios = [result.against_peers for result in results]
    of_limit = geometric_mean(result.against_limit for result in dense)
    print(f"Against the better peer, {len(ratios)} cases: ", end="")
    print(f"geometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")
    print(f"Against the limit, {len(dense)} dense cases: geometric mean {of_limit:.2f}")


def draw_chart(results: Sequence[Result], path: Path) -> None:
    """Save the speeds as bars, with the limit as a mark."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "devferry", "font.size": 9})
    chart, axes = plt.subplots(figsize=(9, 6.5), layout="constrained")
    rows = np.arange(len(results))
    speeds = {name: [result.speeds.get(name, 0) for result in results] for name in COLUMNS}
    for place, (name, color) in enumerate(zip(COLUMNS[:-1], ("C0", "0.75", "0.45"), strict=True)):
        axes.barh(rows + 0.27 * (place - 1), speeds[name], 0.27, color=color, label=name)
    axes.plot(speeds["limit"], rows, "k|", markersize=16, label="limit")
    axes.set_yticks(rows, [result.label for result in results])
    axes.invert_yaxis()
    axes.set_xlabel("payload GB/s")
    chart.legend(loc="outside upper right", ncols=len(COLUMNS), frameon=False)
    chart.savefig(path, metadata={"Date": None, "Creator": None})


def report_cases(rounds: int) -> None:
    """Measure the standard cases."""
    dense = [measure(label, view, rounds) for label, view in dense_cases().items()]
    sparse = [measure(label, view, rounds) for label, view in sparse_cases().items()]
    print_results("Host copies", dense + sparse)
    print_means(dense + sparse, dense)
    CHART.parent.mkdir(exist_ok=True)
    draw_chart(dense + sparse, CHART)


def report_random(rounds: int) -> None:
    """Measure 100 seeded layouts, for at most two rounds, and list the worst by either ratio."""
    results = [measure(*random_case(seed), min(rounds, 2)) for seed in range(100)]
    by_peers = sorted(results, key=lambda result: result.against_peers)
    by_limit = sorted(results, key=lambda result: result.against_limit)
    worst = {result.label: result for result in by_peers[:4] + by_limit[:4]}
    print_results("The worst random layouts", list(worst.values()))
    print_means(results, results)


def report_sizes(rounds: int) -> None:
    """Measure repeated copies of one array, which stays in the cache if it fits."""
    rows = []
    for exponent in (4, 7, 10, 13, 15, 17, 19, 20, 21, 22, 23, 24, 25):
        nbytes = 1 << exponent
        array = source("f4", 1 << ((exponent - 2) // 2), 1 << ((exponent - 1) // 2))
        rows.append([f"{nbytes:,}"])
        for view in (array, array.T):
            both = {name: contenders(view)[name] for name in ("devferry", "NumPy")}
            calls = min(2000, max(2, 8 * MIB // nbytes))
            ours, numpy = race(both, rounds=3 * rounds, calls=calls, cold=False).values()
            rows[-1] += [figure(ours * 1e6), figure(numpy * 1e6), figure(numpy / ours)]
    header = ["Bytes", "contiguous", "NumPy", "speed-up", "transposed", "NumPy", "speed-up"]
    print_table("float32 matrices by size, microseconds a call", header, rows)


def main() -> None:
    """Run the chosen sections, or all."""
    parser = argparse.ArgumentParser(description=__doc__)
    reports = {"cases": report_cases, "random": report_random, "sizes": report_sizes}
    for name, report in reports.items():
        parser.add_argument(
            f"--{name}", dest="reports", action="append_const", const=report, help=report.__doc__
        )
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    print(f"{dv._core.thread_count()} cores, NumPy {np.__version__}, PyTorch {torch.__version__}")
    for report in arguments.reports or reports.values():
        report(arguments.rounds)


if __name__ == "__main__":
    main()
