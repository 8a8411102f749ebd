"""Zero-copy exchange of unified shared memory and queues with dpctl and dpnp."""

import functools
import gc
import pickle
import weakref

import dpctl
import dpctl.memory
import dpnp
import dpnp.tensor
import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from support import VIEWS, DlpackOnly, assert_placed, assert_same, is_freed, noise, ramp, stall

pytestmark = pytest.mark.filterwarnings("ignore:`.T` is deprecated")

SYCL = dv.Device("sycl:0")
MEMORIES = {
    "device": dpctl.memory.MemoryUSMDevice,
    "shared": dpctl.memory.MemoryUSMShared,
    "host": dpctl.memory.MemoryUSMHost,
}
each_kind = pytest.mark.parametrize("kind", MEMORIES)


class Exporter:
    """Offers only `__sycl_usm_array_interface__`."""

    def __init__(self, interface, owner=None):
        self.__sycl_usm_array_interface__ = interface
        self.owner = owner


class CapsuleGiver:
    def __init__(self, source):
        self._get_capsule = source._get_capsule


def altered(array, **fields):
    return Exporter(array.__sycl_usm_array_interface__ | fields, array)


def to_dpnp(ours):
    """Converts without a copy. `dpnp.asarray` alone would copy another library's array."""
    return dpnp.asarray(dpnp.tensor.asarray(ours, copy=False), copy=False)


def address_of(array):
    interface = array.__sycl_usm_array_interface__
    return (
        interface["data"][0] + interface.get("offset", 0) * np.dtype(interface["typestr"]).itemsize
    )


@pytest.fixture(scope="module")
def usm_device():
    return dpctl.select_device_with_aspects(["usm_device_allocations"])


@pytest.fixture(scope="module")
def default_queue(usm_device):
    return dpctl.get_device_cached_queue(usm_device)


@pytest.fixture(scope="module")
def private_queue(usm_device):
    """A queue in its own context."""
    return dpctl.SyclQueue(dpctl.SyclContext([usm_device]), usm_device)


@pytest.fixture(params=["default_queue", "private_queue"])
def sycl_queue(request):
    return request.getfixturevalue(request.param)


def keep_busy(queue):
    """Holds later work on an in-order `queue` back, so that a missing wait gives wrong values."""
    scratch = [dpctl.memory.MemoryUSMDevice(1 << 24, queue=queue) for _ in range(2)]
    for _ in range(10):
        queue.memcpy_async(*scratch, 1 << 24)
    return scratch


def in_order(queue):
    return dpctl.SyclQueue(queue.sycl_context, queue.sycl_device, property="in_order")


@each_kind
def test_dpctl_memory_is_borrowed(sycl_queue, kind):
    theirs = MEMORIES[kind](100, queue=sycl_queue)
    theirs.copy_from_host(noise(100))
    ours = dv.Buffer(theirs)
    assert_placed(ours, SYCL, kind)
    assert (ours.ptr, ours.nbytes, ours.readonly) == (theirs._pointer, 100, False)
    assert ours.owner is theirs
    assert_same(ours.copy_to_host(), noise(100))
    ours.copy_from_host(noise(100, seed=1))
    assert_same(theirs.copy_to_host(), noise(100, seed=1))
    del theirs
    gc.collect()
    MEMORIES[kind](100, queue=sycl_queue).memset(0)
    assert_same(ours.copy_to_host(), noise(100, seed=1))


@each_kind
def test_dpctl_borrows_our_memory(sycl_queue, kind):
    with dv.using(queue=sycl_queue):
        ours = dv.Buffer.to_device(noise(100), kind=kind)
    theirs = dpctl.memory.as_usm_memory(ours)
    assert (type(theirs), theirs._pointer, theirs.nbytes) == (MEMORIES[kind], ours.ptr, 100)
    assert theirs.sycl_context == sycl_queue.sycl_context
    assert_same(theirs.copy_to_host(), noise(100))
    theirs.copy_from_host(noise(100, seed=1))
    assert_same(ours.copy_to_host(), noise(100, seed=1))
    del ours
    gc.collect()
    assert theirs.get_usm_type() == kind
    assert_same(theirs.copy_to_host(), noise(100, seed=1))


