"""RMM's and Numba's names for sizes, destinations and queues."""

import pickle

import numpy as np
import pytest

import devferry as dv
from support import assert_placed, assert_same, noise, ramp, stall

CALLS = {
    "by position": lambda method, host, stream: method(host, stream),
    "by name": lambda method, host, stream: method(ary=host, stream=stream),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


class SizedBuffer(dv.Buffer):
    def __init__(self):
        super().__init__(8, device="cpu")
        self.size = "its own"


def test_a_buffers_size(place):
    buffer = dv.Buffer(size=np.int32(5), **place)
    assert (buffer.size, buffer.nbytes) == (5, 5)
    assert_placed(buffer, **place)
    assert dv.Buffer(size=0, **place).size == dv.Buffer(**place).size == 0


def test_a_subclass_keeps_its_own_attributes_of_these_names():
    assert pickle.loads(pickle.dumps(SizedBuffer())).size == "its own"

    class Tagged(dv.Array):
        pass

    array = Tagged(3, "i2", device="cpu")
    assert (array.itemsize, array.flags.forc) == (2, True)
    array.flags, array.itemsize = None, 7
    assert (array.flags, array.itemsize, array.nbytes) == (None, 7, 6)


@each_call
@pytest.mark.parametrize("stream", [0, None])
def test_no_stream(place, call, stream):
    array, out = dv.zeros((3, 4), "i4", **place), np.zeros((3, 4), "i4")
    assert call(array.copy_to_device, ramp(3, 4), stream) is None
    assert call(array.copy_to_host, out, stream) is out
    assert_same(out, ramp(3, 4))
    assert_same(call(array.copy_to_host, None, stream), ramp(3, 4))
    assert call(array.buffer.copy_to_host, bytearray(48), stream) == out.tobytes()
    assert array.tobytes(stream) == array.buffer.tobytes(stream=stream) == out.tobytes()


@each_call
@pytest.mark.parametrize("is_buffer", [False, True])
@pytest.mark.parametrize("has_out", [False, True])
def test_a_download_in_a_stream_is_complete_on_return(device, queue, call, is_buffer, has_out):
    array = dv.zeros(64, "u1", device=device)
    stall(queue)
    array.set(noise(64), queue=queue)
    method = (array.buffer if is_buffer else array).copy_to_host
    assert_same(call(method, np.zeros(64, "u1") if has_out else None, queue), noise(64))


@each_call
def test_the_source_of_an_upload_in_a_stream_can_be_reused(device, queue, call):
    array, host = dv.zeros(64, "i4", device=device), ramp(64)
    stall(queue)
    call(array.copy_to_device, host, queue)
    host[:] = -1
    assert_same(array, ramp(64))


def test_copies_with_a_queue_or_within_a_device_are_ordered(device, queue):
    first, second = (dv.zeros(64, "i4", device=device) for _ in range(2))
    stall(queue)
    first.copy_to_device(ramp(64), queue=queue)
    second.copy_to_device(first, queue)
    out = second.copy_to_host(queue=queue)
    queue.synchronize()
    assert_same(out, ramp(64))


@pytest.mark.parametrize("keyword", ["queue", "stream"])
def test_tobytes_waits_for_the_queue(device, queue, keyword):
    array = dv.to_device(ramp(3, 4), device=device)
    for subject, expected in [(array.T, ramp(3, 4).T), (array.buffer, ramp(3, 4))]:
        stall(queue)
        earlier = queue.record()
        assert subject.tobytes(**{keyword: queue}) == expected.tobytes()
        assert earlier.done


def test_copies_follow_strides_and_ignore_unit_axes(device, other):
    array = dv.zeros((3, 1, 4), "i4", order="F", device=device)
    array.copy_to_device(dv.to_device(ramp(4, 6), device=other).T[::-2])
    assert_same(array, ramp(4, 6).T[::-2, None])
    out, expected = np.zeros((2, 1, 3, 8), "i4")
    array.copy_to_host(out[..., ::2])
    expected[..., ::2] = ramp(4, 6).T[::-2]
    assert_same(out, expected)


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("a.copy_to_device(ramp(4))", ValueError, r"ary has shape \(4,\).*\(3, 4\)"),
        ("a.copy_to_device(ramp(4, 3))", ValueError, "ary has shape"),
        ("a.copy_to_device(ramp(3, 4, dtype='f4'))", TypeError, "float32"),
        ("a.copy_to_device(1)", TypeError, "ary must be an array"),
        ("a.copy_to_device(host, q, queue=q)", TypeError, "only one"),
        ("a.copy_to_host(ary=ramp(2, 3, 4))", ValueError, "ary has shape"),
        ("a.copy_to_host(host, ary=host)", TypeError, "only one"),
        ("a.copy_to_host(host, 1)", TypeError, "stream must be 0, a Queue"),
        ("a.copy_to_host(host, False)", TypeError, "stream must be"),
        ("a.copy_to_host(host, queue=0)", TypeError, "queue must be"),
        ("a.buffer.copy_to_host(host, ary=host)", TypeError, "only one"),
        ("a.buffer.copy_to_host(ary=bytearray(3))", ValueError, "48"),
        ("a.tobytes('C')", TypeError, "stream must be"),
        ("dv.Buffer(3, size=3)", TypeError, "only one"),
        ("dv.Buffer(b'abc', size=3)", TypeError, "only one"),
        ("dv.Buffer(size=b'abc')", TypeError, "size must be an integer"),
        ("dv.Buffer(size=-1)", ValueError, "-1"),
    ],
)
def test_a_mistake_writes_nothing(device, queue, statement, error, message):
    array, host = dv.to_device(-ramp(3, 4), device=device), ramp(3, 4)
    with pytest.raises(error, match=message):
        exec(statement, {"dv": dv, "ramp": ramp, "a": array, "host": host, "q": queue})
    assert_same(array, -ramp(3, 4))
    assert_same(host, ramp(3, 4))
