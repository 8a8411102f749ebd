"""PyOpenCL's own arrays and buffers, after `enable_pickling`."""

import copy
import pickle

import cloudpickle
import ml_dtypes
import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest

import devferry as dv
from devferry.interop.pyopencl import enable_pickling, export
from pyopencl_samples import Field, NamedBuffer, SlottedField
from pyopencl_support import (
    STORAGES,
    download,
    enqueue_copy,
    held_back,
    new_queue,
    read_bytes,
    upload,
)
from support import NESTED, ROOT, assert_same, noise, ramp, run_python

each_storage = pytest.mark.parametrize("storage", STORAGES)
FIXTURES = ROOT / "tests" / "fixtures" / "pyopencl"


def out_of_band(obj):
    frames = []
    header = pickle.dumps(obj, 5, buffer_callback=frames.append)
    return pickle.loads(header, buffers=[bytes(frame.raw()) for frame in frames])


TRIPS = {
    "protocol 2": lambda obj: pickle.loads(pickle.dumps(obj, 2)),
    "protocol 5": lambda obj: pickle.loads(pickle.dumps(obj, 5)),
    "out of band": out_of_band,
    "cloudpickle": lambda obj: pickle.loads(cloudpickle.dumps(obj)),
    "deepcopy": copy.deepcopy,
}
each_trip = pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)
trip = TRIPS["protocol 5"]


@pytest.fixture(scope="module")
def cl_queue():
    enable_pickling()
    return new_queue()


@each_trip
@each_storage
def test_views_are_stored_once_and_alias_again(cl_queue, storage, trip):
    original, expected = upload(cl_queue, ramp(40, 50), storage), ramp(40, 50)
    views = original[3:9], original, original.T, original[::-2, 5::3]
    assert len(pickle.dumps(views)) < 1.25 * original.nbytes
    rows, whole, turned, stepped = loaded = trip(views)
    assert {type(each) for each in loaded} == {cl_array.Array}
    assert isinstance(whole.base_data, cl.SVMPointer) == ("svm" in storage)
    assert_same(whole.get(), expected)
    dv.copy(rows, -expected[3:9])  # PyOpenCL cannot set a part of SVM.
    expected[3:9] *= -1
    assert_same(download(turned), expected.T)
    assert_same(download(stepped), expected[::-2, 5::3])
    assert_same(original.get(), ramp(40, 50))


@each_storage
def test_loaded_arrays_compute_together(cl_queue, storage):
    a, b = (trip(upload(cl_queue, ramp(8), storage)) for _ in range(2))
    assert_same((a + b).get(), 2 * ramp(8))


@each_trip
@each_storage
def test_bare_memory_aliases_its_array(cl_queue, storage, trip):
    original = upload(cl_queue, ramp(100), storage)
    memory, array = trip((original.base_data, original))
    assert isinstance(memory, cl.SVMPointer if "svm" in storage else cl.MemoryObjectHolder)
    assert memory.size == original.base_data.size
    array.set(-ramp(100))
    assert read_bytes(array.queue, memory)[:400].tobytes() == (-ramp(100)).tobytes()


@each_trip
def test_sub_buffers_and_second_wrappers_alias_again(cl_queue, trip):
    origin = cl_queue.device.mem_base_addr_align // 8
    whole = upload(cl_queue, noise(3 * origin))
    twin = cl.Buffer.from_int_ptr(whole.data.int_ptr)
    part = whole.data.get_sub_region(origin, origin)
    part, whole, twin = trip((part, whole, twin))
    assert_same(whole.get(), noise(3 * origin))
    whole.set(noise(3 * origin, seed=1))
    assert_same(read_bytes(whole.queue, part), noise(3 * origin, seed=1)[origin:-origin])
    assert_same(read_bytes(whole.queue, twin), noise(3 * origin, seed=1))


@pytest.mark.parametrize("source", ["pooled", "pooled-svm", "devferry"])
def test_the_stale_tail_of_a_pooled_block_is_not_stored(cl_queue, source):
    pool = dv.Pool("opencl:0") if source == "devferry" else STORAGES[source](cl_queue)
    dv.to_device(np.frombuffer(b"SECRET" * 170, "u1"), allocator=pool)
    if source == "devferry":
        array = export(dv.to_device(np.zeros(993, "u1"), allocator=pool))
        assert (pool.active_bytes, pool.held_bytes) == (1024, 0)  # The stale block was reused.
    else:
        array = cl_array.to_device(cl_queue, np.zeros(993, "u1"), allocator=pool)
        assert (pool.active_blocks, pool.held_blocks) == (1, 0)
    assert b"SECRET" not in pickle.dumps(array)
    assert_same(trip(array).get(), np.zeros(993, "u1"))


