"""Zero-copy exchange of memory, queues and allocators with PyOpenCL."""

import functools
import gc
import pickle
import weakref

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools
import pytest

import devferry as dv
from devferry.interop.pyopencl import export
from pyopencl_support import (
    STORAGES,
    download,
    enqueue_copy,
    held_back,
    new_queue,
    read_bytes,
    upload,
)
from support import (
    NESTED,
    VIEWS,
    assert_same,
    is_discrete,
    is_freed,
    noise,
    ramp,
    run_python,
    stall,
)

each_storage = pytest.mark.parametrize("storage", STORAGES)
each_kind = pytest.mark.parametrize("kind", ["device", "shared"])
OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


def take_view(array, take):
    """Builds the view from NumPy's layout, because PyOpenCL's indexing sometimes differs."""
    host = np.empty(array.shape, array.dtype)
    part = take(host)
    offset = part.ctypes.data - host.ctypes.data
    layout = {"offset": offset, "strides": part.strides, "events": array.events}
    return cl_array.Array(array.queue, part.shape, part.dtype, data=array.base_data, **layout)


@pytest.fixture(scope="module", params=[0, 1], ids=["opencl:0", "opencl:1"])
def index(request):
    return request.param


@pytest.fixture(scope="module")
def cl_queue(index):
    return new_queue(index)


@pytest.fixture
def spec(index):
    return f"opencl:{index}"


@each_storage
def test_a_write_on_either_side_is_seen_on_the_other(cl_queue, spec, storage):
    theirs = upload(cl_queue, ramp(4, 6), storage)
    ours = dv.view(theirs)
    assert (str(ours.device), ours.buffer.owner is theirs) == (spec, True)
    if "svm" in storage:
        assert (ours.kind, ours.buffer.ptr) == ("shared", theirs.base_data.svm_ptr)
    else:
        assert (ours.kind, ours.buffer.ptr) == ("device", None)
    assert_same(ours, ramp(4, 6))
    ours.set(-ramp(4, 6))
    assert_same(theirs.get(), -ramp(4, 6))
    theirs.set(2 * ramp(4, 6))
    assert_same(ours, 2 * ramp(4, 6))


@each_storage
def test_views_keep_their_layout(cl_queue, storage):
    for take in VIEWS.values():
        theirs, expected = upload(cl_queue, ramp(4, 5, 6), storage), ramp(4, 5, 6)
        ours = dv.view(take_view(theirs, take))
        assert_same(ours, take(expected))
        ours.set(-take(expected))
        take(expected)[...] *= -1
        assert_same(theirs.get(), expected)


@each_storage
def test_memory_outlives_its_producer(index, storage):
    queue = new_queue(index)
    allocator = STORAGES[storage](queue)
    ours = dv.view(cl_array.to_device(queue, ramp(256), allocator=allocator))
    gc.collect()
    # A pool would hand the same block out again.
    cl_array.to_device(queue, -ramp(256), allocator=allocator)
    del queue, allocator
    gc.collect()
    assert_same(ours, ramp(256))


def test_a_pooled_block_returns_once_the_view_is_gone(cl_queue):
    pool = STORAGES["pooled"](cl_queue)
    ours = dv.view(cl_array.to_device(cl_queue, ramp(256), allocator=pool))
    assert pool.active_blocks == 1
    del ours
    assert pool.active_blocks == 0


@each_storage
def test_bare_memory_is_its_bytes(cl_queue, storage):
    memory = STORAGES[storage](cl_queue)(1001)
    buffer = dv.Buffer(memory)
    assert (buffer.nbytes, buffer.owner is memory) == (memory.size, True)
    buffer.copy_from_host(noise(1001))
    assert_same(read_bytes(cl_queue, memory)[:1001], noise(1001))
    target = dv.Buffer(memory.size, device="cpu")
    target.copy_from_device(memory)
    assert target.tobytes()[:1001] == noise(1001).tobytes()


def test_records_and_empty_arrays(cl_queue, spec):
    records = noise(5, NESTED)
    assert_same(dv.view(upload(cl_queue, records)), records)
    for empty in (
        cl_array.empty(cl_queue, (0, 3), "f4"),
        upload(cl_queue, ramp(4, 3, dtype="f4"))[4:],
    ):
        assert str(dv.view(empty).device) == spec
        assert_same(dv.view(empty), np.empty((0, 3), "f4"))


