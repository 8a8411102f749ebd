"""Programs that share memory with another library and never synchronize. Runs on a GPU too."""

import ctypes
import importlib
import pickle
import weakref

import numpy as np
import pytest

import devferry as dv
from cuda_peers import skip_unless_installed
from raw_cuda import LEGACY_STREAM, PER_THREAD_STREAM, RELAXED_CAPTURE
from raw_library import (
    GPU,
    SIZE,
    InterfaceOnly,
    StandInStream,
    Stream,
    Tensor,
    TensorWithInterface,
    borrow,
    filled,
    tensor_in,
    write_late,
)
from support import assert_same, is_freed, late_event, ramp, stall

KINDS = ["device", "shared", "host"]
add_one = dv.jit("def add_one(a):\n    a[grid(1)] += 1\n")


@pytest.fixture(params=["legacy", "per-thread", "blocking", "non-blocking"])
def stream(request, cuda):
    defaults = {"legacy": LEGACY_STREAM, "per-thread": PER_THREAD_STREAM}
    return defaults.get(request.param) or cuda.new_stream(blocking=request.param == "blocking")


@pytest.fixture(params=[Tensor, TensorWithInterface, InterfaceOnly])
def theirs(request, cuda, stream):
    return request.param(cuda, stream)


def on_gpu(value, **placement):
    return dv.to_device(filled(value), device=GPU, **placement)


def through_a_queue(array, _folder):
    queue = dv.Queue(GPU)
    out = array.copy(kind="device", queue=queue).get(queue=queue)
    queue.synchronize()
    return out


def through_a_file(array, folder):
    dv.save(folder / "a", {"a": array})
    return dv.load(folder / "a", device="cpu")["a"].get()


def through_a_kernel(array, _folder):
    add_one[1, SIZE](array)
    return array.get() - 1


