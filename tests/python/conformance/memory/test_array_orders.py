"""`flags`, `ravel`, `reshape` and the functions that make arrays, in each of NumPy's orders."""

import itertools

import numpy as np
import pytest

import devferry as dv
from support import NESTED, VIEWS, DlpackOnly, assert_placed, assert_same, elsewhere, noise, ramp

TAKES = VIEWS | {
    "dense permutation": lambda a: a.transpose(1, 0, 2),
    "unit axes": lambda a: a[:1, None].T,
    "row": lambda a: a[1, 2],
    "column": lambda a: a[:, 2, 3],
}
each_view = pytest.mark.parametrize("take", TAKES.values(), ids=TAKES)


def pair(take, **place):
    host = ramp(4, 5, 6)
    return take(dv.to_device(host, **place)), take(host)


def assert_like(array, expected):
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
    assert array.strides == expected.strides or expected.size == 0


def assert_ravels_alike(array, host, order):
    flat, expected = array.ravel(order), host.ravel(order)
    assert_same(flat, expected)
    assert flat.flags.c_contiguous
    assert_placed(flat, array.device, array.kind)
    assert (flat.buffer is array.buffer) == (np.may_share_memory(expected, host) or not host.size)


@each_view
def test_flags_and_itemsize(device, take):
    array, host = pair(take, device=device)
    assert array.itemsize == host.itemsize
    for name in ("c_contiguous", "f_contiguous", "forc", "writeable"):
        assert getattr(array.flags, name) is getattr(host.flags, name)
        assert array.flags[name.upper()] is host.flags[name.upper()]
    assert [array.flags[key] for key in "CFW"] == [host.flags[key] for key in "CFW"]


def test_flags_are_a_read_only_value():
    array = dv.view(b"abc")
    assert not array.flags.writeable
    assert array.flags == array[1:].flags != array.copy().flags
    assert "writeable=False" in repr(array.flags)
    with pytest.raises(KeyError, match=r"C_CONTIGUOUS.*not 'c_contiguous'"):
        array.flags["c_contiguous"]
    for subject, name in [(array.flags, "writeable"), (array, "flags"), (array.buffer, "size")]:
        with pytest.raises(AttributeError):
            setattr(subject, name, True)


@each_view
@pytest.mark.parametrize("order", "CFAK")
def test_ravel(device, take, order):
    assert_ravels_alike(*pair(take, device=device), order)


def test_ravel_copies_in_place_and_defaults_to_c_order(place):
    array, host = pair(VIEWS["transposed"], **place)
    assert_same(array.ravel(), host.ravel())
    assert_placed(array.ravel(), **place)


@pytest.mark.parametrize("shape", [(2, 3, 2), (2, 1, 3)])
def test_broadcast_reversed_and_overlapping_axes(shape):
    data = ramp(200)
    for strides in itertools.product([0, 4, -4, 8, 24], repeat=3):
        host = np.ndarray(shape, "i4", data, 400, strides)
        array = dv.Array(shape, "i4", buffer=data, offset=400, strides=strides)
        for order in "CFAK":
            assert_ravels_alike(array, host, order)
            assert_like(dv.empty_like(array, order=order), np.empty_like(host, order=order))


@each_view
@pytest.mark.parametrize("order", "CFA")
def test_reshape_gives_a_view_or_raises(device, take, order):
    array, host = pair(take, device=device)
    for shape in [(-1,), host.shape, host.shape[::-1], (1, -1), (2, -1), (-1, 1, 3)]:
        try:
            expected = host.reshape(shape, order=order)
        except ValueError:
            expected = None
        if expected is not None and (np.may_share_memory(expected, host) or not host.size):
            view = array.reshape(shape, order=order)
            assert view.buffer is array.buffer
            assert_same(view, expected)
        else:
            with pytest.raises(ValueError, match="reshape"):
                array.reshape(shape, order=order)


