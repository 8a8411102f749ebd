"""Elementwise functions."""

import tracemalloc

import numpy as np
import pytest

import devferry as dv
from support import assert_placed, assert_same, elsewhere, ramp, stall

SIGNATURES = ["int16(int16, int16)", "float32(float32, float32)", "float64(float64, float64)"]


@dv.jit(device=True)
def double(x):
    return x + x


@dv.vectorize(SIGNATURES)
def blend(a, b):
    return double(a) - b


def floats(*shape):
    return ramp(*shape, dtype="f4")


@pytest.mark.parametrize(
    "operands",
    [
        lambda x: (x, x),
        lambda x: (x[0, 0, 0, ...], x[1, 1, 1, ...]),
        lambda x: (x[::-1, ::2], x[0, :, :1][::2]),
        lambda x: (x.T, x[0, 0, 0, ...]),
        lambda x: (x[:, :0], x[0, 0]),
    ],
    ids=["whole", "no axes", "strided", "transposed", "empty"],
)
def test_broadcasting_and_strides(device, operands):
    result = blend(*operands(dv.to_device(floats(3, 5, 7), device=device)))
    a, b = operands(floats(3, 5, 7))
    assert result.device == device
    assert_same(result, np.asarray(a + a - b))


def test_numpy_in_gives_numpy_out(device):
    a = floats(300)
    assert_same(blend(a, a[::-1].copy(), device=device), a + a - a[::-1])
    with dv.using(device=device):
        result = blend(np.float32(2), 1)
    assert (type(result), result) == (np.float32, 3)


def test_results_stay_with_their_source_unless_told_otherwise(place):
    a = dv.to_device(floats(4), **place)
    result = blend(floats(4), a)
    assert_placed(result, place["device"], place["kind"])
    assert_same(result, floats(4))
    moved = blend(a, a, device=elsewhere(a.device))
    assert moved.device == elsewhere(a.device)
    assert_same(moved, floats(4))


def test_out_may_overlap_an_input(device):
    expected = floats(600)
    expected[1:] = 2 * expected[:-1] - expected[1:]
    for a in (floats(600), dv.to_device(floats(600), device=device)):
        out = a[1:]
        assert blend(a[:-1], a[1:], out=out, device=device) is out
        assert_same(a, expected)


def test_with_a_queue_it_only_enqueues(device, queue):
    a = dv.zeros(4, "f4", device=device)
    stall(queue)
    a.set(floats(4), queue=queue)
    on_device, on_host = blend(a, a, queue=queue), blend(floats(4), floats(4), queue=queue)
    queue.synchronize()
    assert_same(on_device, floats(4))
    assert_same(on_host, floats(4))


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), [((), "f4"), ((), "f2"), ((3,), "f2"), ((3,), "f4")])
def test_host_inputs_are_read_after_pending_writes(device, queue, shape, dtype, is_queued):
    host, source = np.zeros(shape, dtype), dv.to_device(np.full(shape, 5, dtype), device=device)
    blend(host, floats(3), device=device)
    stall(queue)
    source.get(out=host, queue=queue)
    result = blend(host, floats(3), device=device, queue=queue if is_queued else None)
    queue.synchronize()
    assert_same(result, 10 - floats(3))


def test_an_input_with_no_axes_may_be_part_of_out(device):
    a = floats(600) + 1
    blend(a[0, ...], a, out=a, device=device)
    assert_same(a, 1 - floats(600))


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        (ramp(3, dtype="i1"), ramp(3, dtype="u1"), "i2"),
        (ramp(3, dtype="u2"), True, "f4"),
        (ramp(3, dtype="i4"), floats(3), "f8"),
        (ramp(3, dtype="i2"), 1000, "i2"),
        (ramp(3, dtype="i2"), 0.5, "f8"),
        (floats(3), 0.1, "f4"),
        (floats(3), np.float64(0.1), "f8"),
        (ramp(3, dtype="f2"), ramp(3, dtype=">f4"), "f4"),
        ([1, 2, 3], 2, "f8"),
    ],
)
def test_loops_are_chosen_as_numpy_chooses(a, b, dtype):
    assert_same(blend(a, b, device="cpu"), 2 * np.asarray(a, dtype) - np.asarray(b, dtype))


def test_out_is_strided_broadcast_and_cast():
    whole = np.zeros((2, 6))
    blend(floats(3), 1, whole[:, ::2], device="cpu")
    assert whole.tolist() == [[-1, 0, 1, 0, 3, 0]] * 2


def test_a_kernel_can_call_a_ufunc():
    out = np.zeros(1)
    dv.jit("def call(out): out[0] = blend(1.5, 1)")[1, 1](out)
    assert out[0] == 2


