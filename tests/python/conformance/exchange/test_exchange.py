"""Zero-copy exchange through NumPy, the buffer protocol and DLPack."""

import array as stdlib_array
import ctypes
import io
import mmap

import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from support import (
    DTYPES,
    NESTED,
    NUMBERS,
    VIEWS,
    DlpackOnly,
    assert_same,
    host_can_reach,
    noise,
    ramp,
    stall,
)

each_view = pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)
READ_ONLY, COPIED = 1, 2


class LegacyDlpack(DlpackOnly):
    """A producer from before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def tensor_in(capsule):
    """The address of a versioned capsule's version, context, deleter and flags, 8 bytes each."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")


def flags_of(capsule):
    return ctypes.c_uint64.from_address(tensor_in(capsule) + 24).value


@each_view
@pytest.mark.parametrize("protocol", [np.asarray, memoryview, DlpackOnly])
def test_view_never_copies(take, protocol):
    parent, expected = ramp(4, 5, 6), ramp(4, 5, 6)
    array = dv.view(protocol(take(parent)))
    assert (str(array.device), array.kind) == ("cpu", "device")
    assert_same(array, take(parent))
    array.fill(-1)
    take(expected).fill(-1)
    assert_same(parent, expected)


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype(">f8")], ids=str)
def test_numpy_dtypes_go_in_and_out(dtype):
    host = noise((3, 4), dtype)[::-1, ::2]
    back = np.asarray(dv.view(host))
    assert_same(back, host)
    assert (back.ctypes.data, back.strides) == (host.ctypes.data, host.strides)


def test_view_of_other_exporters():
    assert_same(dv.view(b"ab"), np.array([97, 98], "u1"))
    assert_same(dv.view(stdlib_array.array("h", [1, -2])), np.array([1, -2], "i2"))
    assert_same(dv.view((ctypes.c_float * 2 * 3)()), np.zeros((3, 2), "f4"))
    assert_same(dv.view(mmap.mmap(-1, 8)), np.zeros(8, "u1"))


def test_view_of_a_buffer_is_its_bytes(place):
    assert_same(dv.view(dv.Buffer.to_device(b"\0\1\2", **place)), ramp(3, dtype="u1"))


@pytest.mark.parametrize("protocol", [np.asarray, memoryview, DlpackOnly])
def test_read_only_survives_import_and_export(protocol):
    host = ramp(4)
    host.flags.writeable = False
    array = dv.view(protocol(host))[1:]
    assert array.buffer.readonly
    assert memoryview(array).readonly
    assert not np.asarray(array).flags.writeable
    assert not np.from_dlpack(array).flags.writeable
    assert flags_of(array.__dlpack__(max_version=(1, 0))) == READ_ONLY
    with pytest.raises(BufferError):
        array.__dlpack__()
    with pytest.raises(TypeError):
        io.BytesIO(bytes(12)).readinto(array)
    for write in (array.fill, array.set, lambda _: dv.copy(array, ramp(3))):
        with pytest.raises(ValueError, match="read-only"):
            write(0)
    assert_same(host, ramp(4))


def test_host_exports_alias_reachable_memory_and_refuse_the_rest(place):
    array = dv.to_device(ramp(4, 5, 6), **place)
    if not host_can_reach(**place):
        for each in (array, array.buffer):
            with pytest.raises(BufferError):
                memoryview(each)
        with pytest.raises((TypeError, BufferError), match=r"\.get\(\)"):
            np.asarray(array)
        return
    for take in VIEWS.values():
        assert_same(np.asarray(take(array)), take(ramp(4, 5, 6)))
        assert memoryview(take(array)).tolist() == take(ramp(4, 5, 6)).tolist()
    np.asarray(array.T)[0, 0, 0] = 7
    memoryview(array)[0, 0, 1] = 8
    memoryview(array.buffer)[8] = 9
    assert array[0, 0, :3].get().tolist() == [7, 8, 9]
    assert np.asarray(array).ctypes.data == array.buffer.ptr


@pytest.mark.parametrize("dtype", [*NUMBERS, np.dtype(">i4"), np.dtype("S3"), NESTED], ids=str)
def test_buffer_protocol_names_the_dtype(dtype):
    host = noise(3, dtype)
    assert_same(np.asarray(memoryview(dv.view(host))), host)


def test_buffer_protocol_refuses_what_it_cannot_describe():
    array = dv.to_device(ramp(2, 3), device="cpu")
    assert b"".join([array, array.buffer]) == ramp(2, 3).tobytes() * 2
    with pytest.raises(BufferError):
        io.BytesIO().write(array[:, ::2])
    with pytest.raises(BufferError):
        memoryview(array.view(ml_dtypes.bfloat16))


