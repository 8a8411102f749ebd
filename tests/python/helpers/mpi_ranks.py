"""What two ranks do for `test_mpi.py`. Rank 0 sends, and rank 1 prints each check that passed."""

import os
import sys
import zlib

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import pkl5

import devferry as dv
from support import assert_placed, assert_same, host_can_reach, noise, ramp, stall

WORLD = MPI.COMM_WORLD
COMM = pkl5.Intracomm(WORLD)
IS_SENDER = WORLD.rank == 0


def send_out_of_band(value):
    """Sends `value`, checking that its data is outside the pickle. Returns it on the receiver."""
    if not IS_SENDER:
        return COMM.recv(source=0)
    stream, frames = pkl5.pickle.dumps_oob(value)
    assert len(stream) < 2000
    assert [len(frame) for frame in frames] == [1 << 19]
    return COMM.send(value, dest=1)


def arrays_go_out_of_band(place):
    host = noise((512, 256), "i4")
    array = dv.to_device(host, **place)
    arrived = send_out_of_band((array, array.T[::-3]))
    if not IS_SENDER:
        assert_same(arrived[0], host)
        assert_same(arrived[1], host.T[::-3])
        assert_placed(arrived[0], **place)
        assert arrived[0].buffer is arrived[1].buffer


def packed_keeps_aliasing(place):
    host = noise((1024, 256), "i4")
    array = dv.to_device(host, **place)
    packed = send_out_of_band(dv.pack([array[:300], array[200:512]]))
    if not IS_SENDER:
        top, bottom = packed.unpack()
        bottom[0, 0] = host[200, 0] = 7
        assert_same(top, host[:300])
        assert_placed(top, **place)


def send_and_recv(place):
    """Memory that the host cannot reach goes through a pinned copy, as the docs advise."""
    if not host_can_reach(**place):
        place = {"device": place["device"], "kind": "host"}
        if "host" not in place["device"].kinds:
            place = {"device": "cpu"}
    array, queue = dv.zeros((4, 6), "f4", **place), dv.Queue(place["device"])
    halves = dv.zeros(3, ml_dtypes.bfloat16, **place)
    if IS_SENDER:
        stall(queue)
        array.set(ramp(4, 6, dtype="f4"), queue=queue)
        WORLD.Send(array[1:3], dest=1)
        halves.fill(1.5)
        WORLD.Send(dv.Buffer(halves[:2]), dest=1)
    else:
        WORLD.Recv(array[2:].T, source=0)
        WORLD.Recv(dv.Buffer(halves[1:]), source=0)
        assert_same(array, np.vstack([np.zeros((2, 6), "f4"), ramp(4, 6, dtype="f4")[1:3]]))
        assert_same(halves, np.array([0, 1.5, 1.5], ml_dtypes.bfloat16))


def refusals(place):
    """A request is prepared and never started, so one that is wrongly accepted cannot hang."""
    array = dv.zeros((4, 6), "f4", **place)
    refused = [array[:, ::2], array[::-1], array[:, 0]]
    if not host_can_reach(**place):
        refused += [array, array.buffer, [array, MPI.BYTE]]
    for message in refused:
        for call in (WORLD.Send_init, WORLD.Recv_init):
            with pytest.raises(BufferError):
                call(message, 1 - WORLD.rank)
    with pytest.raises(BufferError):
        WORLD.Recv_init(dv.view(b"read-only"), 1 - WORLD.rank)


def kernel_brings_its_binary(spec):
    array, kernel = dv.to_device(ramp(4), device=spec), None
    if IS_SENDER:
        kernel = dv.jit("def square(a):\n    a[grid(1)] **= 2")[1, 4]
        kernel(array.copy())
    kernel = COMM.bcast(kernel)
    if not IS_SENDER:
        kernel(array)
        assert_same(array, ramp(4) ** 2)
        assert kernel.cache_info() == (0, 1)


def report(*words):
    if not IS_SENDER:
        print(*words, flush=True)


def everyday(caches, *specs):
    os.environ["DEVFERRY_CACHE_DIR"] = f"{caches}/{WORLD.rank}"
    for device in map(dv.Device, specs):
        for kind in device.kinds:
            for check in (arrays_go_out_of_band, packed_keeps_aliasing, send_and_recv, refusals):
                check({"device": device, "kind": kind})
                report(check.__name__, device, kind)
    for spec in ("cpu", "opencl:0"):
        kernel_brings_its_binary(spec)
        report("kernel_brings_its_binary", spec)


def huge():
    if IS_SENDER:
        array = dv.empty(2**31 + 8, "u1", device="cpu")
        np.asarray(array).view("u8")[:] = np.arange(array.size // 8, dtype="u8")
        array[-1] = 0xA5
        COMM.send((array, zlib.crc32(array)), dest=1)
    else:
        array, checksum = COMM.recv(source=0)
        assert zlib.crc32(array) == checksum
        report(f"{array.nbytes} bytes, ending in {array[-1].item()}")


if __name__ == "__main__":
    {"everyday": everyday, "huge": huge}[sys.argv[1]](*sys.argv[2:])
