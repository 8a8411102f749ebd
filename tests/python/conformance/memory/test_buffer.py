"""Untyped bytes on a device."""

import array
import mmap

import numpy as np
import pytest

import devferry as dv
from support import assert_placed, has_address, noise, ramp, stall

DATA = bytes(range(1, 41))


@pytest.mark.parametrize("size", [0, 1, 4097, np.int64(7), np.uint8(3), np.int32(0)], ids=repr)
def test_integers_are_sizes(place, size):
    buffer = dv.Buffer(size, **place)
    assert buffer.nbytes == len(buffer) == len(buffer.tobytes()) == size
    assert (buffer.owner, buffer.readonly, buffer.alignment) == (None, False, 0)
    assert_placed(buffer, **place)


def test_ptr_is_none_only_where_memory_has_no_address(place):
    ptr = dv.Buffer(8, **place).ptr
    assert (isinstance(ptr, int) and ptr > 0) if has_address(**place) else ptr is None


@pytest.mark.parametrize("alignment", [1, 2, 64, 4096, 1 << 16, 1 << 22])
def test_any_power_of_two_is_honoured(place, alignment):
    buffer = dv.Buffer(len(DATA), alignment=alignment, **place)
    buffer.copy_from_host(DATA)
    for each in (buffer, buffer.copy()):
        assert (each.alignment, each.tobytes()) == (alignment, DATA)
        if has_address(**place):
            assert each.ptr % alignment == 0


@pytest.mark.parametrize("alignment", [0, -1, -3, -4096])
def test_alignment_of_zero_or_less_is_ignored(device, alignment):
    assert dv.Buffer(8, alignment=alignment, device=device).alignment == 0


@pytest.mark.parametrize("size", [1 << 50, (1 << 63) - 1])
def test_past_the_cap_is_out_of_memory(place, size):
    with pytest.raises(dv.OutOfMemoryError, match=str(size)):
        dv.Buffer(size, **place)


@pytest.mark.parametrize(
    "data",
    [b"", DATA, bytearray(DATA), memoryview(DATA)[3:], array.array("d", [1.5]), ramp(2, 3)],
    ids=["empty", "bytes", "bytearray", "memoryview", "array", "numpy"],
)
def test_to_device_takes_bytes_like_data(place, data):
    buffer = dv.Buffer.to_device(data, **place)
    assert bytes(buffer) == buffer.tobytes() == bytes(data)
    assert type(buffer.tobytes()) is bytes
    assert (buffer.owner, buffer.readonly) == (None, False)


def test_to_device_copies(place):
    data = bytearray(DATA)
    buffer = dv.Buffer.to_device(data, **place)
    data[0] = 0
    assert buffer.tobytes() == DATA