@each_kind
@pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)
def test_dpnp_views_are_borrowed(default_queue, kind, take):
    expected = ramp(4, 5, 6)
    theirs = dpnp.asarray(expected, usm_type=kind, sycl_queue=default_queue)
    ours = dv.view(take(theirs))
    assert_same(ours, take(expected))
    if ours.size:
        assert_placed(ours, SYCL, kind)
        assert ours.buffer.ptr + ours.offset == address_of(take(theirs))
    ours.set(-take(expected))
    take(expected)[...] *= -1
    assert_same(dpnp.asnumpy(theirs), expected)
    del theirs
    gc.collect()
    assert_same(ours, take(expected))


@each_kind
@pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)
def test_dpnp_borrows_our_views(kind, take):
    expected = ramp(4, 5, 6)
    whole = dv.to_device(expected, device=SYCL, kind=kind)
    ours = take(whole)
    if min(ours.strides, default=0) < 0:
        # dpnp leaves the offset out, but dpctl finds the same bytes.
        memory = dpctl.memory.as_usm_memory(ours)
        assert (memory._pointer, memory.nbytes) == (whole.buffer.ptr, whole.nbytes)
        assert_same(dv.view(altered(ours)), take(expected))
        with pytest.raises(ValueError, match="can not accommodate"):
            to_dpnp(ours)
        return
    theirs = to_dpnp(ours)
    assert theirs.usm_type == kind
    assert_same(dpnp.asnumpy(theirs), take(expected))
    if ours.size:
        assert address_of(theirs) == ours.buffer.ptr + ours.offset
    theirs[...] = 7
    theirs.sycl_queue.wait()
    take(expected)[...] = 7
    assert_same(whole, expected)
    del whole, ours
    gc.collect()
    assert_same(dpnp.asnumpy(theirs), take(expected))


def test_an_export_computes_with_dpnps_own_arrays(usm_device):
    ours = dv.to_device(ramp(8), device=SYCL)
    assert_same(
        dpnp.asnumpy(to_dpnp(ours) + dpnp.ones(8, dtype="i4", device=usm_device)), ramp(8) + 1
    )


@each_kind
def test_an_empty_buffer_is_exported_as_a_real_allocation(kind):
    empty = to_dpnp(dv.Buffer(0, device=SYCL, kind=kind))
    assert (empty.shape, empty.usm_type) == ((0,), kind)


def test_a_view_releases_its_producer(default_queue):
    theirs = Exporter(
        (memory := MEMORIES["device"](8, queue=default_queue)).__sycl_usm_array_interface__, memory
    )
    ours, reference = dv.view(theirs), weakref.ref(theirs)
    del theirs
    assert not is_freed(reference)
    del ours
    assert is_freed(reference)


def test_read_only_goes_both_ways(default_queue):
    theirs = dpnp.asarray(ramp(4), sycl_queue=default_queue)
    theirs.flags["W"] = False
    ours = dv.view(theirs)
    with pytest.raises(ValueError, match="read-only"):
        ours.fill(0)
    assert not to_dpnp(ours).flags["W"]


SYCLOBJS = {
    "queue": lambda queue: queue,
    "context": lambda queue: queue.sycl_context,
    "queue capsule": lambda queue: queue._get_capsule(),
    "context capsule": lambda queue: queue.sycl_context._get_capsule(),
    "gives a queue capsule": CapsuleGiver,
    "gives a context capsule": lambda queue: CapsuleGiver(queue.sycl_context),
}


@each_kind
@pytest.mark.parametrize("form", SYCLOBJS.values(), ids=SYCLOBJS)
def test_every_form_of_syclobj_brings_its_context(sycl_queue, kind, form):
    theirs = dpnp.asarray(ramp(6), usm_type=kind, sycl_queue=sycl_queue)
    ours = dv.view(altered(theirs, syclobj=form(sycl_queue)))
    assert_placed(ours, SYCL, kind)
    assert_same(ours, ramp(6))
    assert to_dpnp(ours.copy()).sycl_context == sycl_queue.sycl_context


@each_kind
def test_a_filter_string_means_the_default_context(default_queue, kind):
    theirs = dpnp.asarray(ramp(6), usm_type=kind, sycl_queue=default_queue)
    ours = dv.view(altered(theirs, syclobj=default_queue.sycl_device.filter_string))
    assert_placed(ours, SYCL, kind)
    assert_same(ours, ramp(6))