@each_storage
@pytest.mark.parametrize("shares_context", [True, False])
def test_strided_copy_between_their_arrays(cl_queue, storage, shares_context):
    a = upload(cl_queue, ramp(30, 80), storage)
    b = upload(cl_queue if shares_context else new_queue(), -ramp(40, 30))
    dv.copy(a[:, ::2], b.T)
    expected = ramp(30, 80)
    expected[:, ::2] = -ramp(40, 30).T
    assert_same(a.get(), expected)


def test_aliases_are_seen_to_overlap(cl_queue):
    whole = upload(cl_queue, ramp(4096))
    origin = cl_queue.device.mem_base_addr_align // 8
    skipped = origin // 4
    part = whole.base_data.get_sub_region(origin, whole.nbytes - origin)
    tail = cl_array.Array(cl_queue, 4096 - skipped, "i4", data=part)
    twin = cl_array.Array(cl_queue, 4096, "i4", data=cl.Buffer.from_int_ptr(whole.data.int_ptr))
    dv.copy(tail[::-1], twin[:-skipped])
    expected = ramp(4096)
    expected[skipped:] = ramp(4096)[:-skipped][::-1]
    assert_same(whole.get(), expected)


def test_a_buffer_over_svm_is_seen_to_overlap_it(cl_queue):
    theirs = upload(cl_queue, ramp(4096), "svm")
    twin = cl_array.Array(cl_queue, 4096, "i4", data=theirs.data.as_buffer(cl_queue.context))
    assert dv.view(twin).buffer.ptr == theirs.data.svm_ptr
    dv.copy(twin[::-1], theirs)
    assert_same(theirs.get(), ramp(4096)[::-1])


@pytest.mark.parametrize("flag", ["READ_ONLY", "WRITE_ONLY"])
def test_buffers_that_restrict_kernels_are_copied_without_them(cl_queue, flag):
    memory = cl.Buffer(cl_queue.context, getattr(cl.mem_flags, flag), 4 * 600)
    theirs = cl_array.Array(cl_queue, (20, 30), "i4", data=memory)
    dv.copy(theirs.T, upload(cl_queue, ramp(30, 20)))
    assert_same(theirs.get(), ramp(30, 20).T.copy())


@each_storage
@pytest.mark.parametrize("has_queue", [True, False])
def test_import_waits_for_the_events(cl_queue, storage, has_queue):
    theirs, source = upload(cl_queue, ramp(64), storage), upload(cl_queue, -ramp(64), storage)
    other = cl.CommandQueue(cl_queue.context)
    with held_back(other):
        enqueue_copy(theirs, source, other)
        assert_same(dv.view(theirs if has_queue else theirs.with_queue(None)), -ramp(64))


@pytest.mark.parametrize("has_queue", [True, False])
@pytest.mark.parametrize("through", ["view", "plan"])
def test_events_that_come_after_the_import_are_waited_for(cl_queue, has_queue, through):
    theirs, source = upload(cl_queue, ramp(64)), upload(cl_queue, -ramp(64))
    imported, out = theirs if has_queue else theirs.with_queue(None), np.zeros(64, "i4")
    if through == "view":
        read = functools.partial(dv.view(imported).get, out)
    else:
        read = dv.plan([(out, imported)]).run
    other = cl.CommandQueue(cl_queue.context)
    with held_back(other):
        enqueue_copy(theirs, source, other)
        read()
        assert_same(out, -ramp(64))


def test_import_waits_for_the_queue(cl_queue):
    theirs, source = upload(cl_queue, ramp(64)), upload(cl_queue, -ramp(64))
    with held_back(cl_queue):
        cl.enqueue_copy(cl_queue, theirs.data, source.data)
        assert_same(dv.view(theirs), -ramp(64))


@pytest.mark.parametrize("worker", ["same device", "cpu"])
@pytest.mark.parametrize("reader", ["its queue", "another queue", "it has no queue"])
def test_pyopencl_waits_for_our_queued_work(cl_queue, worker, reader):
    theirs = upload(cl_queue, ramp(64))
    if reader == "it has no queue":
        theirs = theirs.with_queue(None)
    ours = dv.view(theirs)
    queue = dv.Queue("cpu" if worker == "cpu" else ours.device)
    stall(queue)
    ours.set(-ramp(64), queue=queue)
    read_on = cl_queue if reader == "its queue" else cl.CommandQueue(cl_queue.context)
    assert_same(theirs.get(queue=read_on), -ramp(64))