def test_numpy_copies_and_casts_on_request():
    array = dv.to_device(ramp(3), device="cpu")
    np.array(array)[0] = 9
    assert_same(np.asarray(array, dtype="f8"), ramp(3, dtype="f8"))


def test_export_waits_for_pending_writes(place):
    exports = [lambda a: np.from_dlpack(a, device="cpu")]
    if host_can_reach(**place):
        exports += [np.asarray, memoryview, lambda a: memoryview(a.buffer)]
    array, queue = dv.zeros(4, "u1", **place), dv.Queue(place["device"])
    for value, export in enumerate(exports, 1):
        stall(queue)
        array.set(value, queue=queue)
        assert export(array).tolist() == [value] * 4


def test_export_waits_for_pending_reads(device, queue):
    source, target = dv.to_device(ramp(4), device="cpu"), dv.zeros(4, "i4", device=device)
    stall(queue)
    dv.copy(target, source, queue=queue)
    np.asarray(source)[:] = -1
    assert_same(target, ramp(4))


@each_view
def test_dlpack_gives_the_host_any_view(place, take):
    array = take(dv.to_device(ramp(4, 5, 6), **place))
    assert_same(np.from_dlpack(array, device="cpu"), take(ramp(4, 5, 6)))


def test_dlpack_does_not_download_when_told_not_to_copy(device):
    array = dv.to_device(ramp(4), device=device)
    if host_can_reach(device, "device"):
        assert np.from_dlpack(array, device="cpu", copy=False).ctypes.data == array.buffer.ptr
    else:
        with pytest.raises(BufferError):
            np.from_dlpack(array, device="cpu", copy=False)


def test_dlpack_round_trip_stays_in_place(place):
    array = dv.to_device(ramp(4, 6), **place)
    part = array[1:, 2::2].T
    if place["device"].backend == "delayed":
        with pytest.raises(BufferError):
            dv.from_dlpack(DlpackOnly(part))
        return
    again = dv.from_dlpack(DlpackOnly(part))
    assert_same(again, ramp(4, 6)[1:, 2::2].T)
    if not host_can_reach(**place):
        assert again.device == place["device"]
    again.fill(-1)
    assert array.get()[1].tolist() == [6, 7, -1, 9, -1, 11]


@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_dlpack_dtypes(dtype):
    host = ramp(2, 3, dtype=dtype)
    back = np.from_dlpack(dv.from_dlpack(host))
    assert_same(back, host)
    assert back.ctypes.data == host.ctypes.data


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_dlpack_carries_ml_dtypes(name):
    host = ramp(4, dtype=getattr(ml_dtypes, name))
    assert_same(dv.from_dlpack(DlpackOnly(dv.view(host))), host)


def test_buffer_exports_dlpack():
    buffer = dv.Buffer.to_device(b"\0\1\2", device="cpu")
    assert buffer.__dlpack_device__() == (1, 0)
    assert_same(np.from_dlpack(buffer), ramp(3, dtype="u1"))


def test_legacy_dlpack_goes_both_ways():
    array = dv.from_dlpack(LegacyDlpack(ramp(2, 3).T))
    assert_same(array, ramp(2, 3).T)
    assert_same(np.from_dlpack(LegacyDlpack(array.copy())), ramp(2, 3).T)


def test_capsule_follows_max_version():
    array = dv.view(ramp(3))
    assert '"dltensor"' in repr(array.__dlpack__())
    assert '"dltensor"' in repr(array.__dlpack__(max_version=(0, 8)))
    assert flags_of(array.__dlpack__(max_version=(1, 0))) == 0
    assert flags_of(array.__dlpack__(max_version=(2, 0))) == 0


def test_dlpack_copies_on_request():
    host = ramp(3)
    assert not np.shares_memory(np.from_dlpack(dv.view(host), copy=True), host)
    assert flags_of(dv.view(host).__dlpack__(max_version=(1, 0), copy=True)) == COPIED


@pytest.mark.parametrize(
    "host",
    [ramp(2, 3)[:, ::-1], np.ndarray(3, "i4", noise(16), strides=(5,))],
    ids=["negative", "no-multiple-of-itemsize"],
)
def test_strides_that_dlpack_cannot_take_give_a_flagged_copy(host):
    array = dv.view(host)
    exported = np.from_dlpack(array)
    assert_same(exported, host)
    assert min(exported.strides) > 0
    assert flags_of(array.__dlpack__(max_version=(1, 0))) == COPIED
    with pytest.raises(BufferError):
        array.__dlpack__(max_version=(1, 0), copy=False)