@pytest.mark.parametrize(
    "host",
    [
        noise(4, NESTED),
        ramp(4, dtype=ml_dtypes.bfloat16),
        ramp(3, 4, dtype="c8").T,
        np.array(2.5),
        np.empty((0, 3), "f4"),
    ],
    ids=["records", "bfloat16", "fortran", "scalar", "empty"],
)
def test_dtypes_and_shapes(cl_queue, host):
    array = cl_array.empty(cl_queue, host.shape, host.dtype, "F")
    dv.copy(array, host)
    assert_same(download(trip(array)), host)


@each_trip
def test_subclasses_keep_their_attributes(cl_queue, trip):
    memory = NamedBuffer("grid", cl_queue.context, 16)
    field = Field("m", cl_queue, 4, "i4", data=memory)
    field.set(ramp(4))
    field.itself = field
    slotted = SlottedField(cl_queue, 2, "i4", data=memory, offset=8)
    slotted.step = 7
    field, slotted = trip((field, slotted))
    assert (type(field), field.unit, field.itself is field) == (Field, "m", True)
    assert (type(slotted), slotted.step) == (SlottedField, 7)
    assert (type(field.data), field.data.name) == (NamedBuffer, "grid")
    assert slotted.base_data is field.data
    assert_same(download(slotted), ramp(4)[2:])


def test_a_shallow_copy_is_still_another_view(cl_queue):
    array = upload(cl_queue, ramp(4))
    twin = copy.copy(array)
    assert twin is not array
    assert twin.base_data is array.base_data


def test_a_deep_copy_stays_on_its_queue_and_allocator(cl_queue):
    array = upload(cl_queue, ramp(4), "pooled")
    twin = copy.deepcopy(array)
    assert twin.queue is cl_queue
    assert (twin.allocator is array.allocator, array.allocator.active_blocks) == (True, 2)


@each_storage
def test_the_snapshot_follows_pending_writes(cl_queue, storage):
    array, source = upload(cl_queue, ramp(64), storage), upload(cl_queue, -ramp(64), storage)
    other = cl.CommandQueue(cl_queue.context)
    with held_back(other):
        enqueue_copy(array, source, other)
        stored = pickle.dumps(array)
    assert_same(pickle.loads(stored).get(), -ramp(64))


@each_storage
@pytest.mark.parametrize("first", ["its memory", "an unrelated array"])
def test_the_snapshot_follows_the_events_of_an_array_that_comes_later(cl_queue, storage, first):
    whole, source = upload(cl_queue, ramp(64), storage), upload(cl_queue, -ramp(64), storage)
    head = (
        whole.data if first == "its memory" else cl_array.Array(cl_queue, 4, "i4", data=whole.data)
    )
    other = cl.CommandQueue(cl_queue.context)
    with held_back(other):
        enqueue_copy(whole, source, other)
        stored = pickle.dumps((head, whole))
    assert_same(pickle.loads(stored)[1].get(), -ramp(64))


def test_another_pickler_does_not_make_a_snapshot_stale(cl_queue, tmp_path):
    array = upload(cl_queue, ramp(4), "pooled")
    with (tmp_path / "stream").open("wb") as stream:
        pickler = pickle.Pickler(stream)
        pickler.dump(array)
        array.set(-ramp(4))
        assert_same(trip(array).get(), -ramp(4))


@each_storage
@pytest.mark.parametrize("target", ["plain", "pooled", "sub-buffer", "svm", "pooled-svm"])
def test_loading_takes_the_queue_and_allocator_of_using(cl_queue, storage, target):
    original = upload(cl_queue, ramp(6, 7), storage)
    stored = pickle.dumps((original, original[2]))
    queue = new_queue(1)
    allocator = STORAGES[target](queue)
    with dv.using(queue=queue), dv.using(allocator=allocator):
        whole, row = pickle.loads(stored)
    assert (whole.queue is queue, whole.allocator is allocator) == (True, True)
    if storage not in ("sub-buffer", "pooled"):
        assert isinstance(whole.base_data, cl.SVMPointer) == ("svm" in target)
    if target.startswith("pooled"):
        assert allocator.active_blocks == 1
    dv.view(row).fill(0)
    assert_same(whole.get(), ramp(6, 7) * (np.arange(6, dtype="i4") != 2)[:, None])


