"""CUDA copies and transfers, against the raw driver, CuPy and PyTorch, with their targets."""

import argparse
import ctypes
import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from harness import MIB, Contender, figure, print_table, race
from numpy.typing import NDArray

import devferry as dv

DEVICE = "cuda:0"
# A device copy is so short that it is timed in a batch, with one wait at the end.
BATCH = 20

# Each array is several times the size of a GPU's cache.
PERMUTATIONS = [
    ("f4", (8192, 8192), (1, 0)),
    ("f4", (8000, 8003), (1, 0)),
    ("f8", (4096, 8192), (1, 0)),
    ("f2", (8192, 16384), (1, 0)),
    ("u1", (16384, 16384), (1, 0)),
    ("f4", (256, 64, 56, 56), (0, 2, 3, 1)),
    ("f4", (256, 56, 56, 64), (0, 3, 1, 2)),
    ("u1", (32, 1080, 1920, 3), (0, 3, 1, 2)),
    ("u1", (32, 3, 1080, 1920), (0, 2, 3, 1)),
    ("f4", (32, 16, 16, 16, 16, 32), (4, 1, 5, 0, 3, 2)),
]


@dataclass(frozen=True)
class Library:
    """One library's functions for the operations that are timed."""

    to_device: Callable[[NDArray[Any]], Any]
    permute: Callable[[Any, Sequence[int]], Any]
    enqueue_copy: Callable[[Any, Any], object]
    synchronize: Callable[[], object]
    upload: Callable[[Any, NDArray[Any]], object]
    download: Callable[[Any, NDArray[Any]], object]


def find_libraries(queue: dv.Queue, *, peers: bool) -> dict[str, Library]:
    """Return devferry, and the peers that are installed."""
    found = {
        "devferry": Library(
            functools.partial(dv.to_device, device=DEVICE),
            lambda array, axes: array.transpose(*axes),
            functools.partial(dv.copy, queue=queue),
            queue.synchronize,
            lambda array, host: array.set(host),
            lambda array, host: array.get(host),
        )
    }
    if peers and importlib.util.find_spec("cupy"):
        cupy = importlib.import_module("cupy")
        found["CuPy"] = Library(
            cupy.array,
            cupy.transpose,
            cupy.copyto,
            cupy.cuda.runtime.deviceSynchronize,
            lambda array, host: array.set(host),
            lambda array, host: array.get(out=host),
        )
    if peers and importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        if torch.cuda.is_available():
            found["PyTorch"] = Library(
                lambda host: torch.from_numpy(host).to(DEVICE),
                torch.permute,
                lambda dst, src: dst.copy_(src),
                torch.cuda.synchronize,
                lambda array, host: array.copy_(torch.from_numpy(host)),
                lambda array, host: torch.from_numpy(host).copy_(array),
            )
    return found


class RawDriver:
    """Linear copies made directly through the CUDA driver, on a queue's stream."""

    def __init__(self, queue: dv.Queue) -> None:
        """Make the first GPU's primary context current."""
        self.library = ctypes.CDLL("libcuda.so.1")
        self.is_double = hasattr(self.library, "cudaDoubleCount")
        self.stream = ctypes.c_void_p(queue.__cuda_stream__()[1])
        context = ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxPushCurrent_v2", context)

    def call(self, name: str, *arguments: object) -> None:
        """Call a driver function, and raise if it fails."""
        if (code := getattr(self.library, name)(*arguments)) != 0:
            raise RuntimeError(f"{name} returned {code}")

    def copy(self, dst: dv.Array, src: dv.Array, times: int = 1) -> None:
        """Copy one whole buffer to another, and wait."""
        arguments = [ctypes.c_uint64(n) for n in (dst.buffer.ptr, src.buffer.ptr, src.nbytes)]
        for _ in range(times):
            self.call("cuMemcpyAsync", *arguments, self.stream)
        self.call("cuStreamSynchronize", self.stream)


def random_array(dtype: str, shape: Sequence[int]) -> NDArray[Any]:
    """Return random finite numbers."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    bits = np.frombuffer(np.random.default_rng(0).bytes(nbytes), np.uint8) & 0x3F
    return bits.view(dtype).reshape(shape)


def device_writer(
    library: Library, run: Callable[[], object], dst: Any, expected: NDArray[Any]
) -> Contender:
    """Return a contender that has to leave `expected` in the device array `dst`."""
    scratch = np.empty_like(expected)

    def is_correct() -> bool:
        library.download(dst, scratch)
        return np.array_equal(scratch.view(np.uint8), expected.view(np.uint8))

    def reset() -> None:
        scratch.fill(0)
        library.upload(dst, scratch)
        library.synchronize()

    return Contender(run, reset, is_correct)


def permuter(
    library: Library, host: NDArray[Any], axes: Sequence[int], expected: NDArray[Any], batch: int
) -> Contender:
    """Return a contender that permutes `host`'s copy on the device `batch` times."""
    src = library.permute(library.to_device(host), axes)
    dst = library.to_device(expected)

    def run() -> None:
        for _ in range(batch):
            library.enqueue_copy(dst, src)
        library.synchronize()

    return device_writer(library, run, dst, expected)


