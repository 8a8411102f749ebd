"""Sends a strided device view to a Dask worker's device, with devferry and by hand with PyOpenCL.

There are two ways by hand. "whole" downloads the whole array and slices it on the host. "rectangle"
makes one rectangular read, which needs contiguous rows. Both then scatter a NumPy array, and a task
uploads it. The speed-up is relative to the faster of the two.
"""

import argparse
import functools
import zlib
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
from distributed import Client, LocalCluster, get_worker, wait
from harness import MIB, Contender, figure, print_table, race
from numpy.typing import NDArray

import devferry as dv
from devferry.interop.dask import DevicePlugin

SPEC = "opencl:0"
CUBE = (320, 320, 320)
VIEWS: dict[str, Callable[[Any], Any]] = {
    "[1:-1, 1:-1, 1:-1]": lambda a: a[1:-1, 1:-1, 1:-1],
    "[:, :, :160]": lambda a: a[:, :, :160],
    "[::2, ::2, ::2]": lambda a: a[::2, ::2, ::2],
    "[:, :, 8:24]": lambda a: a[:, :, 8:24],
}
MODES = {"scatter(x)": {}, "scatter(x, direct=True, hash=False)": {"direct": True, "hash": False}}


def checksum(array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(array.get()))


def upload(host: NDArray[Any]) -> cl_array.Array:
    """The task that puts a scattered NumPy array on the worker's device."""
    worker = get_worker()
    if not hasattr(worker, "opencl_queue"):
        worker.opencl_queue = new_queue()
    return cl_array.to_device(worker.opencl_queue, host)


def new_queue() -> cl.CommandQueue:
    return cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))


def download_rectangle(parent: cl_array.Array, view: cl_array.Array) -> NDArray[Any]:
    """One rectangular read, for a view whose rows are contiguous."""
    host = np.empty(view.shape, view.dtype)
    cl.enqueue_copy(
        parent.queue,
        host,
        parent.base_data,
        buffer_origin=(view.offset, 0, 0),
        host_origin=(0, 0, 0),
        region=(host.strides[1], *view.shape[1::-1]),
        buffer_pitches=view.strides[1::-1],
        host_pitches=host.strides[1::-1],
    )
    return host


def measure(
    client: Client,
    parents: tuple[dv.Array, cl_array.Array],
    select: Callable[[Any], Any],
    mode: dict[str, bool],
    rounds: int,
) -> dict[str, float]:
    """Time each contender until the scheduler knows that the view is on the worker's device."""
    ours, theirs = parents
    expected = zlib.crc32(np.ascontiguousarray(select(theirs.get())))
    held: list[Any] = []

    def release() -> None:
        held.clear()
        while any(client.has_what().values()):
            pass

    def contender(send: Callable[[], Any]) -> Contender:
        return Contender(
            lambda: held.append(send()),
            release,
            lambda: client.submit(checksum, held[0]).result() == expected,
        )

    def by_hand(download: Callable[[], NDArray[Any]]) -> Any:
        future = client.submit(upload, client.scatter(download(), **mode))
        wait(future)
        return future

    ways = {
        "devferry": lambda: client.scatter(select(ours), **mode),
        "whole": functools.partial(by_hand, lambda: np.ascontiguousarray(select(theirs.get()))),
    }
    if select(theirs).strides[-1] == theirs.dtype.itemsize:
        ways["rectangle"] = functools.partial(
            by_hand, lambda: download_rectangle(theirs, select(theirs))
        )
    return race({name: contender(send) for name, send in ways.items()}, rounds=rounds, cold=False)


def main() -> None:
    """Measure with one worker on this machine, over loopback."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="turns for each contender")
    rounds = parser.parse_args().rounds
    host = np.random.default_rng(0).random(CUBE, np.float32)
    parents = dv.to_device(host, device=SPEC), cl_array.to_device(new_queue(), host)
    cluster = LocalCluster(
        host="127.0.0.1",
        n_workers=1,
        threads_per_worker=1,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    names = ["devferry", "whole", "rectangle"]
    with cluster, Client(cluster) as client:
        client.register_plugin(DevicePlugin(SPEC))
        for call, mode in MODES.items():
            rows, ratios = [], []
            for label, select in VIEWS.items():
                seconds = measure(client, parents, select, mode, rounds)
                times = [figure(seconds[name] * 1e3 if name in seconds else None) for name in names]
                mine = seconds.pop("devferry")
                ratios.append(min(seconds.values()) / mine)
                rows.append([label, figure(select(host).nbytes / MIB), *times, figure(ratios[-1])])
            rows.append(["Geometric mean", "", "", "", "", figure(geometric_mean(ratios))])
            title = f"Views of float32 {CUBE[0]}^3 from {SPEC} to a worker's, by {call}, ms"
            print_table(title, ["View", "MiB", *names, "speed-up"], rows)


if __name__ == "__main__":
    main()
