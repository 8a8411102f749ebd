"""Sharing memory, streams and the context with another user of the driver. Runs on a GPU too."""

import ctypes
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from raw_cuda import LEGACY_STREAM, PER_THREAD_STREAM
from support import VIEWS, assert_placed, assert_same, is_freed, ramp

GPU = "cuda:0"
SEVENS = np.full(64, 7, np.uint8)


class Exporter:
    """Offers only `__cuda_array_interface__`."""

    def __init__(self, interface, owner=None):
        self.__cuda_array_interface__ = interface
        self.owner = owner


class ForeignStream:
    def __init__(self, handle, version=0):
        self.pair = version, handle

    def __cuda_stream__(self):
        return self.pair


class Producer:
    """Offers only DLPack, and has a write pending on a stream of its own."""

    def __init__(self, cuda, array):
        self.cuda, self.array, self.stream = cuda, array, cuda.new_stream()
        cuda.cuMemsetD8Async(array.buffer.ptr, 7, array.nbytes, self.stream)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, *, stream=None, **options):
        event = self.cuda.get("cuEventCreate", 2)
        self.cuda.cuEventRecord(event, self.stream)
        self.cuda.cuStreamWaitEvent(stream or LEGACY_STREAM, event, 0)
        return self.array.__dlpack__(stream=-1, **options)


def exporter(address, **fields):
    plain = {"shape": (64,), "typestr": "|u1", "data": (address, False), "version": 3}
    return Exporter(plain | fields)


def pending_sevens(kind="device"):
    """An array whose upload has been enqueued, and the queue."""
    queue, array = dv.Queue(GPU), dv.zeros(64, "u1", device=GPU, kind=kind)
    array.set(dv.to_device(SEVENS, device=GPU), queue=queue)
    return array, queue


def use_the_gpu():
    queue = dv.Queue(GPU)
    array = dv.to_device(ramp(40, 50), queue=queue).T.copy(order="C", queue=queue)
    queue.record().synchronize()
    assert_same(array, ramp(40, 50).T)


def test_a_thread_without_a_context_is_left_without_one(cuda):
    def work(_):
        use_the_gpu()
        return cuda.get("cuCtxGetCurrent")

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(work, range(8))) == {0}


def test_a_current_context_stays_current(cuda):
    with cuda.context(cuda.get("cuDeviceGetCount") - 1) as context:
        use_the_gpu()
        assert cuda.get("cuCtxGetCurrent") == context


def test_memory_belongs_to_the_primary_context(cuda):
    buffer, owner = dv.Buffer(8, device=GPU), np.zeros(1, np.uint64)
    outputs = np.array([owner.ctypes.data], np.uint64)
    cuda.cuPointerGetAttributes(1, np.array([1], np.int32), outputs, buffer.ptr)
    assert owner[0] == cuda.get("cuCtxGetCurrent")


def test_raw_pointers(cuda):
    address, out = cuda.allocate(128), np.zeros(64, np.uint8)
    dv.copy_host_to_ptr(SEVENS, address + 3, device=GPU)
    assert_same(cuda.read(address + 3, 64), SEVENS)
    dv.copy_ptr_to_host(address + 3, out, device=GPU)
    assert_same(out, SEVENS)
    with pytest.raises(ValueError, match="past the end"):
        dv.Buffer.from_pointer(address, 1 << 36, device=GPU)
    with pytest.raises(ValueError, match="not CUDA"):
        dv.Buffer.from_pointer(out.ctypes.data, 64, device=GPU)


@pytest.mark.parametrize("kind", ["device", "shared", "host"])
@pytest.mark.parametrize("name", VIEWS)
def test_array_interface_round_trip(kind, name):
    array = dv.to_device(ramp(4, 5, 6), device=GPU, kind=kind)
    part, expected = VIEWS[name](array), VIEWS[name](ramp(4, 5, 6))
    interface = part.__cuda_array_interface__
    assert interface == {
        "version": 3,
        "shape": expected.shape,
        "typestr": "<i4",
        "descr": [("", "<i4")],
        "strides": None if expected.flags.c_contiguous else expected.strides,
        "data": (array.buffer.ptr + part.offset if part.size else 0, False),
        "stream": None,
    }
    imported = dv.view(Exporter(interface, part))
    assert_same(imported, expected)
    if part.size:
        assert_placed(imported, dv.Device(GPU), kind)
        imported.fill(-1)
        assert_same(part, np.full_like(expected, -1))


def test_records_and_buffers_have_the_interface():
    records = np.array([(1, 2.5), (3, 4.5)], [("id", "<i2"), ("x", "<f8")])
    array = dv.to_device(records, device=GPU)
    assert_same(dv.view(Exporter(array.__cuda_array_interface__, array)), records)
    whole = Exporter(array.buffer.__cuda_array_interface__, array)
    assert dv.Buffer(whole).tobytes() == records.tobytes()