BLOCKING_READS = {
    "get": lambda array, _: array.get(),
    "strided": lambda array, _: array[::-1].get(),
    "tobytes": lambda array, _: np.frombuffer(array.tobytes(), "u1"),
    "pickle": lambda array, _: pickle.loads(pickle.dumps(array)).get(),
    "pack": lambda array, _: dv.pack([array]).unpack()[0].get(),
    "opencl": lambda array, _: array.copy(device="opencl", kind="device").get(),
    "file": through_a_file,
    "kernel": through_a_kernel,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("read", BLOCKING_READS)
@pytest.mark.parametrize("default", [LEGACY_STREAM, PER_THREAD_STREAM])
def test_blocking_calls_see_the_default_streams(cuda, default, read, kind, tmp_path):
    array = on_gpu(0, kind=kind)
    write_late(cuda, array.buffer.ptr, 7, default)
    assert_same(BLOCKING_READS[read](array, tmp_path), filled(7))


@pytest.mark.parametrize("kind", ["shared", "host"])
def test_numpy_sees_a_consumers_write(cuda, stream, kind):
    array = on_gpu(0, kind=kind)
    _capsule, address = borrow(array, stream)
    write_late(cuda, address, 7, stream)
    assert_same(np.asarray(array), filled(7))


@pytest.mark.parametrize("read", [BLOCKING_READS["get"], through_a_queue, through_a_file])
@pytest.mark.parametrize("keeps_it", [True, False])
def test_a_dlpack_consumers_write_is_seen(cuda, stream, read, keeps_it, tmp_path):
    array = on_gpu(0)
    capsule, address = borrow(array, stream)
    write_late(cuda, address, 7, stream)
    if not keeps_it:
        del capsule
    assert_same(read(array, tmp_path), filled(7))


def test_a_consumer_may_destroy_its_stream(cuda):
    array, stream = on_gpu(0), cuda.new_stream()
    _capsule, address = borrow(array, stream)
    write_late(cuda, address, 7, stream)
    cuda.cuStreamDestroy_v2(stream)
    assert_same(array, filled(7))


@pytest.mark.parametrize("read", [BLOCKING_READS["get"], through_a_queue])
@pytest.mark.parametrize("blocking_stream", [False, True])
def test_an_interface_consumers_write_is_seen(cuda, blocking_stream, read):
    array = on_gpu(0)
    stream = cuda.new_stream(blocking=True) if blocking_stream else LEGACY_STREAM
    write_late(cuda, array.__cuda_array_interface__["data"][0], 7, stream)
    assert_same(read(array, None), filled(7))


def test_a_consumer_sees_later_queued_work(cuda, stream):
    array, sevens, queue = on_gpu(0), on_gpu(7), dv.Queue(GPU)
    _capsule, address = borrow(array, stream)
    stall(queue)
    dv.copy(array, sevens, queue=queue)
    assert_same(cuda.read(address, SIZE, stream), filled(7))


def test_a_second_consumer_sees_the_first(cuda, stream):
    array, second = on_gpu(0), cuda.new_stream()
    _capsule, address = borrow(array, stream)
    write_late(cuda, address, 7, stream)
    assert_same(cuda.read(borrow(array, second)[1], SIZE, second), filled(7))


@pytest.mark.parametrize("read", [BLOCKING_READS["get"], through_a_queue])
def test_a_view_sees_the_producers_later_writes(theirs, read):
    view = dv.view(theirs)
    for value in (7, 9):
        theirs.write_late(value)
        assert_same(read(view, None), filled(value))


@pytest.mark.parametrize("source", ["device", "pinned", "pageable", "strided", "value", "opencl"])
def test_queued_work_holds_the_producer_back(theirs, source):
    sevens = {
        "device": lambda: on_gpu(7),
        "pinned": lambda: on_gpu(7, kind="host"),
        "pageable": lambda: filled(7),
        "strided": lambda: np.full(600, 7, "u1")[::-5][:SIZE],
        "value": lambda: np.uint8(7),
        "opencl": lambda: dv.to_device(filled(7), device="opencl"),
    }[source]()
    queue = dv.Queue(GPU)
    theirs.write_late(3)
    stall(queue)
    dv.copy(theirs, sevens, queue=queue)
    assert_same(theirs.read(), filled(7))


@pytest.mark.parametrize("queue_on", [GPU, "cpu", "opencl"])
def test_a_producer_does_not_overwrite_what_a_queue_has_yet_to_read(theirs, queue_on):
    queue, ours = dv.Queue(queue_on), on_gpu(0)
    theirs.write_late(7)
    stall(queue)
    dv.copy(ours, theirs, queue=queue)
    theirs.write_late(9)
    assert_same(theirs.read(), filled(9))
    assert_same(ours, filled(7))


@pytest.mark.parametrize(
    "use",
    [
        lambda theirs, ours, queue: dv.copy(ours, theirs, queue=queue),
        lambda theirs, ours, queue: dv.to_device(theirs, queue=queue),
        lambda theirs, ours, queue: ours.set(theirs, queue=queue),
        lambda theirs, ours, queue: ours.get(theirs, queue=queue),
        lambda theirs, ours, queue: ours.buffer.copy_from_device(theirs, queue=queue),
        lambda theirs, ours, queue: add_one[1, SIZE, queue](theirs),
    ],
)
def test_a_producer_is_asked_for_the_queues_stream(cuda, use):
    theirs, queue = Tensor(cuda, cuda.new_stream()), dv.Queue(GPU)
    use(theirs, on_gpu(0), queue)
    assert theirs.asked == [queue.__cuda_stream__()[1]]


def test_a_lent_stream_has_the_work_that_waited_for_the_host(cuda):
    array, sevens, nines, queue = on_gpu(0), on_gpu(7), on_gpu(9), dv.Queue(GPU)
    address = array.buffer.ptr
    queue.wait(late_event())
    dv.copy(array, sevens, queue=queue)
    handle = queue.__cuda_stream__()[1]
    assert_same(cuda.read(address, SIZE, handle), filled(7))
    queue.wait(late_event())
    dv.copy(array, nines, queue=queue)
    assert_same(cuda.read(address, SIZE, handle), filled(9))


def test_an_export_has_the_work_that_waited_for_the_host(cuda, stream):
    array, queue = on_gpu(0), dv.Queue(GPU)
    queue.wait(late_event())
    array.set(filled(7), queue=queue)
    assert_same(cuda.read(borrow(array, stream)[1], SIZE, stream), filled(7))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("next_use", ["blocking", "queued", "raw"])
def test_a_blocks_next_owner_is_safe_from_its_last(cuda, stream, next_use, pooled, kind):
    dv.Device(GPU).trim()
    placement = {"allocator": dv.Pool(GPU, kind=kind)} if pooled else {"device": GPU, "kind": kind}
    capsule, address = borrow(dv.empty(SIZE, "u1", **placement), stream)
    write_late(cuda, address, 3, stream)
    del capsule
    array = dv.empty(SIZE, "u1", **placement)
    if next_use == "raw":
        cuda.write(array.buffer.ptr, filled(7), cuda.new_stream())
    else:
        array.set(filled(7), queue=dv.Queue(GPU) if next_use == "queued" else None)
    cuda.cuCtxSynchronize()
    assert_same(array, filled(7))
    assert not pooled or array.buffer.ptr == address


EXPOSURES = {
    "ptr": lambda array: (None, array.buffer.ptr),
    "interface": lambda array: (None, array.__cuda_array_interface__["data"][0]),
    "dlpack": lambda array: borrow(array, LEGACY_STREAM),
    "numpy": lambda array: (None, np.asarray(array).ctypes.data),
}


@pytest.mark.parametrize("way", EXPOSURES)
@pytest.mark.parametrize("cached", [1, 6])
def test_a_blocks_next_owner_is_safe_from_a_stream_that_was_never_named(cuda, cached, way):
    """PyTorch's `record_stream` does nothing for memory that it did not allocate."""
    dv.Device(GPU).trim()
    kind, stream = "host" if way == "numpy" else "device", cuda.new_stream()
    arrays = [on_gpu(0, kind=kind) for _ in range(cached)]
    exposed = [EXPOSURES[way](array) for array in arrays]
    for address in [address for _, address in exposed]:
        write_late(cuda, address, 3, stream)
    del arrays, exposed
    arrays = [dv.to_device(filled(7), queue=dv.Queue(GPU), kind=kind) for _ in range(cached)]
    cuda.cuCtxSynchronize()
    for array in arrays:
        assert_same(array, filled(7))


def installed(name):
    """A machine for `check-gpu` may lack PyTorch. In `make test`, other tests require it."""
    skip_unless_installed(name)
    return importlib.import_module(name)


@pytest.mark.parametrize("read", ["get", "tobytes", "file"])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_pinned_memory_that_host_code_has_sees_the_default_stream(cuda, library, read, tmp_path):
    array = on_gpu(0, kind="host")
    theirs = installed(library).from_dlpack(array)
    address = theirs.ctypes.data if library == "numpy" else theirs.data_ptr()
    write_late(cuda, address, 7, LEGACY_STREAM)
    assert_same(BLOCKING_READS[read](array, tmp_path), filled(7))


@pytest.mark.parametrize("read", [BLOCKING_READS["get"], through_a_queue])
@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_the_current_stream_is_followed_as_it_changes(cuda, library, protocol, read):
    array = on_gpu(0)
    if protocol == "dlpack":
        _capsule, address = borrow(array, LEGACY_STREAM)
    else:
        address = array.__cuda_array_interface__["data"][0]
    for value in range(1, 21):  # More streams than are remembered.
        library.current = StandInStream(cuda.new_stream())
        write_late(cuda, address, value, library.current.handle)
        assert_same(read(array, None), filled(value))


def test_a_current_stream_is_kept_only_for_the_loan(cuda, library):
    array = on_gpu(0)
    library.current = StandInStream(cuda.new_stream())
    reference = weakref.ref(library.current)
    capsule, address = borrow(array, library.current.handle)
    write_late(cuda, address, 7, library.current.handle)
    library.current = StandInStream(0)
    assert is_freed(reference) == (library.name == "torch")  # PyTorch's are never destroyed.
    del capsule
    assert is_freed(reference)
    assert_same(through_a_queue(array, None), filled(7))


CAPTURED_WORK = {
    "copy": lambda a, b, queue: dv.copy(a, b, queue=queue),
    "overlap": lambda a, b, queue: dv.copy(a, a[::-1], queue=queue),
    "fill": lambda a, b, queue: a.set(5, queue=queue),
    "upload": lambda a, b, queue: a[::-1].set(filled(5), queue=queue),
    "download": lambda a, b, queue: a.get(queue=queue),
    "new": lambda a, b, queue: dv.zeros(SIZE, "u1", queue=queue),
    "launch": lambda a, b, queue: add_one[1, SIZE, queue](a),
}


@pytest.mark.parametrize("work", CAPTURED_WORK)
@pytest.mark.parametrize("captured", ["queue", "lent queue", "operand"])
def test_work_under_capture_is_refused_and_harms_nothing(cuda, captured, work):
    queue = Stream(cuda.new_stream()) if captured == "queue" else dv.Queue(GPU)
    handle = cuda.new_stream() if captured == "operand" else queue.__cuda_stream__()[1]
    a = dv.view(TensorWithInterface(cuda, handle, 7)) if captured == "operand" else on_gpu(7)
    b = on_gpu(9)
    if captured == "operand" and work == "new":
        work = "copy"
    add_one[1, SIZE, queue](b)
    with cuda.capturing(handle), pytest.raises(dv.DeviceError, match="graph capture"):
        CAPTURED_WORK[work](a, b, queue)
    assert_same(a, filled(7))
    assert_same(b, filled(10))
    CAPTURED_WORK[work](a, b, queue)
    a.get()


def test_blocking_calls_under_capture(cuda):
    theirs = TensorWithInterface(cuda, cuda.new_stream(), 7)
    dv.Device(GPU).trim()
    with cuda.capturing(theirs.stream):
        with pytest.raises(dv.DeviceError, match="graph capture"):
            dv.copy(theirs, filled(1))
        assert_same(dv.to_device(ramp(70, 90), device=GPU).T, ramp(70, 90).T)
    ours = on_gpu(9)
    with (
        cuda.capturing(cuda.new_stream(blocking=True), RELAXED_CAPTURE),
        pytest.raises(dv.DeviceError, match="graph capture"),
    ):
        ours.fill(1)
    assert_same(theirs.read(), filled(7))
    assert_same(ours, filled(9))


def test_dropping_an_export_leaves_a_capture_intact(cuda):
    dv.Device(GPU).trim()
    array, stream = on_gpu(0), cuda.new_stream()
    capsule, _ = borrow(array, cuda.new_stream())
    with cuda.capturing(stream):
        del capsule, array
        with pytest.raises(dv.DeviceError, match="graph capture"):
            dv.zeros(SIZE, "u1", queue=Stream(stream))


def test_a_current_streams_capture_is_left_intact(cuda, library):
    kept, dropped = on_gpu(7), on_gpu(0)
    for array in (kept, dropped):
        borrow(array, cuda.new_stream())
    library.current = StandInStream(cuda.new_stream())
    with cuda.capturing(library.current.handle):
        del array, dropped
        assert_same(on_gpu(9), filled(9))
        with pytest.raises(dv.DeviceError, match="graph capture"):
            kept.get()
    assert_same(kept, filled(7))


def test_an_export_into_a_capture_has_its_values(cuda):
    array, queue, stream = on_gpu(0), dv.Queue(GPU), cuda.new_stream()
    stall(queue)
    array.set(7, queue=queue)
    with cuda.capturing(stream):
        _capsule, address = borrow(array, stream)
    assert_same(cuda.read(address, SIZE, stream), filled(7))


@pytest.mark.parametrize("keeps_it", [True, False])
def test_a_second_export_leaves_a_capture_intact(cuda, keeps_it):
    array, stream = on_gpu(7), cuda.new_stream()
    capsule, _ = borrow(array, stream)
    if not keeps_it:
        del capsule
    with cuda.capturing(stream), pytest.raises(dv.DeviceError, match="graph capture"):
        borrow(array, stream)
    assert_same(array, filled(7))


def test_one_operand_leaves_the_others_capture_intact(cuda):
    theirs, ours = TensorWithInterface(cuda, cuda.new_stream(), 7), on_gpu(9)
    borrow(ours, cuda.new_stream())
    with cuda.capturing(theirs.stream), pytest.raises(dv.DeviceError, match="graph capture"):
        dv.copy(ours, theirs)
    assert_same(ours, filled(9))


@pytest.mark.parametrize("dtype", ["i2", "i4", "f8", "c16"])
def test_cupys_reversed_strides(dtype):
    """CuPy 14.2 divides a stride of -4 bytes by 4 as unsigned, and exports 4611686018427387903."""
    array = dv.to_device(ramp(6, 8, dtype=dtype), device=GPU)
    capsule = array[5:, 7:].__dlpack__(stream=-1)
    tensor, size = tensor_in(capsule), array.dtype.itemsize
    (ctypes.c_int64 * 2).from_address(tensor[3])[:] = 3, 8
    (ctypes.c_uint64 * 2).from_address(tensor[4])[:] = [
        stride % 2**64 // size for stride in (-16 * size, -size)
    ]
    assert_same(dv.from_dlpack(capsule), ramp(6, 8, dtype=dtype)[::-2, ::-1])


def test_pytorch_takes_pinned_memory():
    torch = installed("torch")
    array = dv.to_device(ramp(4, 6), device=GPU, kind="host")
    tensor = torch.from_dlpack(array[1:])
    assert tensor.device.type == "cpu"
    tensor += 1
    assert_same(array[1:], ramp(4, 6)[1:] + 1)


@pytest.mark.parametrize("package", ["torch.utils.dlpack", "jax._src.dlpack"])
def test_managed_memory_is_device_memory_to_those_who_refuse_it(package):
    array = on_gpu(7, kind="shared")
    code = "a.__dlpack_device__(), a.__dlpack__(stream=1)"
    device, capsule = eval(code, {"__name__": package, "a": array})
    assert device == (2, 0)
    on_request = array.__dlpack__(dl_device=(2, 0))
    assert tensor_in(capsule)[1] == tensor_in(on_request)[1] == 2
    assert array.__dlpack_device__() == (13, 0)