@pytest.mark.parametrize("has_queue", [True, False])
def test_pyopencl_waits_for_each_launch_of_a_run(cl_queue, has_queue):
    store = dv.jit("def store(a, value):\n    a[grid(1)] = value\n")
    theirs = upload(cl_queue, ramp(64))
    ours = dv.view(theirs if has_queue else theirs.with_queue(None))
    queue, own = dv.Queue(ours.device), dv.zeros(64, "i4", device=ours.device)
    # Finishes the import's pending work, which would stop the launches below from forming one run.
    store[1, 64](ours, 0)
    reader = cl.CommandQueue(cl_queue.context)
    stall(queue)
    store[1, 64, queue](own, 0)
    store[1, 64, queue](ours, 7)
    assert (theirs.get(queue=reader) == 7).all()


@pytest.mark.parametrize("properties", [0, OUT_OF_ORDER], ids=["in order", "out of order"])
def test_their_queue_takes_our_work(index, spec, properties):
    queue = new_queue(index, properties=properties)
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        array = dv.to_device(ramp(64), queue=queue)
        # On a discrete GPU, a step on the host would wait for the gate.
        step = 1 if is_discrete(array.device) else -1
        out = array[::step].get(np.zeros(64, "i4"), queue=queue)
        assert not out.any()
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    queue.finish()
    assert_same(out, ramp(64)[::step])
    assert (str(array.device), export(array).context) == (spec, queue.context)


def test_their_queue_has_our_host_steps(cl_queue):
    theirs, source = upload(cl_queue, ramp(600)), upload(cl_queue, -ramp(600))
    ours, out = dv.view(theirs), np.zeros(600, "i4")
    with held_back(cl_queue):
        cl.enqueue_copy(cl_queue, theirs.data, source.data)
        ours[::-1].get(out, queue=cl_queue)
    assert_same(out, -ramp(600)[::-1])


def test_a_view_sees_their_later_work(cl_queue):
    theirs, source = upload(cl_queue, ramp(64)), upload(cl_queue, -ramp(64))
    ours = dv.view(theirs)
    assert_same(ours, ramp(64))
    with held_back(cl_queue):
        cl.enqueue_copy(cl_queue, theirs.data, source.data)
        assert_same(ours, -ramp(64))


@each_storage
def test_their_allocator_gives_our_memory(cl_queue, spec, storage):
    array = dv.to_device(ramp(5, 7), allocator=STORAGES[storage](cl_queue))
    assert (str(array.device), array.kind) == (spec, "shared" if "svm" in storage else "device")
    assert array.buffer.nbytes == 140
    assert export(array).context == cl_queue.context
    assert_same(export(array).get(), ramp(5, 7))
    assert str(dv.zeros(0, "i4", allocator=STORAGES[storage](cl_queue)).device) == spec


def test_kernels_run_on_their_arrays(cl_queue):
    @dv.jit
    def negate(a):
        i = dv.lang.grid(1)
        if i < a.size:
            a[i] = -a[i]

    theirs = upload(cl_queue, ramp(8))
    negate.forall(4)(theirs[::2])
    assert theirs.get().tolist() == [0, 1, -2, 3, -4, 5, -6, 7]


@pytest.mark.parametrize(
    "layout", [{"offset": 4}, {"offset": -4}, {"strides": (8,)}, {"strides": (-4,)}], ids=str
)
@pytest.mark.parametrize("storage", ["plain", "sub-buffer", "svm"])
def test_a_view_outside_its_allocation_is_refused(cl_queue, storage, layout):
    memory = STORAGES[storage](cl_queue)(64)
    with pytest.raises(ValueError, match="64"):
        dv.view(cl_array.Array(cl_queue, 16, "i4", data=memory, **layout))


@each_storage
@pytest.mark.filterwarnings("ignore:Array has different queue")
def test_memory_of_another_context_is_refused(cl_queue, storage):
    foreign = upload(new_queue(), ramp(4), storage).data
    with pytest.raises(ValueError, match="another context"):
        dv.view(cl_array.Array(cl_queue, 4, "i4", data=foreign))


def test_svm_needs_a_queue_or_an_array_to_tell_its_context(cl_queue):
    memory = cl_tools.SVMAllocator(cl_queue.context)(16)
    with pytest.raises(ValueError, match="pass an Array"):
        dv.view(memory)
    theirs = cl_array.Array(cl_queue.context, 4, "i4", data=memory)
    dv.copy(theirs, ramp(4))
    assert_same(theirs.get(cl_queue), ramp(4))


@each_kind
def test_export_aliases_any_view(spec, kind):
    for take in VIEWS.values():
        ours = dv.to_device(ramp(4, 5, 6), device=spec, kind=kind)
        theirs = export(take(ours))
        assert type(theirs) is cl_array.Array
        assert_same(download(theirs), take(ramp(4, 5, 6)))
        ours.set(-ramp(4, 5, 6))
        assert_same(download(theirs), take(-ramp(4, 5, 6)))