def test_only_cuda_objects_have_the_cuda_attributes():
    assert not hasattr(dv.zeros(3, "u1", device="cpu"), "__cuda_array_interface__")
    assert not hasattr(dv.Buffer(3, device="cpu"), "__cuda_array_interface__")
    assert not hasattr(dv.Queue("cpu"), "__cuda_stream__")


def test_the_interface_covers_pending_work(cuda):
    array, _queue = pending_sevens()
    assert_same(cuda.read(array.__cuda_array_interface__["data"][0], 64), SEVENS)


@pytest.mark.parametrize("version", [0, 1, 2, 3])
def test_every_version_imports_and_is_kept_alive(cuda, version):
    address = cuda.allocate(64)
    cuda.write(address, SEVENS)
    source = exporter(address, version=version, data=(address, 1))
    reference, imported = weakref.ref(source), dv.view(source)
    del source
    assert not is_freed(reference)
    assert_same(imported, SEVENS)
    with pytest.raises(ValueError, match="read-only"):
        imported.fill(0)
    del imported
    assert is_freed(reference)


@pytest.mark.parametrize("which", ["own", LEGACY_STREAM, PER_THREAD_STREAM])
def test_an_import_follows_the_producers_stream_and_holds_it_back(cuda, which):
    stream = cuda.new_stream() if which == "own" else which
    address, queue, dst = cuda.allocate(64), dv.Queue(GPU), dv.zeros(64, "u1", device=GPU)
    cuda.cuMemsetD8Async(address, 7, 64, stream)
    dv.copy(dst, exporter(address, stream=stream), queue=queue)
    cuda.cuMemsetD8Async(address, 9, 64, stream)
    cuda.cuStreamSynchronize(stream)
    assert_same(dst, SEVENS)


@pytest.mark.parametrize("fields", [{"version": 0}, {"version": 2}, {"stream": None}], ids=str)
@pytest.mark.parametrize("stream", [LEGACY_STREAM, PER_THREAD_STREAM])
def test_an_import_that_names_no_stream_follows_the_default_ones(cuda, fields, stream):
    buffer = dv.Buffer.to_device(bytes(64), device=GPU)
    cuda.cuMemsetD8Async(buffer.ptr, 7, 64, stream)
    assert_same(dv.view(exporter(buffer.ptr, **fields)), SEVENS)


def test_a_run_of_launches_holds_back_the_exporter_of_each_operand(cuda):
    store = dv.jit("def store(a, value):\n    a[grid(1)] = value\n")
    queue, own = dv.Queue(GPU), dv.zeros(64, "u1", device=GPU)
    buffers = [dv.Buffer.to_device(bytes(64), device=GPU) for _ in range(2)]
    streams = [cuda.new_stream() for _ in buffers]
    imports = [dv.view(exporter(b.ptr, stream=s)) for b, s in zip(buffers, streams, strict=True)]
    for value in (5, 7):
        for array in (own, *imports):
            store[1, 64, queue](array, value)
    for buffer, stream in zip(buffers, streams, strict=True):
        assert_same(cuda.read(buffer.ptr, 64, stream), SEVENS)


def test_managed_memory_follows_the_default_stream_of_the_current_device(cuda):
    array, _queue = pending_sevens("shared")
    with cuda.context(cuda.get("cuDeviceGetCount") - 1):
        array.__dlpack__(stream=LEGACY_STREAM)
        assert_same(cuda.read(array.buffer.ptr, 64), SEVENS)
        cuda.cuMemsetD8Async(array.buffer.ptr, 9, 64, LEGACY_STREAM)
        assert_same(dv.view(exporter(array.buffer.ptr, stream=LEGACY_STREAM)), SEVENS + 2)


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"stream": 0}, ValueError, "stream"),
        ({"stream": -1}, ValueError, "stream"),
        ({"stream": "1"}, TypeError, "stream"),
        ({"version": 4}, ValueError, "version"),
        ({"mask": object()}, ValueError, "mask"),
        ({"typestr": "|O"}, TypeError, "object"),
        ({"shape": (-1,)}, ValueError, "negative"),
        ({"shape": (1 << 36,)}, ValueError, "past the end"),
        ({"strides": (1, 1)}, ValueError, "strides"),
        ({"data": (0, False)}, ValueError, "null"),
        ({"data": (SEVENS.ctypes.data, False)}, ValueError, "not CUDA"),
        ({"data": 5}, TypeError, "data"),
        ({"shape": None}, ValueError, "shape"),
    ],
)
def test_a_bad_interface_is_refused(fields, error, cause):
    buffer = dv.Buffer(64, device=GPU)
    with pytest.raises(error, match=cause):
        dv.view(exporter(buffer.ptr, **fields))


@pytest.mark.parametrize(("kind", "code"), [("device", 2), ("shared", 13), ("host", 3)])
def test_dlpack_round_trip(kind, code):
    array = dv.to_device(ramp(4, 6), device=GPU, kind=kind)
    assert array.__dlpack_device__() == (code, 0)
    imported = dv.from_dlpack(Legacy(array[1:, ::2]))
    assert_placed(imported, dv.Device(GPU), kind)
    imported.fill(-1)
    expected = ramp(4, 6)
    expected[1:, ::2] = -1
    assert_same(array, expected)