def test_a_capsule_is_used_once(default_queue):
    exporter = altered(
        MEMORIES["device"](8, queue=default_queue), syclobj=default_queue._get_capsule()
    )
    assert dv.view(exporter).nbytes == 8
    with pytest.raises(TypeError, match="used_SyclQueueRef"):
        dv.view(exporter)


@each_kind
@pytest.mark.parametrize("other_kind", MEMORIES)
def test_copies_between_contexts(default_queue, private_queue, kind, other_kind):
    source = dpnp.asarray(ramp(6, 8), usm_type=kind, sycl_queue=private_queue)
    target = dpnp.asarray(np.zeros((8, 6), "i4"), usm_type=other_kind, sycl_queue=default_queue)
    dv.copy(target, source.T)
    assert_same(dpnp.asnumpy(target), ramp(6, 8).T)
    buffer = dv.Buffer(source.nbytes, device=SYCL, kind=other_kind)
    for contiguous in (source, dpctl.memory.as_usm_memory(source)):
        buffer.fill(0)
        buffer.copy_from_device(contiguous)
        assert buffer.tobytes() == ramp(6, 8).tobytes()


@pytest.mark.parametrize("spec", ["cpu", "opencl:0", "delayed:0"])
def test_copies_with_other_back_ends(private_queue, spec):
    theirs = dpnp.asarray(ramp(6, 8), sycl_queue=private_queue)
    there = dv.to_device(theirs[:, ::-2], device=spec)
    dv.copy(theirs[:, :4], there)
    assert_same(dpnp.asnumpy(theirs)[:, :4], ramp(6, 8)[:, ::-2])


def test_memory_of_a_sub_device(usm_device):
    part = usm_device.create_sub_devices(partition=1)[0]
    theirs = dpnp.asarray(ramp(6), sycl_queue=dpctl.SyclQueue(dpctl.SyclContext([part]), part))
    ours = dv.view(theirs)
    assert ours.device == SYCL
    assert_same(ours, ramp(6))


@each_kind
def test_an_import_pickles_with_its_kind(private_queue, kind):
    theirs = dpnp.asarray(ramp(6), usm_type=kind, sycl_queue=private_queue)
    loaded = pickle.loads(pickle.dumps(dv.view(theirs)))
    assert_placed(loaded, SYCL, kind)
    assert_same(loaded, ramp(6))


@pytest.mark.parametrize("ordered", [True, False], ids=["in order", "out of order"])
def test_a_dpctl_queue_takes_our_work(sycl_queue, ordered):
    queue = in_order(sycl_queue) if ordered else sycl_queue
    host = noise(1 << 22)
    array = dv.to_device(host, queue=queue)
    out = array.copy(queue=queue).get(queue=queue)
    queue.wait()
    assert_same(out, host)
    assert to_dpnp(array).sycl_context == queue.sycl_context


@each_kind
def test_dpctl_allocates_for_us(private_queue, kind):
    allocator = functools.partial(MEMORIES[kind], queue=private_queue)
    array = dv.to_device(ramp(6), allocator=allocator)
    assert_placed(array, SYCL, kind)
    assert_same(dpnp.asnumpy(to_dpnp(array)), ramp(6))
    assert_placed(dv.Buffer(0, allocator=allocator), SYCL, kind)


def test_import_waits_for_the_producers_queue(default_queue):
    queue = in_order(default_queue)
    theirs, host = MEMORIES["shared"](64, queue=queue), noise(64)
    theirs.memset(0)
    scratch = keep_busy(queue)
    queue.memcpy_async(theirs, host, 64)
    assert_same(dv.view(theirs), host)
    del scratch


def test_the_producers_queue_waits_for_our_queued_work(sycl_queue):
    theirs = dpnp.asarray(np.zeros(1 << 24, "u1"), sycl_queue=sycl_queue)
    ours, last = dv.view(theirs), np.zeros(1, "u1")
    sources = [ours.copy(), ours.copy()]
    sources[1].fill(7)
    queue = dv.Queue(ours.device)
    for source in [sources[0]] * 10 + [sources[1]]:
        dv.copy(ours, source, queue=queue)
    sycl_queue.memcpy(last, dpctl.memory.as_usm_memory(theirs), 1)
    assert last[0] == 7