@pytest.mark.parametrize(
    "make",
    [bytearray, lambda n: mmap.mmap(-1, n), lambda n: np.zeros((2, n // 8), "i4")],
    ids=["bytearray", "mmap", "numpy"],
)
def test_exporter_is_wrapped_without_a_copy(make):
    exporter = make(16)
    buffer = dv.Buffer(exporter)
    buffer.fill(7)
    assert bytes(memoryview(exporter)) == b"\7" * 16
    assert (buffer.nbytes, str(buffer.device), buffer.readonly) == (16, "cpu", False)
    assert buffer.owner is exporter
    assert dv.Buffer(buffer).owner is exporter
    assert dv.Buffer(dv.Buffer(buffer)).owner is exporter


@pytest.mark.parametrize("exporter", [np.array(5), np.array([5])], ids=["0-d", "1-d"])
def test_an_integer_array_is_an_exporter_and_no_size(exporter):
    assert dv.Buffer(exporter).tobytes() == exporter.tobytes()


def test_buffer_over_a_contiguous_device_view(place):
    parent = dv.to_device(ramp(4, 5, dtype="u1"), **place)
    rows = dv.Buffer(parent[1:3])
    assert_placed(rows, **place)
    assert rows.tobytes() == bytes(range(5, 15))
    rows.fill(0)
    assert parent.tobytes() == bytes(range(5)) + bytes(10) + bytes(range(15, 20))


def test_buffer_over_a_fortran_array_is_its_memory():
    assert dv.Buffer(ramp(2, 3).T).tobytes() == ramp(2, 3).tobytes()


def test_read_only_exporter_gives_a_read_only_buffer():
    buffer = dv.Buffer(DATA)
    assert buffer.readonly
    assert not buffer.copy().readonly
    for write in (
        lambda: buffer.fill(0),
        lambda: buffer.copy_from_host(b"x"),
        lambda: buffer.copy_from_device(dv.Buffer(1)),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert buffer.tobytes() == bytes(range(1, 41))


def test_copy_to_host_makes_a_uint8_array(place):
    buffer = dv.Buffer.to_device(DATA, **place)
    out = buffer.copy_to_host()
    assert (type(out), out.dtype, out.shape, out.tobytes()) == (np.ndarray, "u1", (40,), DATA)
    out[:] = 0
    assert buffer.tobytes() == DATA


@pytest.mark.parametrize("spare", [0, 8])
def test_copy_to_host_returns_out_itself(place, spare):
    buffer = dv.Buffer.to_device(DATA, **place)
    size = len(DATA) + spare
    for out in (bytearray(size), memoryview(bytearray(size)), np.zeros((2, size // 8), "f4")):
        assert buffer.copy_to_host(out) is out
        assert bytes(out) == DATA + bytes(spare)


def test_copy_to_host_refuses_a_bad_out(device):
    buffer = dv.Buffer.to_device(DATA, device=device)
    small, frozen, strided = bytearray(39), bytes(40), np.zeros(80, "u1")
    with pytest.raises(ValueError, match="39"):
        buffer.copy_to_host(small)
    with pytest.raises(ValueError, match="read-only"):
        buffer.copy_to_host(frozen)
    with pytest.raises(ValueError, match="contiguous"):
        buffer.copy_to_host(strided[::2])
    for out in ([0] * 40, "x" * 40, 40):
        with pytest.raises(TypeError):
            buffer.copy_to_host(out)
    assert not any(small + frozen + strided.tobytes())


def test_copy_from_host_writes_from_the_start(place):
    buffer = dv.Buffer.to_device(DATA, **place)
    buffer.copy_from_host(b"abc")
    buffer.copy_from_host(b"")
    with pytest.raises(ValueError, match="41"):
        buffer.copy_from_host(bytes(41))
    assert buffer.tobytes() == b"abc" + DATA[3:]


def test_copy_from_device_writes_from_the_start(place, other):
    buffer = dv.Buffer.to_device(DATA, **place)
    buffer.copy_from_device(dv.Buffer.to_device(b"abcdef", device=other))
    buffer.copy_from_device(dv.to_device(np.array([1, 0], "i2"), device=other)[1:])
    with pytest.raises(ValueError, match="41"):
        buffer.copy_from_device(dv.Buffer(41, device=other))
    assert buffer.tobytes() == b"\0\0cdef" + DATA[6:]


def test_copy_from_device_may_overlap(place):
    buffer = dv.Buffer.to_device(DATA, **place)
    buffer.copy_from_device(buffer)
    buffer.copy_from_device(dv.view(buffer)[1:])
    assert buffer.tobytes() == DATA[1:] + DATA[-1:]


def test_copy_is_independent(place, other):
    buffer = dv.Buffer.to_device(DATA, **place)
    twin = buffer.copy(device=other)
    buffer.fill(0)
    assert (twin.tobytes(), twin.device, twin.owner) == (DATA, other, None)


@pytest.mark.parametrize("size", [0, 1, 4099])
def test_fill(place, size):
    buffer = dv.Buffer(size, **place)
    for byte in (0xFF, 0, np.uint8(0x5A)):
        buffer.fill(byte)
        assert buffer.tobytes() == bytes([byte]) * size


def test_prefetch_keeps_the_contents(place):
    buffer = dv.Buffer.to_device(DATA, **place)
    queue = dv.Queue(place["device"])
    buffer.prefetch()
    buffer.prefetch("cpu")
    buffer.prefetch(place["device"], queue=queue)
    assert buffer.tobytes() == DATA


def test_megabytes_of_an_odd_size_round_trip(place):
    data = noise(5 * 2**20 + 13).tobytes()
    assert dv.Buffer.to_device(data, **place).copy().tobytes() == data


def test_raw_addresses(place):
    device = place["device"]
    parent = dv.Buffer.to_device(DATA, **place)
    if not has_address(**place):
        with pytest.raises(TypeError, match="no address"):
            dv.Buffer.from_pointer(parent.ptr, 8, device=device)
        return
    part = dv.Buffer.from_pointer(parent.ptr + 4, 8, device=device, owner=parent)
    assert (part.ptr, part.device, part.tobytes()) == (parent.ptr + 4, device, DATA[4:12])
    assert part.owner is parent

    dv.copy_host_to_ptr(b"abc", parent.ptr + 5, device=device)
    out = bytearray(5)
    dv.copy_ptr_to_host(parent.ptr + 4, out, device=device)
    assert out == part.tobytes()[:5] == DATA[4:5] + b"abc" + DATA[8:9]

    queue = dv.Queue(device)
    stall(queue)
    dv.copy_host_to_ptr(b"later", parent.ptr, device=device, queue=queue)
    dv.copy_ptr_to_host(parent.ptr, out, device=device, queue=queue)
    queue.synchronize()
    assert out == b"later"


def test_null_is_fine_with_zero_bytes_only(device):
    assert dv.Buffer.from_pointer(0, 0, device=device).tobytes() == b""
    dv.copy_ptr_to_host(0, bytearray(), device=device)
    dv.copy_host_to_ptr(b"", 0, device=device)
    with pytest.raises(ValueError, match="null"):
        dv.Buffer.from_pointer(0, 1, device=device)
    with pytest.raises(ValueError, match="null"):
        dv.copy_ptr_to_host(0, bytearray(1), device=device)
    with pytest.raises(ValueError, match="null"):
        dv.copy_host_to_ptr(b"x", 0, device=device)