class Legacy:
    """A producer from before DLPack 1.0."""

    def __init__(self, array):
        self.array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("kind", ["device", "shared"])
@pytest.mark.parametrize("which", ["own", None, LEGACY_STREAM, PER_THREAD_STREAM])
def test_a_dlpack_export_makes_the_consumers_stream_wait(cuda, kind, which):
    stream = cuda.new_stream() if which == "own" else which
    array, _queue = pending_sevens(kind)
    array.__dlpack__(stream=stream, max_version=(1, 0))
    assert_same(cuda.read(array.buffer.ptr, 64, stream or LEGACY_STREAM), SEVENS)


def test_numpy_can_read_managed_memory_after_a_dlpack_export():
    array, _queue = pending_sevens("shared")
    assert_same(np.from_dlpack(array), SEVENS)


@pytest.mark.parametrize(("stream", "error"), [(0, ValueError), (-2, ValueError), (1.0, TypeError)])
def test_bad_dlpack_streams(stream, error):
    with pytest.raises(error, match="stream"):
        dv.zeros(4, "u1", device=GPU).__dlpack__(stream=stream)


def test_a_dlpack_import_follows_the_producers_work(cuda):
    assert_same(dv.from_dlpack(Producer(cuda, dv.zeros(64, "u1", device=GPU))), SEVENS)


def test_a_dlpack_producer_is_asked_with_its_device_current(cuda):
    last, before = cuda.get("cuDeviceGetCount") - 1, cuda.get("cuCtxGetCurrent")
    with cuda.context(last):
        producer = Producer(cuda, dv.zeros(64, "u1", device=f"cuda:{last}"))
    assert_same(dv.view(producer), SEVENS)
    assert cuda.get("cuCtxGetCurrent") == before


def test_a_queue_lends_its_stream(cuda):
    array, queue = pending_sevens()
    version, handle = queue.__cuda_stream__()
    assert version == 0
    assert_same(cuda.read(array.buffer.ptr, 64, handle), SEVENS)
    cuda.cuMemsetD8Async(array.buffer.ptr, 9, 64, handle)
    queue.synchronize()
    assert_same(array, SEVENS + 2)


@pytest.mark.parametrize("which", ["own", 0, LEGACY_STREAM, PER_THREAD_STREAM])
def test_a_foreign_stream_is_a_queue(cuda, which):
    handle = cuda.new_stream() if which == "own" else which
    src, dst = dv.zeros(64, "u1", device=GPU), dv.empty(64, "u1", queue=ForeignStream(handle))
    assert str(dst.device) == GPU
    cuda.cuMemsetD8Async(src.buffer.ptr, 7, 64, handle)
    dv.copy(dst, src, queue=ForeignStream(handle))
    assert_same(cuda.read(dst.buffer.ptr, 64, handle), SEVENS)


def test_a_foreign_stream_decides_the_device(cuda):
    last = cuda.get("cuDeviceGetCount") - 1
    with cuda.context(last):
        stream = ForeignStream(cuda.new_stream())
    assert str(dv.Buffer(8, queue=stream).device) == f"cuda:{last}"


def test_a_foreign_stream_is_let_go_once_it_is_idle(cuda):
    stream = ForeignStream(cuda.new_stream())
    reference = weakref.ref(stream)
    assert_same(dv.to_device(SEVENS, queue=stream), SEVENS)
    del stream
    dv.Buffer(8, queue=ForeignStream(LEGACY_STREAM))
    assert is_freed(reference)


@pytest.mark.parametrize(
    ("stream", "error"),
    [
        (ForeignStream(1, version=1), ValueError),
        (ForeignStream(-1), ValueError),
        (ForeignStream(ctypes.c_void_p(1)), TypeError),
    ],
)
def test_a_bad_foreign_stream_is_refused(stream, error):
    with pytest.raises(error, match="__cuda_stream__"):
        dv.Buffer(8, queue=stream)


class Growing:
    """Moves its memory when it is resized, as RMM's `DeviceBuffer` does."""

    def resize(self, nbytes):
        self.array = dv.zeros(nbytes, "u1", device=GPU)
        self.__cuda_array_interface__ = self.array.__cuda_array_interface__


def test_a_view_of_memory_that_has_been_resized_raises():
    producer = Growing()
    producer.resize(64)
    array = dv.view(producer)
    assert_same(array, np.zeros(64, "u1"))
    producer.resize(1 << 16)
    with pytest.raises(ValueError, match="view it again"):
        array.get()


def test_a_type_that_the_interface_cannot_name_keeps_its_bytes():
    expected = ramp(6, dtype=ml_dtypes.bfloat16)
    ours = dv.to_device(expected, device=GPU)
    again = dv.view(Exporter(ours.__cuda_array_interface__, ours))
    out = np.zeros(6, "V2")
    dv.copy(out, again)
    assert out.tobytes() == expected.tobytes()