def test_export_waits_for_our_queued_work():
    ours, queue = dv.zeros(64, "i4", device=SYCL), dv.Queue("cpu")
    stall(queue)
    ours.set(ramp(64), queue=queue)
    assert_same(dpnp.asnumpy(to_dpnp(ours)), ramp(64))


def test_kernels_run_on_dpnp_arrays(private_queue):
    @dv.jit
    def negate(a):
        i = dv.lang.grid(1)
        if i < a.size:
            a[i] = -a[i]

    theirs = dpnp.asarray(ramp(8), sycl_queue=private_queue)
    negate.forall(4)(theirs[::2])
    assert dpnp.asnumpy(theirs).tolist() == [0, 1, -2, 3, -4, 5, -6, 7]


@each_kind
def test_dlpack_from_dpnp(default_queue, kind):
    theirs = dpnp.asarray(ramp(4, 6), usm_type=kind, sycl_queue=default_queue)
    ours = dv.from_dlpack(theirs[1:, ::2])
    assert_placed(ours, SYCL, kind)
    assert ours.buffer.ptr + ours.offset == address_of(theirs[1:])
    ours.set(-ramp(4, 6)[1:, ::2])
    assert dpnp.asnumpy(theirs)[1].tolist() == [-6, 7, -8, 9, -10, 11]
    del theirs
    gc.collect()
    assert_same(ours, -ramp(4, 6)[1:, ::2])


@each_kind
def test_dlpack_to_dpnp(usm_device, kind):
    ours = dv.to_device(ramp(4, 6), device=SYCL, kind=kind)
    theirs = dpnp.from_dlpack(DlpackOnly(ours[1:]), device=usm_device, copy=False)
    assert (theirs.usm_type, address_of(theirs)) == (kind, ours.buffer.ptr + 24)
    ours.set(-ramp(4, 6))
    del ours
    gc.collect()
    assert_same(dpnp.asnumpy(theirs), -ramp(4, 6)[1:])


@each_kind
def test_dpnp_and_numpy_each_get_their_own_kind_of_array(kind):
    ours = dv.to_device(ramp(4, 6), device=SYCL, kind=kind)
    theirs = dpnp.from_dlpack(ours)
    assert isinstance(theirs, dpnp.ndarray)
    assert (theirs.usm_type, address_of(theirs)) == (kind, ours.buffer.ptr)
    assert_same(dpnp.asnumpy(theirs + 1), ramp(4, 6) + 1)
    if kind != "device":
        assert np.from_dlpack(ours).ctypes.data == ours.buffer.ptr


@each_kind
def test_dlpack_takes_a_sycl_queue_as_its_stream(default_queue, kind):
    ours, queue = dv.zeros(16, "u1", device=SYCL, kind=kind), dv.Queue(SYCL)
    sevens = dv.to_device(np.full(16, 7, "u1"), device=SYCL)
    consumer, seen = in_order(default_queue), MEMORIES["shared"](16, queue=default_queue)
    memory = dpctl.memory.as_usm_memory(ours)
    stall(queue)
    ours.set(sevens, queue=queue)
    capsule = ours.__dlpack__(stream=consumer, max_version=(1, 0))
    consumer.memcpy(seen, memory, 16)
    assert bytes(seen) == b"\x07" * 16
    assert_placed(dv.from_dlpack(capsule), SYCL, kind)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, "M8[s]"])
def test_dpctl_borrows_types_that_it_has_no_name_for(dtype):
    expected = noise(6, dtype)
    ours = dv.to_device(expected, device=SYCL)
    assert dpctl.memory.as_usm_memory(ours).tobytes() == expected.tobytes()
    assert_same(dv.view(altered(ours)), expected)
    with pytest.raises((TypeError, ValueError)):
        dpnp.asarray(ours)  # It must not compute with the bits as integers.


def test_dlpack_carries_bfloat16_in_device_memory():
    ours = dv.to_device(ramp(6, dtype=ml_dtypes.bfloat16), device=SYCL)
    again = dv.from_dlpack(DlpackOnly(ours))
    assert again.buffer.ptr == ours.buffer.ptr
    assert_same(again, ramp(6, dtype=ml_dtypes.bfloat16))


