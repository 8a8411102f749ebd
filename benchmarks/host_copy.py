"""Host copies of strided views: devferry, NumPy, PyTorch, OpenCV and the memory system's limit."""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import cv2
import ml_dtypes
import numpy as np
from harness import MIB, Contender, copy_at_limit, figure, import_torch, print_table, race
from numpy.typing import DTypeLike, NDArray

import devferry as dv

torch = import_torch()

View = NDArray[Any]

# Writes a case's result into the given C-order array.
Writer = Callable[[View], object]

PEERS = ("NumPy", "PyTorch", "OpenCV")
COLUMNS = ("devferry", *PEERS, "limit")
SOURCE_BYTES = 512 * MIB
MAX_COPY_BYTES = 256 * MIB
CHART = Path(__file__).parents[1] / "build" / "host-copies.svg"


@dataclass(frozen=True)
class Case:
    """A view to copy, the type to convert it to, if any, and OpenCV's way, if it has one."""

    view: View
    dtype: DTypeLike | None = None
    opencv: Writer | None = None

    @property
    def result_dtype(self) -> np.dtype[Any]:
        """The type of the destination."""
        return self.view.dtype if self.dtype is None else np.dtype(self.dtype)


@dataclass(frozen=True)
class Result:
    """The speeds of one copy, in payload GB/s by contender."""

    label: str
    speeds: dict[str, float]

    @property
    def against_peers(self) -> float:
        """The ratio of devferry's speed to the best peer's."""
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


def transposed(matrix: View) -> Case:
    """Return the case that exchanges the rows and columns of a matrix or an image."""
    return Case(matrix.swapaxes(0, 1), opencv=lambda out: cv2.transpose(matrix, out))


def channels_first(images: View) -> Case:
    """Return the case that splits a batch of images into planes."""

    def split(out: View) -> None:
        for image, planes in zip(images, out, strict=True):
            cv2.split(image, list(planes))

    return Case(np.moveaxis(images, 3, 1), opencv=split)


def channels_last(batch: View) -> Case:
    """Return the case that merges a batch of planes into images."""

    def merge(out: View) -> None:
        for planes, image in zip(batch, out, strict=True):
            cv2.merge(list(planes), image)

    return Case(np.moveaxis(batch, 1, 3), opencv=merge)


def dense_cases() -> dict[str, Case]:
    """Return the views that use every byte they span, or nearly."""
    wide = source("f4", 4096, 8192)
    return {
        "float32 4096x4096 .T": transposed(source("f4", 4096, 4096)),
        "float32 5000x5003 .T": transposed(source("f4", 5000, 5003)),
        "float64 4096x4096 .T": transposed(source("f8", 4096, 4096)),
        "uint8 8192x8192 .T": transposed(source("u1", 8192, 8192)),
        "float32 (64,64,56,56) NCHW to NHWC": channels_last(source("f4", 64, 64, 56, 56)),
        "float32 (64,56,56,64) NHWC to NCHW": channels_first(source("f4", 64, 56, 56, 64)),
        "uint8 (16,1080,1920,3) channels first": channels_first(source("u1", 16, 1080, 1920, 3)),
        "uint8 (16,3,1080,1920) channels last": channels_last(source("u1", 16, 3, 1080, 1920)),
        "float32 (16,16,16,16,16,32) axes (4,1,5,0,3,2)": Case(
            source("f4", 16, 16, 16, 16, 16, 32).transpose(4, 1, 5, 0, 3, 2)
        ),
        "float32 4096x8192 [::-1, ::-1]": Case(
            wide[::-1, ::-1], opencv=lambda out: cv2.flip(wide, -1, out)
        ),
        "float32 384^3 [1:-1, 1:-1, 1:-1]": Case(source("f4", 384, 384, 384)[1:-1, 1:-1, 1:-1]),
        "contiguous, 256 MiB": Case(source("f4", 64 * MIB)),
    }