def test_target_names_the_device_for_numpy_inputs():
    negate = dv.vectorize("f8(f8)", target="opencl:99")("def negate(x): return -x")
    with pytest.raises(dv.DeviceError, match="opencl:99"):
        negate(np.ones(2))
    assert negate(np.ones(2), device="cpu").tolist() == [-1, -1]
    assert negate(dv.to_device([2.0], device="cpu")).get().tolist() == [-2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: blend(floats(3)), TypeError, "takes 2 inputs, not 1"),
        (lambda: blend(floats(3), floats(4)), ValueError, r"\(3,\) and \(4,\) do not broadcast"),
        (lambda: blend(floats(3), 1j), TypeError, r"no loop that \(float32, complex\)"),
        (lambda: blend(ramp(3, dtype="i2"), 10**6), OverflowError, "int16"),
        (lambda: blend(floats(3), None), TypeError, "NoneType"),
        (lambda: blend(floats(2, 3), 1, out=floats(3)), ValueError, "out has the shape"),
        (lambda: blend(floats(3), 1, out=ramp(3)), TypeError, "does not fit out's int32"),
        (lambda: blend(floats(1), 1, out=np.frombuffer(bytes(4), "f4")), ValueError, "read-only"),
        (lambda: blend(np.ma.array(floats(3)), 1), TypeError, "masked array"),
        (lambda: blend(1, [[np.ma.masked, 1.0]]), TypeError, "masked array"),
        (lambda: blend(1, 1, out=np.ma.array(floats(3))), TypeError, "masked array"),
        (lambda: blend(1, 1, where=True), TypeError, "where"),
        (lambda: dv.vectorize(lambda x: x), TypeError, "expected a signature"),
        (lambda: dv.vectorize(["void(f8)"])("def f(x): pass"), TypeError, "numbers to a number"),
        (lambda: dv.vectorize(["f8(f8)"])("def f(x): pass"), dv.CompileError, "without returning"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


@dv.vectorize("int64(int64, int64)")
def add(a, b):
    return a + b


def test_an_output_that_overlaps_itself_gets_numpys_values(device):
    cell, expected = dv.to_device([100], device=device), np.array([100])
    out = dv.Array(4, "i8", buffer=cell.buffer, strides=(0,))
    add(np.arange(4), out, out=out)
    repeated = np.lib.stride_tricks.as_strided(expected, (4,), (0,))
    np.add(np.arange(4), repeated, out=repeated)
    assert cell.get().tolist() == expected.tolist() == [103]


@pytest.mark.parametrize(
    "operands",
    [
        lambda x: (x.transpose(0, 2, 1), 1),
        lambda x: (x.T, x.T[::-1]),
        lambda x: (x.transpose(1, 0, 2)[:, ::-1], x[0, :, :1, None]),
        lambda x: (x[0].T, x.reshape(7, 512, 400)),
        lambda x: (x.reshape(-1, 512).T, 1),
    ],
    ids=["planes", "two inputs", "outer axes", "broadcast", "matrix"],
)
def test_large_transposed_inputs_are_reordered_in_slabs(device, queue, operands):
    host = floats(7, 400, 512)
    a, b = operands(host)
    expected = np.ascontiguousarray(a + a - b)
    assert_same(blend(*operands(dv.to_device(host, device=device)), queue=queue), expected)
    assert_same(blend(a, b, device=device), expected)


def test_a_short_outer_axis_does_not_make_the_slab_the_whole_input():
    image = floats(1500, 1500, 3).T
    out = np.empty(image.shape, image.dtype)
    blend(image[:, :2], 1, out=out[:, :2])  # Builds the kernel.
    tracemalloc.start()
    try:
        blend(image, 1, out=out)
        assert tracemalloc.get_traced_memory()[1] < image.nbytes / 4
    finally:
        tracemalloc.stop()
    assert_same(out, np.ascontiguousarray(image + image - 1))


def test_a_transposed_input_is_read_as_it_lies_if_there_is_no_room_for_a_slab(device):
    host = floats(512, 512)
    array, out = dv.to_device(host, device=device), dv.empty(host.shape, host.dtype, device=device)
    with dv.using(allocator=dv.Pool(device, limit=4096)):
        blend(array.T, 1, out=out)
    assert_same(out, np.ascontiguousarray((host + host - 1).T))


def test_a_large_transposed_input_may_be_the_output(device):
    host = floats(1024, 1024 + 256)[:, :1024]
    array = dv.to_device(host, device=device)
    blend(array.T, array, out=array)
    assert_same(array, host.T + host.T - host)
