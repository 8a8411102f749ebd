"""OpenCL transfers, strided copies and pickles, against hand-written PyOpenCL equivalents."""

import argparse
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
from harness import MIB, Contender, figure, print_table, producer, race
from numpy.typing import NDArray

import devferry as dv

View = Callable[[Any], Any]

TRANSFER_BYTES = 256 * MIB
CUBE = (384, 384, 384)

ON_DEVICE: dict[str, View] = {
    "[1:-1, 1:-1, 1:-1]": lambda a: a[1:-1, 1:-1, 1:-1],
    "[:, :, 8:24]": lambda a: a[:, :, 8:24],
    "[:, :, :2]": lambda a: a[:, :, :2],
    "[::2, ::2, ::2]": lambda a: a[::2, ::2, ::2],
    "[:, :, ::-1]": lambda a: a[:, :, ::-1],
    ".transpose(2, 0, 1)": lambda a: a.transpose(2, 0, 1),
}
FACES: dict[str, View] = {
    "[:1]": lambda a: a[:1],
    "[:, :1]": lambda a: a[:, :1],
    "[:, :, :1]": lambda a: a[:, :, :1],
    "[:, :, :2]": lambda a: a[:, :, :2],
}

GATHER = """
__kernel void gather(__global float* out, __global const float* in,
                     long first, long step0, long step1, long step2) {
  long i = get_global_id(2), j = get_global_id(1), k = get_global_id(0);
  out[(i * get_global_size(1) + j) * get_global_size(0) + k] =
      in[first + i * step0 + j * step1 + k * step2];
}
"""


def out_of_band(value: Any) -> Any:
    """Pickle and load with out-of-band buffers, as Dask and mpi4py do."""
    frames: list[pickle.PickleBuffer] = []
    return pickle.loads(pickle.dumps(value, 5, buffer_callback=frames.append), buffers=frames)


ROUND_TRIPS: dict[str, Callable[[Any], Any]] = {
    "protocol 4": lambda value: pickle.loads(pickle.dumps(value, 4)),
    "protocol 5": lambda value: pickle.loads(pickle.dumps(value, 5)),
    "out of band": out_of_band,
}