def sparse_cases() -> dict[str, Case]:
    """Return the views with gaps, for which a copy reads more bytes than it writes."""
    return {
        "sparse: float32 8192x8192 [::2, ::2]": Case(source("f4", 8192, 8192)[::2, ::2]),
        "sparse: float32 512^3 [:, :, :2]": Case(source("f4", 512, 512, 512)[:, :, :2]),
        "sparse: float32 (2^24,4) [:, 1]": Case(source("f4", 1 << 24, 4)[:, 1]),
    }


def more_dense_cases() -> dict[str, Case]:
    """Return dense views that are not part of any mean."""
    image = source("u1", 4000, 6000, 3)
    return {
        "uint8 (4000,6000,3) rows and columns exchanged": transposed(image),
        "uint8 (4096,4096,3) rows and columns exchanged": transposed(source("u1", 4096, 4096, 3)),
        "uint8 (4000,6000,3) mirrored": Case(
            image[:, ::-1], opencv=lambda out: cv2.flip(image, 1, out)
        ),
        "uint8 (4000,6000,3) RGB to BGR": Case(
            image[..., ::-1], opencv=lambda out: cv2.cvtColor(image, cv2.COLOR_RGB2BGR, out)
        ),
        "uint8 7001x9001 .T": transposed(source("u1", 7001, 9001)),
        "int16 4096x11008 .T": transposed(source("i2", 4096, 11008)),
        "int16 (16,2048,16,64) axes (0,2,1,3)": Case(source("i2", 16, 2048, 16, 64).swapaxes(1, 2)),
    }


def converting_cases() -> dict[str, Case]:
    """Return the copies that change the type, and some of them the layout too."""
    bfloat16 = ml_dtypes.bfloat16
    images = source("u1", 256, 224, 224, 3)
    planes = np.moveaxis(images, 3, 1)
    parameters = cv2.dnn.Image2BlobParams()
    return {
        "48 Mi float32 to bfloat16": Case(source("f4", 48 * MIB), bfloat16),
        "48 Mi float32 to float16": Case(source("f4", 48 * MIB), "f2"),
        "48 Mi bfloat16 to float32": Case(source(bfloat16, 48 * MIB), "f4"),
        "24 Mi float64 to float32": Case(source("f8", 24 * MIB), "f4"),
        "uint8 (256,224,224,3) to float32, channels first": Case(
            planes,
            "f4",
            lambda out: cv2.dnn.blobFromImagesWithParams(list(images), out, parameters),
        ),
        "uint8 (256,224,224,3) to bfloat16, channels first": Case(planes, bfloat16),
        "float32 4096x11008 .T to bfloat16": Case(source("f4", 4096, 11008).T, bfloat16),
        "float64 256^3, axes reversed, to float32": Case(source("f8", 256, 256, 256).T, "f4"),
        "int16 (8 Mi,2) .T to float32": Case(source("i2", 8 * MIB, 2).T, "f4"),
    }


def random_case(seed: int) -> tuple[str, Case]:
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
    return label, Case(np.flip(array.transpose(order), flipped))


def writer(run: Callable[[], object], out: NDArray[np.uint8], expected: View) -> Contender:
    """Return a contender that has to leave the bytes of `expected` in `out`."""
    wanted = expected.reshape(-1).view(np.uint8)
    return Contender(run, lambda: out.fill(0xFF), lambda: np.array_equal(out, wanted))


def as_tensor(array: View) -> Any:
    """Return a tensor over the memory of `array`."""
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def contenders(case: Case) -> dict[str, Contender]:
    """Return a contender for each library that can copy the case into an existing C-order array."""
    view, dtype = case.view, case.result_dtype
    flat = output_bytes()[: view.size * dtype.itemsize]
    out = flat.view(dtype).reshape(view.shape)
    options: dict[str, Any] = {} if case.dtype is None else {"casting": "unsafe"}
    runs: dict[str, Callable[[], object]] = {
        "devferry": functools.partial(dv.copy, out, view, **options),
        "NumPy": functools.partial(np.copyto, out, view, **options),
    }
    if min(view.strides) >= 0:  # PyTorch has no negative strides.
        runs["PyTorch"] = functools.partial(as_tensor(out).copy_, as_tensor(view))
    if case.opencv is not None:
        runs["OpenCV"] = functools.partial(case.opencv, out)
    expected = np.ascontiguousarray(view, dtype)
    return {name: writer(run, flat, expected) for name, run in runs.items()}


