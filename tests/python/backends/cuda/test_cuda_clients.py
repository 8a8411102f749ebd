"""NVIDIA's own clients of the driver beside devferry. These run on the double and on a GPU.

No test synchronizes for devferry. A client waits only for its own stream, to read a result.
"""

import contextlib
import weakref

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import Device
from cuda.core.utils import StridedMemoryView
from numba import cuda as numba_cuda

import devferry as dv
from raw_cuda import LEGACY_STREAM, PER_THREAD_STREAM
from support import assert_placed, assert_same, ramp

GPU = "cuda:0"
SIZE = 4096
OLD, NEW, NEWER = ramp(SIZE), ramp(SIZE) + SIZE, ramp(SIZE) + 2 * SIZE


def checked(result):
    """cuda-bindings returns a status, followed by the outputs."""
    assert result[0] == driver.CUresult.CUDA_SUCCESS, result[0]
    return result[1] if len(result) > 1 else None


def address_of(array):
    return array.__cuda_array_interface__["data"][0]


class BindingsArray:
    """The least that a library on top of cuda-bindings would have."""

    def __init__(self, address, stream, owner=None):
        self.address, self.owner = int(address), owner
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": OLD.shape,
            "typestr": OLD.dtype.str,
            "data": (self.address, False),
            "stream": stream,
        }


class Bindings:
    """A user of cuda-bindings, with stream-ordered memory. It is also its own stream object."""

    def __init__(self, stream, cleanup):
        self.cleanup, self.stream = cleanup, self
        self.handle = {"legacy": LEGACY_STREAM, "per-thread": PER_THREAD_STREAM}.get(stream)
        if self.handle is None:
            self.handle = int(checked(driver.cuStreamCreate(int(stream == "non-blocking"))))

    def __cuda_stream__(self):
        return 0, self.handle

    def to_device(self, values):
        address = checked(driver.cuMemAllocAsync(values.nbytes, self.handle))
        self.cleanup.callback(driver.cuMemFreeAsync, address, self.handle)
        checked(driver.cuMemcpyHtoDAsync(address, values, values.nbytes, self.handle))
        checked(driver.cuStreamSynchronize(self.handle))
        return BindingsArray(address, self.handle)

    def borrow(self, array):
        if stream := array.__cuda_array_interface__["stream"]:
            checked(driver.cuStreamSynchronize(stream))
        return BindingsArray(address_of(array), self.handle, array)

    def copy(self, dst, src):
        checked(driver.cuMemcpyDtoDAsync(dst.address, src.address, OLD.nbytes, self.handle))

    def read(self, array):
        out = np.empty_like(OLD)
        checked(driver.cuMemcpyDtoHAsync(out, array.address, out.nbytes, self.handle))
        checked(driver.cuStreamSynchronize(self.handle))
        return out


class Numba:
    """A user of numba-cuda. Its default is no stream at all, which means the plain driver calls."""

    def __init__(self, stream, cleanup):
        self.argument = numba_cuda.stream() if stream == "blocking" else 0
        self.stream = self.argument or numba_cuda.default_stream()
        self.handle = self.stream.__cuda_stream__()[1]

    def to_device(self, values):
        array = numba_cuda.to_device(values, stream=self.argument)
        numba_cuda.synchronize()
        return array

    def borrow(self, array):
        return numba_cuda.as_cuda_array(array)

    def copy(self, dst, src):
        dst.copy_to_device(src, stream=self.argument)

    def read(self, array):
        out = array.copy_to_host(stream=self.argument)
        self.stream.synchronize()
        return out


CLIENTS = {
    "bindings-legacy": Bindings,
    "bindings-per-thread": Bindings,
    "bindings-blocking": Bindings,
    "bindings-non-blocking": Bindings,
    "numba-default": Numba,
    "numba-blocking": Numba,
}


def clients(*names):
    return pytest.mark.parametrize("client", names, indirect=True)


# The array interface does not tell an exporter of the consumer's stream. These clients' streams are
# ordered with the legacy stream.
with_blocking_streams = clients(*(name for name in CLIENTS if "non-blocking" not in name))
with_own_streams = clients("bindings-blocking", "bindings-non-blocking", "numba-blocking")
with_numba = clients("numba-default", "numba-blocking")


@pytest.fixture(params=CLIENTS)
def client(request, cuda):
    with contextlib.ExitStack() as cleanup:
        # Numba frees in batches. One must not fall in a capture, or wait and so hide a race.
        cleanup.enter_context(numba_cuda.defer_cleanup())
        cleanup.callback(cuda.cuCtxSynchronize)
        yield CLIENTS[request.param](request.param.partition("-")[2], cleanup)
        cuda.cuCtxSynchronize()