def transfers(queue: cl.CommandQueue, spec: str, rounds: int) -> None:
    """Measure transfers and pickles of whole contiguous arrays."""
    host = np.arange(TRANSFER_BYTES // 4, dtype="u4")
    out = np.ones_like(host)
    ours, theirs = dv.to_device(host, device=spec), cl_array.to_device(queue, host)

    def download(run: Callable[[], object]) -> Contender:
        return Contender(run, lambda: out.fill(1), lambda: np.array_equal(out, host))

    def pair(*makers: Callable[[], Any]) -> list[Contender]:
        return [producer(make, lambda made: np.array_equal(made.get(), host)) for make in makers]

    works = {
        "Download into an existing array": [
            download(lambda: ours.get(out)),
            download(lambda: theirs.get(ary=out)),
        ],
        "Upload into a new array": pair(
            lambda: dv.to_device(host, device=spec), lambda: cl_array.to_device(queue, host)
        ),
    }
    for label, round_trip in ROUND_TRIPS.items():
        works[f"Pickle round trip, {label}"] = pair(
            lambda trip=round_trip: trip(ours),
            lambda trip=round_trip: cl_array.to_device(queue, trip(theirs.get())),
        )
    rows = []
    for label, (first, second) in works.items():
        mine, peer = race({"devferry": first, "PyOpenCL": second}, rounds=rounds).values()
        rows.append([label, figure(mine * 1e3), figure(peer * 1e3), figure(peer / mine)])
    print_table(f"256 MiB on {spec}, ms", ["Work", "devferry", "PyOpenCL", "speed-up"], rows)


class ByHand:
    """The two ways to copy a 3-D float32 view of `parent` with PyOpenCL."""

    def __init__(self, queue: cl.CommandQueue, parent: NDArray[Any]) -> None:
        self.queue = queue
        self.parent = parent
        self.source = cl_array.to_device(queue, parent).data
        self.kernel = cl.Program(queue.context, GATHER).build().gather

    def offset(self, view: NDArray[Any]) -> int:
        return view.ctypes.data - self.parent.ctypes.data

    def gather(self, dst: cl.Buffer, view: NDArray[Any]) -> Callable[[], cl.Event]:
        steps = [np.int64(value // 4) for value in (self.offset(view), *view.strides)]
        return lambda: self.kernel(self.queue, view.shape[::-1], None, dst, self.source, *steps)

    def rectangle(self, dst: Any, view: NDArray[Any]) -> Callable[[], object] | None:
        """Return a function that copies `view` to `dst`, a buffer or host array, as one rectangle.

        Returns `None` if a single rectangle cannot describe `view`.
        """
        if view.strides[2] != 4 or not view.strides[0] >= view.strides[1] > 0:
            return None
        source, target = ("src", "dst") if isinstance(dst, cl.Buffer) else ("buffer", "host")
        geometry = {
            f"{source}_origin": (self.offset(view), 0, 0),
            f"{source}_pitches": view.strides[1::-1],
            f"{target}_origin": (0, 0, 0),
            "region": (4 * view.shape[2], *view.shape[1::-1]),
        }
        return lambda: cl.enqueue_copy(self.queue, dst, self.source, **geometry).wait()


def strided(
    hand: ByHand, source: dv.Array, select: View, to_host: bool, rounds: int
) -> dict[str, float]:
    """Time the copy of one view to a compact array, on the device or on the host."""
    view, our_view = select(hand.parent), select(source)
    packed = cl_array.empty(hand.queue, view.shape, "f4")
    gather = hand.gather(packed.data, view)
    if to_host:
        ours = theirs = np.empty(view.shape, "f4")
        rectangle = hand.rectangle(theirs, view)
    else:
        ours, theirs = dv.empty(view.shape, "f4", device=source.device), packed
        rectangle = hand.rectangle(packed.data, view)

    def by_kernel() -> None:
        gathered = gather()
        if to_host:
            packed.get(ary=theirs)
        else:
            gathered.wait()

    def writer(run: Callable[[], object], out: Any) -> Contender:
        def reset() -> None:
            out.fill(-1)
            hand.queue.finish()

        return Contender(run, reset, lambda: np.array_equal(out if to_host else out.get(), view))

    contenders = {"devferry": writer(lambda: dv.copy(ours, our_view), ours)}
    if rectangle:
        contenders["rectangle"] = writer(rectangle, theirs)
    contenders["kernel"] = writer(by_kernel, theirs)
    return race(contenders, rounds=rounds + 1)  # The first turn builds kernels.


def strided_copies(queue: cl.CommandQueue, spec: str, rounds: int) -> None:
    """Measure copies of strided views of one 3-D array."""
    parent = np.random.default_rng(0).random(CUBE, "f4")
    hand, source = ByHand(queue, parent), dv.to_device(parent, device=spec)
    names = ["devferry", "rectangle", "kernel"]
    rows = []
    for where, views in {"on the device": ON_DEVICE, "to the host": FACES}.items():
        for label, select in views.items():
            seconds = strided(hand, source, select, views is FACES, rounds)
            times = [figure(seconds[name] * 1e3 if name in seconds else None) for name in names]
            mine = seconds.pop("devferry")
            rows.append([f"{label} {where}", *times, figure(min(seconds.values()) / mine)])
    print_table(f"Views of float32 384^3 on {spec}, ms", ["View", *names, "speed-up"], rows)


def main() -> None:
    """Measure on the first OpenCL device."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    rounds = parser.parse_args().rounds
    queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    print(f"{queue.device.name}, {queue.device.platform.version}, PyOpenCL {cl.VERSION_TEXT}")
    transfers(queue, "opencl:0", rounds)
    strided_copies(queue, "opencl:0", rounds)


if __name__ == "__main__":
    main()
