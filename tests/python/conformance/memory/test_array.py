"""Making arrays, taking views of them, and reading and writing them."""

import copy

import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from support import DTYPES, NESTED, PADDED, VIEWS, assert_placed, assert_same, noise, ramp

each_view = pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)


def test_attributes(place):
    array = dv.Array((2, 3), "f8", **place)
    assert (array.shape, array.strides, array.offset) == ((2, 3), (24, 8), 0)
    assert (array.ndim, array.size, array.nbytes, array.buffer.nbytes) == (2, 6, 48, 48)
    assert isinstance(array.dtype, np.dtype)
    assert array.dtype == np.float64
    assert_placed(array, **place)
    assert_placed(array.buffer, **place)
    assert all(word in repr(array) for word in ("(2, 3)", "float64", str(place["device"])))


@pytest.mark.parametrize(
    "shape", [(), 3, np.int64(3), [2, 3], np.array([2, 3]), (0,), (2, 0, 3), (1,) * 32], ids=str
)
def test_shapes_are_spelled_as_in_numpy(device, shape):
    assert_same(dv.zeros(shape, int, device=device), np.zeros(shape, int))
    assert dv.empty(shape, np.float32, device=device).shape == np.empty(shape).shape


def test_rank_64(device):
    array = dv.Array((1,) * 62 + (2, 3), "u1", buffer=dv.Buffer.to_device(b"abcdef", device=device))
    assert array.T.tobytes() == b"adbecf"


def test_fortran_order(device):
    assert dv.Array((2, 3, 4), "i2", order="F", device=device).strides == (2, 4, 12)


def test_layout_over_a_buffer(place):
    data = noise(64)
    buffer = dv.Buffer.to_device(data, **place)
    array = dv.Array((3, 2, 2), "i4", buffer=buffer, offset=41, strides=(-17, 0, 5))
    assert array.buffer is buffer
    assert_same(array, np.ndarray((3, 2, 2), "i4", data, 41, (-17, 0, 5)))


def test_strides_without_a_buffer_allocate_enough(device):
    array = dv.Array((2, 3), "i4", strides=(32, 4), device=device)
    array.set(ramp(2, 3))
    assert array.strides == (32, 4)
    assert_same(array, ramp(2, 3))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_round_trips(device, dtype):
    host = noise((3, 4), dtype)
    array = dv.to_device(host, device=device)
    assert array.dtype == dtype
    assert_same(array, host)
    assert_same(array[::-1].T, host[::-1].T)
    assert_same(dv.zeros(3, dtype, device=device), np.zeros(3, dtype))


@each_view
def test_to_device_is_compact_and_keeps_the_order_of_axes(place, take):
    host = take(ramp(4, 5, 6))
    array = dv.to_device(host, **place)
    assert_same(array, host)
    assert (array.offset, array.buffer.nbytes) == (0, host.nbytes)
    if host.size:
        assert array.strides == host.copy("K").strides


def test_to_device_always_copies(place):
    host = ramp(4)
    first = dv.to_device(host, **place)
    second = dv.to_device(first, **place)
    host[0] = 7
    first[1] = 7
    assert first.get().tolist() == [0, 7, 2, 3]
    assert_same(second, ramp(4))


@pytest.mark.parametrize("code", ["i2", "f8", "c8", "U2", "M8[s]", "i2,f8"])
def test_to_device_gives_native_byte_order(device, code):
    host = noise(5, code)
    assert_same(dv.to_device(host.astype(host.dtype.newbyteorder()), device=device), host)


@pytest.mark.parametrize("value", [[[1, 2], [3, 4]], (1.5, 2), [], 3, True, np.float32(2)], ids=str)
def test_to_device_takes_lists_and_scalars(device, value):
    assert_same(dv.to_device(value, device=device), np.array(value))