def measure(label: str, case: Case, rounds: int) -> Result:
    """Race the contenders and the limit, with flushed caches.

    The payload is the mean of the bytes read and written.
    """
    nbytes = (case.view.nbytes + case.view.size * case.result_dtype.itemsize) // 2
    dst, src = output_bytes()[:nbytes], source_bytes()[:nbytes]
    limit = writer(lambda: copy_at_limit(dst, src), dst, src)
    seconds = race({**contenders(case), "limit": limit}, rounds=rounds)
    return Result(label, {name: nbytes / best / 1e9 for name, best in seconds.items()})


def measure_all(cases: dict[str, Case], rounds: int) -> list[Result]:
    """Measure each case."""
    return [measure(label, case, rounds) for label, case in cases.items()]


def print_results(title: str, results: Sequence[Result]) -> None:
    """Print speeds, and devferry's ratios to the best peer and to the limit."""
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
    print(f"Against the best peer, {len(ratios)} cases: ", end="")
    print(f"geometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")
    print(f"Against the limit, {len(dense)} dense cases: geometric mean {of_limit:.2f}")


def draw_chart(results: Sequence[Result], path: Path) -> None:
    """Save the speeds as bars, with the limit as a mark."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "devferry", "font.size": 9})
    chart, axes = plt.subplots(figsize=(9, 6.5), layout="constrained")
    rows = np.arange(len(results))
    speeds = {name: [result.speeds.get(name, 0) for result in results] for name in COLUMNS}
    colors = ("C0", "0.8", "0.55", "0.3")
    for place, (name, color) in enumerate(zip(COLUMNS[:-1], colors, strict=True)):
        axes.barh(rows + 0.21 * (place - 1.5), speeds[name], 0.21, color=color, label=name)
    axes.plot(speeds["limit"], rows, "k|", markersize=16, label="limit")
    axes.set_yticks(rows, [result.label for result in results])
    axes.invert_yaxis()
    axes.set_xlabel("payload GB/s")
    chart.legend(loc="outside upper right", ncols=len(COLUMNS), frameon=False)
    chart.savefig(path, metadata={"Date": None, "Creator": None})


def report_cases(rounds: int) -> None:
    """Measure the standard cases."""
    dense = measure_all(dense_cases(), rounds)
    sparse = measure_all(sparse_cases(), rounds)
    print_results("Host copies", dense + sparse)
    print_means(dense + sparse, dense)
    print_results("More dense layouts", measure_all(more_dense_cases(), rounds))
    CHART.parent.mkdir(exist_ok=True)
    draw_chart(dense + sparse, CHART)


def report_converting(rounds: int) -> None:
    """Measure the copies that convert."""
    results = measure_all(converting_cases(), rounds)
    print_results("Converting copies", results)
    print_means(results, results)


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
            both = {name: contenders(Case(view))[name] for name in ("devferry", "NumPy")}
            calls = min(2000, max(2, 8 * MIB // nbytes))
            ours, numpy = race(both, rounds=3 * rounds, calls=calls, cold=False).values()
            rows[-1] += [figure(ours * 1e6), figure(numpy * 1e6), figure(numpy / ours)]
    header = ["Bytes", "contiguous", "NumPy", "speed-up", "transposed", "NumPy", "speed-up"]
    print_table("float32 matrices by size, microseconds a call", header, rows)


def main() -> None:
    """Run the chosen sections, or all."""
    parser = argparse.ArgumentParser(description=__doc__)
    reports = {
        "cases": report_cases,
        "converting": report_converting,
        "random": report_random,
        "sizes": report_sizes,
    }
    for name, report in reports.items():
        parser.add_argument(
            f"--{name}", dest="reports", action="append_const", const=report, help=report.__doc__
        )
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    versions = f"NumPy {np.__version__}, PyTorch {torch.__version__}, OpenCV {cv2.__version__}"
    print(f"{dv._core.thread_count()} cores, {versions}")
    for report in arguments.reports or reports.values():
        report(arguments.rounds)


if __name__ == "__main__":
    main()