def test_dlpack_refuses_device_memory_of_another_context(private_queue):
    with pytest.raises(BufferError, match="default context"):
        dv.view(MEMORIES["device"](8, queue=private_queue)).__dlpack__()


def test_only_sycl_objects_have_the_interface():
    assert not hasattr(dv.zeros(3, "u1", device="cpu"), "__sycl_usm_array_interface__")


def test_strides_that_are_no_whole_elements_are_not_exported():
    odd = dv.Array(3, "i4", buffer=dv.Buffer(16, device=SYCL), strides=(5,))
    with pytest.raises(BufferError, match="export a copy"):
        dpnp.asarray(odd)


@pytest.mark.parametrize("key", ["version", "data", "shape", "typestr", "syclobj"])
def test_a_missing_key_is_named(default_queue, key):
    exporter = altered(MEMORIES["device"](64, queue=default_queue))
    del exporter.__sycl_usm_array_interface__[key]
    with pytest.raises(ValueError, match=f"has no '{key}'"):
        dv.view(exporter)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"version": 2}, ValueError, "version 2"),
        ({"version": "1"}, TypeError, "version"),
        ({"data": 5}, TypeError, "pair"),
        ({"data": ("5", False)}, TypeError, "str"),
        ({"data": (0, False)}, ValueError, "null"),
        ({"data": (-8, False)}, ValueError, "-8"),
        ({"shape": (-1,)}, ValueError, "-1"),
        ({"shape": "ab"}, TypeError, "shape"),
        ({"shape": (1 << 40, 1 << 40)}, ValueError, "overflow|large"),
        ({"strides": (1, 1)}, ValueError, "strides"),
        ({"strides": (1 << 62,)}, ValueError, "overflow|large"),
        ({"offset": 0.5}, TypeError, "offset"),
        ({"typestr": "nonsense"}, TypeError, "nonsense"),
        ({"typestr": "|O"}, TypeError, "object"),
        ({"syclobj": 5}, TypeError, "syclobj"),
        ({"syclobj": "no such device"}, ValueError, "selects no device"),
        ({"syclobj": "opencl:cpu:99"}, ValueError, "selects no device"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_malformed_field_is_named(default_queue, fields, error, message):
    with pytest.raises(error, match=message):
        dv.view(altered(MEMORIES["device"](64, queue=default_queue), **fields))


def test_the_interface_must_be_a_dictionary():
    with pytest.raises(TypeError, match="must be a dict"):
        dv.view(Exporter([1]))


@each_kind
def test_a_pointer_outside_its_context_is_refused(default_queue, private_queue, kind):
    memory, host = MEMORIES[kind](64, queue=private_queue), noise(64)
    for exporter in (
        altered(memory, syclobj=default_queue),
        altered(memory, syclobj=default_queue.sycl_device.filter_string),
        altered(memory, data=(host.ctypes.data, False)),
    ):
        with pytest.raises(ValueError, match="not unified shared memory of this context"):
            dv.view(exporter)


@each_kind
@pytest.mark.parametrize(
    "fields", [{"shape": (65,)}, {"offset": 1}, {"offset": -1}, {"strides": (-1,)}], ids=str
)
def test_a_view_outside_its_allocation_is_refused(default_queue, kind, fields):
    with pytest.raises(ValueError, match="outside"):
        dv.view(altered(MEMORIES[kind](64, queue=default_queue), **fields))


def test_a_view_that_lands_in_another_allocation_is_refused(default_queue):
    low, high = sorted(
        (MEMORIES["device"](64, queue=default_queue) for _ in range(2)), key=address_of
    )
    distance = address_of(high) - address_of(low)
    for fields in ({"shape": (2,), "strides": (distance,)}, {"offset": distance}):
        with pytest.raises(ValueError, match="outside"):
            dv.view(altered(low, **fields))


def test_converting_between_dpnp_arrays():
    pixels = np.arange(24, dtype="u1").reshape(4, 6)
    floats = dpnp.zeros((6, 4), dtype="f4")
    dv.copy(floats, dpnp.asarray(pixels).T, casting="safe")
    assert dpnp.asnumpy(floats).tolist() == pixels.T.tolist()