def uploader(library: Library, host: NDArray[Any]) -> Contender:
    """Return a contender that uploads `host` into an existing array."""
    dst = library.to_device(host)
    return device_writer(
        library, lambda: (library.upload(dst, host), library.synchronize()), dst, host
    )


def downloader(library: Library, host: NDArray[Any], index: tuple[slice, ...]) -> Contender:
    """Return a contender that downloads a view of `host`'s copy into an existing array."""
    view = library.to_device(host)[index]
    out = np.empty(view.shape, host.dtype)
    return Contender(
        lambda: library.download(view, out),
        lambda: out.fill(0),
        lambda: np.array_equal(out, host[index]),
    )


class Table:
    """Rows of speeds, each judged against devferry's target for it."""

    COLUMNS = ("devferry", "driver", "CuPy", "PyTorch")

    def __init__(self, rounds: int) -> None:
        """Start with no rows."""
        self.rounds = rounds
        self.rows: list[list[str]] = []

    def add(
        self,
        label: str,
        nbytes: int,
        contenders: Mapping[str, Contender],
        targets: Mapping[str, float],
    ) -> None:
        """Time the contenders and add a row.

        `targets` maps a contender to the multiple of its speed that devferry should reach.
        """
        seconds = race(contenders, rounds=self.rounds, cold=False)
        speeds = {name: nbytes / best / 1e9 for name, best in seconds.items()}
        verdicts = []
        for name, factor in targets.items():
            if name in speeds:
                ratio = speeds["devferry"] / speeds[name]
                verdict = "met" if ratio >= factor else "MISSED"
                verdicts.append(f"{ratio:.2f} x {name} ({factor}: {verdict})")
            else:
                verdicts.append(f"{name} absent")
        figures = [figure(speeds.get(name)) for name in self.COLUMNS]
        self.rows.append([label, *figures, ", ".join(verdicts)])

    def print(self, title: str) -> None:
        """Print the rows, and start again."""
        print_table(f"{title}, payload GB/s", ["Case", *self.COLUMNS, "Ratio (target)"], self.rows)
        self.rows = []


def report_permutations(
    table: Table, libraries: Mapping[str, Library], driver: RawDriver, *, small: bool
) -> None:
    """Measure transposes and permutations within the device."""
    ours, batch = libraries["devferry"], 1 if small else BATCH
    for dtype, full_shape, axes in PERMUTATIONS:
        shape = tuple(max(3, n // 32) if small else n for n in full_shape)
        host = random_array(dtype, shape)
        expected = np.ascontiguousarray(host.transpose(axes))
        contenders = {
            name: permuter(library, host, axes, expected, batch)
            for name, library in libraries.items()
        }
        dst, src = ours.to_device(host), ours.to_device(host)
        plain = functools.partial(driver.copy, dst, src, batch)
        contenders["driver"] = device_writer(ours, plain, dst, host)
        label = f"{host.dtype} {shape} axes {axes}".replace(", ", ",")
        table.add(label, host.nbytes * batch, contenders, {"driver": 0.85, "CuPy": 1, "PyTorch": 1})
    table.print("Permutations on the device, against a plain copy")


def report_transfers(
    table: Table, libraries: Mapping[str, Library], driver: RawDriver, *, small: bool
) -> None:
    """Measure transfers between the host and the device."""
    side = 1024 if small else 8192
    host = random_array("f4", (side, side))
    uploaders = {name: uploader(library, host) for name, library in libraries.items()}
    table.add("pageable upload", host.nbytes, uploaders, {"CuPy": 1.5})
    for label, index, factor in [
        ("pageable download", np.s_[:, :], 1.5),
        ("strided download [::2, ::2]", np.s_[::2, ::2], 2),
        ("strided download [1:-1, 1:-1]", np.s_[1:-1, 1:-1], 2),
    ]:
        contenders = {name: downloader(library, host, index) for name, library in libraries.items()}
        table.add(label, host[index].nbytes, contenders, {"CuPy": factor})

    ours = libraries["devferry"]
    for label, dst_kind, src_kind in [
        ("pinned upload", "device", "host"),
        ("pinned download", "host", "device"),
    ]:
        dst, src = (dv.to_device(host, device=DEVICE, kind=kind) for kind in (dst_kind, src_kind))
        contenders = {
            name: device_writer(ours, functools.partial(copy, dst, src), dst, host)
            for name, copy in {"devferry": dv.copy, "driver": driver.copy}.items()
        }
        table.add(label, host.nbytes, contenders, {"driver": 0.95})
    table.print(f"Transfers of a {host.nbytes // MIB} MiB array")


def main() -> None:
    """Print both tables, if there is a GPU."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        queue = dv.Queue(DEVICE)
    except dv.DeviceError as error:
        print(f"The GPU benchmark was not run: {error}")
        return

    driver = RawDriver(queue)
    libraries = find_libraries(queue, peers=not driver.is_double)
    print(f"{queue.device.name}; {', '.join(libraries)}")
    if driver.is_double:
        print("This is the driver double, with small arrays. Its figures say nothing about a GPU.")
    table = Table(arguments.rounds)
    report_permutations(table, libraries, driver, small=driver.is_double)
    report_transfers(table, libraries, driver, small=driver.is_double)


if __name__ == "__main__":
    main()