@pytest.fixture
def delay(cuda):
    """Keeps a stream busy for some milliseconds, unknown to devferry. The double waits anyway."""
    nbytes = 1 if cuda.is_double else 1 << 29
    scratch = checked(driver.cuMemAlloc(nbytes))

    def keep_busy(stream):
        for _ in range(100):
            checked(driver.cuMemsetD8Async(scratch, 0, nbytes, stream.__cuda_stream__()[1]))

    yield keep_busy
    cuda.cuCtxSynchronize()
    checked(driver.cuMemFree(scratch))


@pytest.fixture
def core(cuda):
    device = Device(0)
    device.set_current()
    return device


def on_gpu(values, kind="device"):
    return dv.to_device(values, device=GPU, kind=kind)


@with_blocking_streams
@pytest.mark.parametrize("kind", ["device", "shared", "host"])
def test_we_see_their_write_to_an_exported_array(client, delay, kind):
    ours, new = on_gpu(OLD, kind), client.to_device(NEW)
    theirs = client.borrow(ours)
    delay(client.stream)
    client.copy(theirs, new)
    assert_same(ours.get(), NEW)


@with_blocking_streams
def test_our_queue_sees_their_write_to_an_exported_array(client, delay):
    ours, out, new, queue = on_gpu(OLD), on_gpu(OLD), client.to_device(NEW), dv.Queue(GPU)
    theirs = client.borrow(ours)
    delay(client.stream)
    client.copy(theirs, new)
    dv.copy(out, ours, queue=queue)
    assert_same(out.get(), NEW)


def test_they_see_our_write_from_before_an_export(client, delay):
    ours, new, queue = on_gpu(OLD), on_gpu(NEW), dv.Queue(GPU)
    delay(queue)
    dv.copy(ours, new, queue=queue)
    assert_same(client.read(client.borrow(ours)), NEW)


@with_blocking_streams
def test_they_see_our_write_from_after_an_export(client, delay):
    ours, new, queue = on_gpu(OLD), on_gpu(NEW), dv.Queue(GPU)
    theirs = client.borrow(ours)
    delay(queue)
    dv.copy(ours, new, queue=queue)
    assert_same(client.read(theirs), NEW)


def test_we_see_their_write_from_before_an_import(client, delay):
    theirs, new = client.to_device(OLD), client.to_device(NEW)
    delay(client.stream)
    client.copy(theirs, new)
    ours = dv.view(theirs)
    assert_placed(ours, dv.Device(GPU), "device")
    assert_same(ours.get(), NEW)


@pytest.mark.parametrize("queued", [False, True])
def test_we_see_their_writes_from_after_an_import(client, delay, queued):
    theirs, queue = client.to_device(OLD), dv.Queue(GPU) if queued else None
    ours, out = dv.view(theirs), on_gpu(OLD)
    for values in (NEW, NEWER):
        new = client.to_device(values)
        delay(client.stream)
        client.copy(theirs, new)
        dv.copy(out, ours, queue=queue)
        assert_same(out.get(), values)


def test_they_see_our_queued_write_to_their_array(client, delay):
    theirs, new, queue = client.to_device(OLD), on_gpu(NEW), dv.Queue(GPU)
    delay(queue)
    dv.copy(theirs, new, queue=queue)
    assert_same(client.read(theirs), NEW)


def test_their_write_waits_for_our_queued_read(client, delay):
    theirs, new = client.to_device(NEW), client.to_device(NEWER)
    out, queue = on_gpu(OLD), dv.Queue(GPU)
    delay(queue)
    dv.copy(out, theirs, queue=queue)
    client.copy(theirs, new)
    assert_same(client.read(theirs), NEWER)
    assert_same(out.get(), NEW)


def test_their_stream_is_a_queue(client, delay):
    first, last, new = client.to_device(OLD), client.to_device(OLD), client.to_device(NEW)
    src, dst = dv.view(first), dv.view(last)
    delay(client.stream)
    client.copy(first, new)
    dv.copy(dst, src[::-1], queue=client.stream)
    assert_same(client.read(last), NEW[::-1])


@with_blocking_streams
@pytest.mark.parametrize("pooled", [False, True])
def test_their_pending_write_does_not_reach_the_next_owner(cuda, client, delay, pooled):
    place = {"allocator": dv.Pool(GPU)} if pooled else {"device": GPU}
    theirs, new = client.borrow(dv.to_device(OLD, **place)), client.to_device(NEW)
    delay(client.stream)
    client.copy(theirs, new)
    del theirs
    successor = dv.to_device(NEWER, **place)
    cuda.cuCtxSynchronize()  # Gives a stray write the time to land.
    assert_same(successor.get(), NEWER)


@with_own_streams
@pytest.mark.parametrize("queue", ["their stream", "our queue", "none"])
def test_work_under_their_capture_is_refused(cuda, client, queue):
    theirs, spare, new = client.to_device(OLD), client.to_device(OLD), on_gpu(NEW)
    ours = dv.view(theirs)
    queue = {"their stream": client.stream, "our queue": dv.Queue(GPU), "none": None}[queue]
    with cuda.capturing(client.handle):
        client.copy(spare, theirs)
        with pytest.raises(dv.DeviceError, match="capture"):
            dv.copy(ours, new, queue=queue)
    assert_same(ours.get(), OLD)
    dv.copy(ours, new, queue=queue)
    assert_same(client.read(theirs), NEW)