@each_storage
@pytest.mark.parametrize("kind", ["device", "shared"])
def test_loading_takes_a_pool_of_ours(cl_queue, storage, kind):
    pool = dv.Pool("opencl:1", kind=kind)
    with dv.using(allocator=pool):
        loaded = trip(upload(cl_queue, ramp(100), storage))
    assert pool.active_bytes > 0
    assert_same(loaded.get(), ramp(100))
    assert_same(trip(loaded).get(), ramp(100))
    del loaded
    assert pool.active_bytes == 0


def test_loading_falls_back_on_the_default_opencl_device(cl_queue):
    stored = pickle.dumps(upload(new_queue(1), ramp(4)))
    assert str(dv.view(pickle.loads(stored)).device) == "opencl:0"
    with dv.using(device="opencl:1"):
        assert str(dv.view(pickle.loads(stored)).device) == "opencl:1"
    with dv.using(allocator=dv.Pool("cpu")):
        assert str(dv.view(pickle.loads(stored)).device) == "opencl:0"


def test_an_allocator_of_another_context_is_refused(cl_queue):
    stored = pickle.dumps(upload(cl_queue, ramp(4)))
    with (
        dv.using(queue=cl_queue, allocator=STORAGES["plain"](new_queue())),
        pytest.raises(ValueError, match="another OpenCL context"),
    ):
        pickle.loads(stored)


def test_a_short_frame_is_refused(cl_queue):
    header = pickle.dumps(upload(cl_queue, ramp(4)), 5, buffer_callback=lambda _: None)
    with pytest.raises(dv.FormatError, match="frame has 15"):
        pickle.loads(header, buffers=[bytes(15)])


def test_a_view_outside_its_buffer_is_not_pickled(cl_queue):
    with pytest.raises(ValueError, match="16"):
        pickle.dumps(cl_array.Array(cl_queue, 5, "i4", data=upload(cl_queue, ramp(4)).data))


def test_another_process_loads_without_any_set_up(cl_queue):
    array = upload(cl_queue, ramp(6), "pooled")
    code = """
        whole, tail = pickle.loads(sys.stdin.buffer.read())
        tail.set(np.array([8, 9], "i4"))
        print(type(whole).__module__, whole.get().tolist())
    """
    printed = run_python(code, stdin=pickle.dumps((array, array[4:])))
    assert printed == "pyopencl.array [0, 1, 2, 3, 8, 9]"


@pytest.mark.parametrize("name", [*(f"protocol-{n}" for n in range(2, 6)), "out-of-band"])
@pytest.mark.parametrize("version", sorted({"0.1.0", *(f.name for f in FIXTURES.glob("*/"))}))
def test_stored_pickles_load(version, name):
    """write_pyopencl_fixtures.py stored them."""
    tree = pickle.loads((FIXTURES / version / f"{name}.pickle").read_bytes())
    if name == "out-of-band":
        tree = pickle.loads(tree[0], buffers=tree[1])
    assert len(tree["arrays"]) == 5
    for storage, (whole, turned, memory) in tree["arrays"].items():
        assert isinstance(memory, cl.SVMPointer) == ("svm" in storage)
        assert_same(whole.get(), ramp(4, 6))
        whole.set(-ramp(4, 6))
        assert_same(download(turned), -ramp(4, 6)[::-1, 1::2].T)
        assert read_bytes(whole.queue, memory)[:96].tobytes() == (-ramp(4, 6)).tobytes()
    assert_same(download(tree["exported"]), ramp(8, dtype=ml_dtypes.bfloat16)[2:])
    assert (tree["empty"].shape, tree["empty"].dtype) == ((0, 3), np.dtype("f4"))
    field, slotted = tree["subclasses"]
    assert (type(field), field.unit, field.get().tolist()) == (Field, "m", [0, 1, 2, 3])
    assert (type(slotted), slotted.step, slotted.base_data.name) == (SlottedField, 7, "grid")
    assert slotted.base_data is field.data