@pytest.mark.parametrize("dtype", ["S3", "M8[s]", "i4,i4", ">i4"])
def test_dlpack_refuses_dtypes_that_it_cannot_name(dtype):
    with pytest.raises(BufferError):
        dv.view(np.zeros(3, dtype)).__dlpack__(max_version=(1, 0), copy=False)


def test_dlpack_refuses_a_foreign_device_or_stream():
    array = dv.view(ramp(3))
    with pytest.raises(BufferError):
        array.__dlpack__(max_version=(1, 0), dl_device=(10, 0))
    with pytest.raises((BufferError, ValueError), match="stream"):
        array.__dlpack__(stream=7)


def test_capsule_is_consumed_once():
    class Repeater(DlpackOnly):
        capsule = ramp(3).__dlpack__(max_version=(1, 0))

        def __dlpack__(self, **_):
            return self.capsule

    first = dv.from_dlpack(Repeater(ramp(3)))
    with pytest.raises((BufferError, TypeError, ValueError), match="capsule"):
        dv.from_dlpack(Repeater(ramp(3)))
    assert_same(first, ramp(3))


def test_a_consumer_that_fails_may_delete_a_tensor_that_it_did_not_take():
    pool = dv.Pool("cpu")
    capsule = pool(8).__dlpack__(max_version=(1, 0))
    deleter = ctypes.c_void_p.from_address(tensor_in(capsule) + 16).value
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(deleter)(tensor_in(capsule))
    assert pool.active_bytes == 0
    successor = pool(8).__dlpack__(max_version=(1, 0))
    del capsule
    assert pool.active_bytes > 0
    del successor
    assert pool.active_bytes == 0


def test_a_dlpack_round_trip_is_seen_to_alias(place):
    array = dv.to_device(ramp(4096), **place)
    if array.device.backend == "delayed":
        with pytest.raises(BufferError, match="cannot describe"):
            array.__dlpack__()
        return
    dv.copy(dv.from_dlpack(array.__dlpack__())[::-1], array)
    assert_same(array, ramp(4096)[::-1])


def test_to_device_takes_a_producer_that_has_to_copy(device):
    producer = DlpackOnly(dv.view(ramp(4)[::-1]))
    assert_same(dv.to_device(producer, device=device), ramp(4)[::-1])


@pytest.mark.parametrize("wrap", [dv.view, DlpackOnly, lambda x: x])
def test_from_dlpack_copies_and_moves_as_the_array_api_says(device, wrap):
    host = ramp(3, 4).T
    for options in ({"device": device}, {"device": device, "copy": True}):
        array = dv.from_dlpack(wrap(host), **options)
        assert_same(array, host)
        assert array.device == device
        is_shared = str(device) == "cpu" and "copy" not in options
        assert (array.buffer.ptr == host.ctypes.data) == is_shared
    if str(device) == "cpu":
        assert dv.from_dlpack(wrap(host), device=device, copy=False).buffer.ptr == host.ctypes.data
    else:
        with pytest.raises(BufferError, match="copy=False"):
            dv.from_dlpack(wrap(host), device=device, copy=False)


def test_from_dlpack_reaches_the_host_without_a_copy_where_it_can(place):
    array = dv.to_device(ramp(4), **place)
    host = dv.from_dlpack(array, device="cpu")
    assert_same(host, ramp(4))
    assert str(host.device) == "cpu"
    assert (host.buffer.ptr == array.buffer.ptr) == host_can_reach(**place)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: ([x, x],)])
def test_a_mask_is_never_dropped(device, wrap):
    masked = np.ma.array([4.0, -9999.0], mask=[0, 1])
    out = dv.zeros(np.shape(wrap(masked.data)), "f8", device=device)
    for read in (dv.to_device, out.set):
        with pytest.raises(TypeError, match="mask"):
            read(wrap(masked))
    masked.mask = False
    assert_same(dv.to_device(wrap(masked), device=device), np.array(wrap(masked.data)))


def test_masked_elements_are_refused_by_every_call(tmp_path):
    masked = np.ma.array([4.0, -9999.0], mask=[0, 1])
    for call in (
        dv.view,
        dv.from_dlpack,
        dv.Buffer.to_device,
        lambda x: dv.copy(np.zeros(2), x),
        lambda x: dv.copy(x, np.zeros(2)),
        lambda x: dv.to_device([1.0, x[1]]),
        lambda x: dv.save(tmp_path / "state", {"x": x}),
    ):
        with pytest.raises(TypeError, match="mask"):
            call(masked)


@pytest.mark.parametrize("item", [ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int)])
def test_an_array_of_pointers_gives_its_bytes(device, item):
    pointers = (item * 3).from_buffer_copy(noise(24))
    assert dv.Buffer.to_device(pointers, device=device).tobytes() == bytes(pointers)