@clients("bindings-non-blocking")
def test_a_refusal_frees_nothing_of_theirs_during_the_capture(cuda, client):
    ours, new, earlier_stream = on_gpu(OLD), on_gpu(NEW), numba_cuda.stream()
    dropped = BindingsArray(cuda.allocate(OLD.nbytes), None)
    weakref.finalize(dropped, driver.cuMemFree, dropped.address)
    dv.copy(dropped, on_gpu(NEW), queue=earlier_stream)
    del dropped
    earlier_stream.synchronize()
    with cuda.capturing(client.handle), pytest.raises(dv.DeviceError, match="capture"):
        dv.copy(ours, new, queue=client.stream)


@with_numba
@pytest.mark.parametrize("allocate", [numba_cuda.managed_array, numba_cuda.mapped_array])
def test_we_see_a_pending_write_to_numbas_host_visible_memory(client, delay, allocate):
    theirs, new = allocate(SIZE, OLD.dtype, stream=client.argument), client.to_device(NEW)
    target = client.borrow(theirs)  # These arrays have no working `copy_to_device` of their own.
    delay(client.stream)
    client.copy(target, new)
    assert_same(dv.view(theirs).get(), NEW)


def test_numbas_managed_array_may_name_the_stream_0():
    theirs = numba_cuda.managed_array(SIZE, OLD.dtype, stream=numba_cuda.default_stream())
    theirs[:] = NEW
    assert_same(dv.to_device(theirs, device="cuda:0"), NEW)


@with_numba
@pytest.mark.parametrize("memory", ["pinned_array", "mapped_array", "managed_array", "pinned"])
def test_numbas_host_memory_goes_both_ways_on_its_stream(cuda, client, delay, memory):
    theirs, ours = client.to_device(NEW), on_gpu(OLD)
    host = OLD.copy() if memory == "pinned" else getattr(numba_cuda, memory)(SIZE, OLD.dtype)
    with numba_cuda.pinned(host) if memory == "pinned" else contextlib.nullcontext():
        pageable = cuda.is_double and cuda.count("bytes_pageable_to_device")
        delay(client.stream)
        dv.copy(host, theirs, queue=client.stream)
        dv.copy(ours, host, queue=client.stream)
        assert_same(ours.get(), NEW)
        assert_same(np.asarray(host), NEW)
        assert not cuda.is_double or cuda.count("bytes_pageable_to_device") == pageable


@with_numba
def test_numbas_strided_views_import(client):
    theirs = client.to_device(ramp(4, 5, 6))
    assert_same(dv.view(theirs[1:, ::2, 3]), ramp(4, 5, 6)[1:, ::2, 3])


def test_numba_can_use_a_queues_stream(cuda, delay):
    theirs, new, queue = numba_cuda.to_device(OLD), on_gpu(NEW), dv.Queue(GPU)
    stream = numba_cuda.external_stream(queue.__cuda_stream__()[1])
    delay(queue)
    dv.copy(theirs, new, queue=queue)
    out = theirs.copy_to_host(stream=stream)
    stream.synchronize()
    assert_same(out, NEW)


def test_a_core_stream_is_a_queue_and_a_queue_is_a_core_stream(core, delay):
    queue, theirs = dv.Queue(GPU), core.create_stream()
    for given, waited in [(theirs, theirs), (queue, core.create_stream(queue))]:
        ours, out = on_gpu(NEW), numba_cuda.pinned_array(SIZE, NEW.dtype)
        out[:] = OLD
        delay(given)
        dv.copy(out, ours, queue=given)
        waited.sync()
        assert_same(out, NEW)


@clients("bindings-non-blocking")
def test_dlpack_orders_a_core_view_both_ways(client, delay):
    ours, new, newer, queue = on_gpu(OLD), on_gpu(NEW), client.to_device(NEWER), dv.Queue(GPU)
    delay(queue)
    dv.copy(ours, new, queue=queue)
    view = StridedMemoryView.from_dlpack(ours, stream_ptr=client.handle)
    assert (view.shape, view.dtype, view.device_id) == (OLD.shape, OLD.dtype, 0)
    theirs = BindingsArray(view.ptr, client.handle, view)
    assert_same(client.read(theirs), NEW)
    delay(client.stream)
    client.copy(theirs, newer)
    assert_same(ours.get(), NEWER)


def test_core_views_keep_the_layout_both_ways(core):
    ours, expected = on_gpu(ramp(4, 5, 6))[1:, ::2].T, ramp(4, 5, 6)[1:, ::2].T
    for make in (StridedMemoryView.from_dlpack, StridedMemoryView.from_cuda_array_interface):
        view = make(ours, stream_ptr=LEGACY_STREAM)
        assert view.strides == tuple(step // 4 for step in expected.strides)
        assert_same(dv.view(view), expected)