@each_view
def test_views_share_the_buffer_object(device, take):
    host = ramp(4, 5, 6)
    array = dv.to_device(host, device=device)
    assert take(array).buffer is array.buffer
    assert take(array).shape == take(host).shape
    assert take(array).tobytes() == take(host).tobytes()


def test_every_way_to_make_a_view_shares_the_buffer_object(device):
    array = dv.zeros((2, 2), "i4,i4", device=device)
    views = [array.reshape(4), array.view("i8"), array["f0"], dv.view(array), copy.copy(array)]
    assert all(each.buffer is array.buffer for each in views)
    assert dv.view(array.buffer).buffer is array.buffer


def test_full_integer_index_gives_a_0d_view(device):
    array = dv.to_device(ramp(2, 3), device=device)
    element = array[1, np.int64(-1)]
    assert (element.shape, element.offset, element.item()) == ((), 20, 5)
    element[...] = 9
    assert array.get()[1, 2] == 9


def test_transpose_and_reshape_are_spelled_as_in_numpy(device):
    host = ramp(2, 3, 4)
    array = dv.to_device(host, device=device)
    for axes in [(), (None,), (1, 0, 2), ((1, 2, 0),), ([-1, 0, 1],)]:
        assert array.transpose(*axes).strides == host.transpose(*axes).strides
    for shape in [(24,), (-1,), (4, 6), ((4, -1),), ([2, 12],)]:
        assert_same(array.reshape(*shape), host.reshape(*shape))


def test_reshape_raises_where_it_would_copy(device):
    with pytest.raises(ValueError, match="copy"):
        dv.zeros((2, 3), "i4", device=device).T.reshape(6)


@pytest.mark.parametrize("dtype", ["u1", "f4", "i8", ">i4", "i2,i2", ml_dtypes.bfloat16], ids=str)
def test_view_as_another_dtype(device, dtype):
    host = ramp(4, 6)
    assert_same(dv.to_device(host, device=device)[::2].view(dtype), host[::2].view(dtype))


def test_fields_are_views(device):
    host = noise((2, 3), NESTED)
    array = dv.to_device(host, device=device)
    assert_same(array["id"], host["id"])
    assert_same(array["point"]["y"], host["point"]["y"])
    assert_same(array.T["rgb"], host.T["rgb"])
    for each in (array, host):
        each["point"]["x"] = 1.5
        each["rgb"][..., 1] = 7
    assert_same(array, host)


def test_several_fields_leave_the_others_alone(device):
    host = noise(3, NESTED)
    array = dv.to_device(host, device=device)
    assert_same(array[["id", "rgb"]], host[["id", "rgb"]])
    array[["id", "rgb"]] = host[["id", "rgb"]] = (5, (1, 2, 3))
    assert_same(array, host)


@each_view
def test_assignment_writes_the_view_alone(place, take):
    host = ramp(4, 5, 6)
    array = dv.to_device(host, **place)
    values = noise(take(host).shape, "i4")
    take(array)[...] = take(host)[...] = values
    assert_same(array, host)
    take(array).fill(-7)
    take(host).fill(-7)
    assert_same(array, host)


@pytest.mark.parametrize(
    "value",
    [7, 2.9, True, np.float64(-1.5), [1, 2, 3], [[1], [2]], ramp(2, 3, dtype="f8"), ramp(1, 1, 3)],
    ids=["int", "float", "bool", "scalar", "row", "column", "float64", "leading-ones"],
)
def test_host_values_are_cast_and_broadcast_as_in_numpy(device, value):
    host = np.zeros((2, 3), "i2")
    host[...] = value
    assigned, was_set = (dv.zeros((2, 3), "i2", device=device) for _ in range(2))
    assigned[...] = value
    was_set.set(value)
    assert_same(assigned, host)
    assert_same(was_set, host)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("f4", -0.0),
        ("f8", np.nan),
        (">i4", 258),
        ("u8", 2**64 - 1),
        ("c16", 1 - 2j),
        ("S3", b"ab"),
        ("U2", "é"),
        ("M8[D]", "2024-02-29"),
        (ml_dtypes.bfloat16, 1.5),
        (PADDED, (3, 0.5)),
    ],
    ids=str,
)
def test_fill_casts_its_value(device, dtype, value):
    array, host = dv.empty(5, dtype, device=device), np.empty(5, dtype)
    array.fill(value)
    host[...] = value
    assert_same(array, host)