@each_kind
def test_pyopencl_computes_on_an_export(spec, kind):
    ours = dv.to_device(ramp(2, 8), device=spec, kind=kind)
    row = export(ours[1])
    row += export(ours[0])
    row.finish()
    assert ours.get()[1].tolist() == list(range(8, 24, 2))
    assert dv.view(row).buffer.ptr == ours.buffer.ptr
    # "device" memory has no address, so only a write shows that it is shared.
    dv.view(row).fill(-1)
    assert ours.get().tolist() == [list(range(8)), [-1] * 8]


def test_export_gives_their_own_memory_back(cl_queue):
    theirs = upload(cl_queue, ramp(8))
    with dv.using(queue=cl_queue):
        again = export(dv.view(theirs)[2:])
    assert (again.base_data.int_ptr, again.offset) == (theirs.data.int_ptr, 8)
    assert again.queue is cl_queue


@each_kind
def test_export_keeps_our_memory_alive(spec, kind):
    pool = dv.Pool(spec, kind=kind)
    theirs = export(dv.to_device(ramp(64), allocator=pool))[8:]
    gc.collect()
    dv.zeros(64, "i4", allocator=pool)
    assert_same(theirs.get(), ramp(64)[8:])
    del theirs
    assert pool.active_bytes == 0


@each_kind
def test_a_dropped_export_is_not_reused_under_pending_work(spec, kind):
    pool = dv.Pool(spec, kind=kind)
    theirs = export(dv.zeros(64, "i4", allocator=pool))
    source = upload(theirs.queue, -ramp(64))
    with held_back(theirs.queue):
        enqueue_copy(theirs, source, theirs.queue)
        del theirs
        reused = dv.to_device(ramp(64), allocator=pool)
    assert_same(reused, ramp(64))


def test_export_waits_for_our_pending_writes(spec):
    ours, queue = dv.zeros(64, "i4", device=spec), dv.Queue(spec)
    stall(queue)
    ours.set(ramp(64), queue=queue)
    assert_same(export(ours).get(), ramp(64))


def test_export_refuses_what_pyopencl_cannot_use():
    for unusable in (ramp(3), dv.zeros(3, "i4", device="opencl:1", kind="host")):
        with pytest.raises(BufferError, match="OpenCL device"):
            export(unusable)
    with pytest.raises(TypeError, match="list"):
        export([1, 2])


def test_a_view_does_not_leak_its_array(cl_queue):
    theirs = upload(cl_queue, ramp(8))
    reference, queue = weakref.ref(theirs), dv.Queue(dv.view(theirs).device)
    dv.copy(theirs, -ramp(8), queue=queue)
    queue.synchronize()
    del theirs
    assert is_freed(reference)


def test_devferry_imports_pyopencl_only_on_request():
    printed = run_python("dv.view(b'x'); print('pyopencl' in sys.modules)")
    assert printed == "False"


@pytest.mark.parametrize("flag", ["HOST_NO_ACCESS", "HOST_READ_ONLY", "HOST_WRITE_ONLY"])
def test_a_buffer_that_the_host_may_not_touch_goes_through_the_device(cl_queue, flag, tmp_path):
    flags = cl.mem_flags.COPY_HOST_PTR | getattr(cl.mem_flags, flag)
    expected = ramp(4, 5, 6)
    buffer = dv.Buffer(cl.Buffer(cl_queue.context, flags, hostbuf=expected))
    ours = dv.Array(expected.shape, expected.dtype, buffer=buffer)
    assert buffer.tobytes() == expected.tobytes()
    for take in VIEWS.values():
        take(expected)[...] -= 1000
        take(ours).set(take(expected))
        assert_same(take(ours), take(expected))
    dv.save(tmp_path / "state", {"x": ours}, durable=False)
    ours.fill(0)
    dv.open(tmp_path / "state")["x"].read_into(ours)
    assert_same(pickle.loads(pickle.dumps(ours)), expected)


@pytest.mark.parametrize("index", [0, 1])
def test_converting_between_pyopencl_arrays(index):
    queue = new_queue(index)
    pixels = np.arange(24, dtype="u1").reshape(4, 6)
    floats = upload(queue, np.zeros((6, 4), "f4"))
    dv.copy(floats, upload(queue, pixels).T, casting="safe")
    assert floats.get().tolist() == pixels.T.tolist()