def test_errors_of_reshape_show_the_shape_as_it_was_given(device):
    array = dv.zeros((2, 3, 4), device=device)
    with pytest.raises(ValueError, match=r"\(2, 3, 4\).*\(6, 4\) in Fortran order"):
        array.reshape(6, 4, order="F")
    with pytest.raises(ValueError, match=r"24 elements into shape \(5, 4\)"):
        array.reshape(5, 4, order="F")
    with pytest.raises(ValueError, match="order must be 'A', 'C' or 'F', not 'K'"):
        array.reshape(-1, order="K")


def test_numpys_own_reshape_gives_a_numpy_array():
    array, host = pair(VIEWS["transposed"], device="cpu")
    result = np.reshape(array, -1)
    assert type(result) is np.ndarray
    assert_same(result, host.reshape(-1))


@each_view
def test_view_without_a_dtype(device, take):
    array, host = pair(take, device=device)
    view = array.view()
    assert view is not array
    assert (view.buffer, view.strides, view.offset) == (array.buffer, array.strides, array.offset)
    assert_same(view, host.view())


def test_a_view_as_none_is_of_float64(device):
    assert_same(dv.to_device(ramp(4), device=device).view(None), ramp(4).view(None))


@pytest.mark.parametrize("order", "CF")
def test_empty_and_zeros(place, order):
    expected = np.zeros((2, 3, 4), "i2", order)
    for array in (
        dv.empty((2, 3, 4), "i2", order, **place),
        dv.zeros((2, 3, 4), "i2", order=order, **place),
    ):
        assert_like(array, expected)
        assert_placed(array, **place)
    assert_same(array, expected)


@each_view
@pytest.mark.parametrize("order", "CFAK")
def test_like_follows_numpy(device, take, order):
    array, host = pair(take, device=device)
    for options in [{}, {"dtype": "c16"}, {"shape": (3, 2, 4)}, {"shape": 5, "dtype": NESTED}]:
        expected = np.zeros_like(host, order=order, **options)
        assert_like(dv.empty_like(array, order=order, **options), expected)
        zeros = dv.zeros_like(host, order=order, device=device, **options)
        assert_like(zeros, expected)
        assert_same(zeros, expected)


@pytest.mark.parametrize("x", [[[1.5, 2]], 7, np.float32(1), ramp(3, dtype=">i2")], ids=repr)
def test_like_takes_host_values(device, x):
    with dv.using(device=device):
        array = dv.zeros_like(x)
    assert array.device == device
    assert_same(array, np.zeros_like(x))


def test_zeros_like_clears_reused_memory(device):
    pool = dv.Pool(device)
    array = dv.to_device(noise(256), allocator=pool)
    array.copy(allocator=pool)
    assert_same(dv.zeros_like(array, allocator=pool), np.zeros(256, "u1"))


@pytest.mark.parametrize("make", [dv.empty_like, dv.zeros_like])
def test_like_is_placed_like_its_prototype(place, make):
    array, far = dv.zeros(3, **place), elsewhere(place["device"])
    with dv.using(device=far):
        assert_placed(make(array), **place)
        assert make(array).buffer is not array.buffer
    assert make(array, device=far).device == dv.Device(far)
    assert make(array, queue=dv.Queue(far)).device == dv.Device(far)


def test_like_another_librarys_array(device):
    with dv.using(device=device):
        assert dv.empty_like(DlpackOnly(ramp(3))).device == device
    if device.backend in ("cuda", "sycl"):
        with dv.using(device="cpu"):
            assert dv.empty_like(DlpackOnly(dv.zeros(3, device=device))).device == device
    if device.backend == "opencl":
        from devferry.interop.pyopencl import export

        with dv.using(device="cpu"):
            assert dv.empty_like(export(dv.zeros(3, device=device))).device == device


def test_an_unknown_order_is_refused(device):
    array = dv.zeros(3, device=device)
    for call in (
        lambda: dv.zeros(3, order="K"),
        lambda: dv.empty(3, order="A"),
        lambda: dv.empty_like(array, order="X"),
        lambda: array.ravel("CF"),
    ):
        with pytest.raises(ValueError, match="order must be"):
            call()