def test_assignment_from_another_device(device, other):
    array = dv.zeros((2, 3), "i4", device=device)
    array[0] = dv.to_device(ramp(3), device=other)[::-1]
    array[1].set(dv.to_device(ramp(3), device=other))
    assert array.get().tolist() == [[2, 1, 0], [0, 1, 2]]


@each_view
def test_get_gives_a_new_c_order_array(place, take):
    array = take(dv.to_device(ramp(4, 5, 6), **place))
    out = array.get()
    assert type(out) is np.ndarray
    assert out.flags.c_contiguous
    out[...] = -1
    assert_same(array.copy_to_host(), take(ramp(4, 5, 6)))


def test_get_returns_a_strided_out_itself(place):
    parent, expected = np.full((6, 4), -1, "i4"), np.full((6, 4), -1, "i4")
    out = parent[::-2, 1:3].T
    assert dv.to_device(ramp(2, 3), **place).get(out) is out
    expected[::-2, 1:3].T[...] = ramp(2, 3)
    assert_same(parent, expected)


@pytest.mark.parametrize("order", ["C", "F", "K"])
def test_copy_order(device, order):
    host = ramp(4, 5, 6).transpose(1, 2, 0)[::-1, ::2]
    source = dv.to_device(ramp(4, 5, 6), device=device).transpose(1, 2, 0)[::-1, ::2]
    twin = source.copy(order)
    assert source.copy().strides == host.copy("K").strides
    source.fill(0)
    assert (twin.strides, twin.buffer.nbytes) == (host.copy(order).strides, host.nbytes)
    assert_same(twin, host)


@pytest.mark.parametrize("value", [3, 1.5, True, 2j, "ab"], ids=repr)
def test_item_gives_a_python_scalar(device, value):
    item = dv.to_device([[value]], device=device).item()
    assert (item, type(item)) == (value, type(value))


def test_length_and_iteration_follow_the_first_axis(device):
    array = dv.to_device(ramp(2, 3), device=device)
    assert len(array) == 2
    assert [row.get().tolist() for row in array] == ramp(2, 3).tolist()
    with pytest.raises(TypeError):
        len(array[0, 0])


@pytest.mark.parametrize(
    "convert", [int, float, lambda a: 49 in a[None]], ids=["int", "float", "in"]
)
def test_python_conversions_are_right_or_refused(device, convert):
    # By default, int() and float() parse a buffer as text, and byte 49 is the digit "1".
    host = np.array(49, "u1")
    array = dv.to_device(host, device=device)
    if convert in (int, float):
        assert convert(array) == convert(host) == 49
    else:
        with pytest.raises(TypeError, match=r"\.get\(\)"):
            convert(array)


def test_comparing_values_is_refused_and_not_false(device):
    array = dv.to_device([1, 2, 3], device=device)
    for compare in (lambda: array[0] == 1, lambda: array[0] != 1, lambda: 1 in array):
        with pytest.raises(TypeError, match=r"\.get\(\)"):
            compare()
    assert {array: "by identity"}[array] == "by identity"


def test_an_array_over_an_array_is_a_view_of_its_buffer(device):
    parent = dv.to_device(ramp(8), device=device)
    array = dv.Array(2, "i4", buffer=parent[2:6], offset=4)
    assert array.buffer is parent.buffer
    assert_same(array, ramp(8)[3:5])
    with pytest.raises(ValueError, match="outside"):
        dv.Array(4, "i4", buffer=parent[2:6], offset=4)
