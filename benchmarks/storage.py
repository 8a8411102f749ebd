"""Durable saves, and cold and cached loads of tensors, beside raw direct I/O and peers."""

import argparse
import ctypes
import mmap
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from harness import MIB, Contender, compile_library, figure, import_torch, print_table

import devferry as dv

torch = import_torch()

import safetensors.torch  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402

TENSORS, TENSOR_BYTES = 64, 8 * MIB
NBYTES = TENSORS * TENSOR_BYTES
RAW = "raw direct I/O"

State = dict[str, Any]


def files_in(path: Path) -> list[Path]:
    return list(path.iterdir()) if path.is_dir() else [path]


def on_each_file(path: Path, action: Callable[[int], object]) -> None:
    for file in files_in(path):
        with file.open("rb") as opened:
            action(opened.fileno())


def evict(path: Path) -> None:
    on_each_file(path, lambda file: os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED))


def warm(path: Path) -> None:
    def read(file: int) -> None:
        while os.read(file, 4 * MIB):
            pass

    on_each_file(path, read)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    os.sync()


def then_sync(save: Callable[[State, Path], object]) -> Callable[[State, Path], None]:
    def durable_save(state: State, path: Path) -> None:
        save(state, path)
        on_each_file(path, os.fsync)

    return durable_save


def copy_all(state: State, loaded: Callable[[str], Any]) -> None:
    for name, tensor in state.items():
        tensor.copy_(loaded(name))


def safetensors_into(backend: str) -> Callable[[State, Path], None]:
    def load(state: State, path: Path) -> None:
        with safetensors.safe_open(path, "pt", backend=backend) as file:
            copy_all(state, file.get_tensor)

    return load


SAVES: dict[str, Callable[[State, Path], object]] = {
    "devferry": lambda state, path: dv.save(path, state),
    "safetensors": then_sync(safetensors.torch.save_file),
    "torch.save": then_sync(torch.save),
    "torch.distributed.checkpoint": lambda state, path: dcp.save(state, checkpoint_id=path),
}
# Each way to load, with the save whose file it reads.
LOADS: dict[str, tuple[str, Callable[[State, Path], object]]] = {
    "devferry": ("devferry", lambda state, path: dv.load_into(path, state)),
    "safetensors, mapped": ("safetensors", safetensors_into("mmap")),
    "safetensors, pread": ("safetensors", safetensors_into("pread")),
    "torch.load, mapped": (
        "torch.save",
        lambda state, path: copy_all(state, torch.load(path, mmap=True).get),
    ),
    "torch.distributed.checkpoint": (
        "torch.distributed.checkpoint",
        lambda state, path: dcp.load(state, checkpoint_id=path),
    ),
}


class Raw:
    """Moves as many bytes between the disk and huge pages, which is the disk's limit."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._library = compile_library("raw_io.cpp")
        pages = mmap.mmap(-1, NBYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        pages.madvise(mmap.MADV_HUGEPAGE)
        self.data = np.frombuffer(pages, np.uint8)
        self.data[:] = np.random.default_rng(0).integers(1, 256, NBYTES, np.uint8)

    def transfer(self, name: str) -> None:
        function = getattr(self._library, name)
        function.restype = ctypes.c_bool
        if not function(
            bytes(self.path), ctypes.c_void_p(self.data.ctypes.data), ctypes.c_size_t(NBYTES)
        ):
            raise OSError(f"{self.path.parent} refuses direct I/O; pass --folder on a local disk")


def report(title: str, contenders: Mapping[str, Contender], rounds: int) -> None:
    """A disk's speed wanders, so contenders take turns and a ratio is the median over turns."""
    wall: dict[str, list[float]] = {name: [] for name in contenders}
    cpu: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            contender.reset()
            start, used = time.perf_counter(), time.process_time()
            contender.run()
            wall[name].append(time.perf_counter() - start)
            cpu[name].append(time.process_time() - used)
            if not contender.is_correct():
                raise RuntimeError(f"{name} gave a wrong result")

    def ratio(slower: str, faster: str) -> float | None:
        pairs = zip(wall[slower], wall[faster], strict=True) if slower in wall else ()
        return statistics.median(a / b for a, b in pairs) if pairs else None

    rows = []
    for name, times in wall.items():
        seconds = (min(times), statistics.median(times), statistics.median(cpu[name]))
        ratios = (ratio(RAW, name), ratio(name, "devferry"))
        rows.append([name, *(figure(one * 1e3) for one in seconds), *map(figure, ratios)])
    header = ["Contender", "Best ms", "Median ms", "CPU ms", "Share of raw", "devferry's lead"]
    print_table(f"{title}, {TENSORS} tensors, {NBYTES // MIB} MiB", header, rows)


def measure(folder: Path, rounds: int) -> None:
    state = {f"layer.{i}": torch.rand(TENSOR_BYTES // 4) for i in range(TENSORS)}
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    raw = Raw(folder / "raw")

    def saving(path: Path, save: Callable[[], object]) -> Contender:
        def is_whole() -> bool:
            return sum(file.stat().st_size for file in files_in(path)) >= NBYTES

        return Contender(save, lambda: remove(path), is_whole)

    saves = {RAW: saving(raw.path, lambda: raw.transfer("write_raw"))}
    for name, save in SAVES.items():
        saves[name] = saving(folder / name, lambda save=save, name=name: save(state, folder / name))
    report("Durable save", saves, rounds)

    def loading(name: str, prepare: Callable[[Path], None]) -> Contender:
        saved_by, load = LOADS[name]
        return Contender(
            lambda: load(target, folder / saved_by),
            lambda: (torch._foreach_zero_(list(target.values())), prepare(folder / saved_by)),
            lambda: all(torch.equal(target[key], tensor) for key, tensor in state.items()),
        )

    raw_read = Contender(lambda: raw.transfer("read_raw"), lambda: raw.data.fill(0), raw.data.all)
    cold = {RAW: raw_read} | {name: loading(name, evict) for name in LOADS}
    report("Cold load into existing tensors", cold, rounds)
    report("The same from the page cache", {name: loading(name, warm) for name in LOADS}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        measure(Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
