"""`copy` and `explain`, by example. test_properties.py draws layouts at random."""

import numpy as np
import pytest

import devferry as dv
from support import PADDED, VIEWS, assert_same, is_discrete, noise, ramp, run_python

MIB = 1 << 20
ROUTES = {"nothing", "host", "transfer", "pitched", "kernel", "peer", "staged"}


def explained(dst, src):
    """The route, the bytes moved and the bytes staged."""
    lines = dv.explain(dst, src).splitlines()
    facts = dict(line.split(": ", 1) for line in lines if ": " in line)
    assert lines[0] == f"route: {facts['route']}"
    assert facts["route"] in ROUTES
    return facts["route"], *(int(facts[key].removesuffix(" bytes")) for key in ("moved", "staged"))


@pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)
def test_views_between_any_two_devices(device, other, take):
    src, dst = ramp(4, 5, 6), -ramp(4, 5, 6)
    target = dv.to_device(dst, device=other)
    dv.copy(take(target), take(dv.to_device(src, device=device)))
    take(dst)[...] = take(src)
    assert_same(target, dst)


def test_between_every_kind(place, other):
    source = dv.to_device(ramp(6, 8), **place)
    for kind in other.kinds:
        whole, turned = (dv.empty(n, "i4", device=other, kind=kind) for n in ((6, 8), (8, 6)))
        dv.copy(whole, source)
        dv.copy(turned, source.T)
        assert_same(whole, ramp(6, 8))
        assert_same(turned, ramp(6, 8).T)


def test_operands_are_anything_that_view_accepts(device):
    buffer, out, host = dv.Buffer(4, device=device), bytearray(4), np.zeros(4, "u1")
    dv.copy(buffer, b"abcd")
    dv.copy(out, buffer)
    dv.copy(host[::-1], memoryview(out))
    assert (out, host.tobytes()) == (b"abcd", b"dcba")


@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 1), (2, 1, 4), (1, 1, 2, 3, 4)], ids=str)
def test_broadcasting(device, other, shape):
    src, expected = noise(shape, "i4"), np.empty((2, 3, 4), "i4")
    dst = dv.empty((2, 3, 4), "i4", device=device)
    dv.copy(dst, dv.to_device(src, device=other))
    expected[...] = src
    assert_same(dst, expected)


OVERLAPS = {
    "identical": lambda a: (a, a),
    "forward": lambda a: (a[1:], a[:-1]),
    "backward": lambda a: (a[:-1], a[1:]),
    "sideways": lambda a: (a[:, 1:], a[:, :-1]),
    "reversal": lambda a: (a, a[::-1, ::-1]),
    "transpose": lambda a: (a, a.T),
    "broadcast": lambda a: (a, a[:, 3]),
    "interleaved": lambda a: (a[:, ::2], a[:, 1::2]),
}


@pytest.mark.parametrize("pair", OVERLAPS.values(), ids=OVERLAPS)
def test_overlap_reads_before_it_writes(place, pair):
    host = ramp(64, 64)
    array = dv.to_device(host, **place)
    dv.copy(*pair(array))
    dst, src = pair(host)
    dst[...] = src.copy()
    assert_same(array, host)


def test_destination_that_repeats_an_element_keeps_the_last_value(device, other):
    buffer = dv.zeros(3, "i4", device=device).buffer
    dst = dv.Array((500, 3), "i4", buffer=buffer, strides=(0, 4))
    dv.copy(dst, dv.to_device(ramp(500, 3), device=other))
    assert_same(dst[0], ramp(500, 3)[-1])


def test_overlap_between_separate_imports():
    host = ramp(100_000)
    dv.copy(dv.view(host[1:]), dv.view(memoryview(host)[:-1]))
    assert_same(host[1:], ramp(99_999))


def test_overlap_between_buffers_over_one_allocation(place):
    array = dv.to_device(ramp(100_000), **place)
    dv.copy(dv.Buffer(array[1:]), dv.Buffer(array[:-1]))
    assert_same(array[1:], ramp(99_999))


@pytest.mark.parametrize("code", ["i2", "f4", "f8", "c16", "U2", "u1,i2,f8"])
def test_byte_order_is_converted(device, other, code):
    host = noise((3, 4), code)
    swapped = dv.empty((3, 4), host.dtype.newbyteorder(), device=device)
    back = dv.empty((3, 4), code, device=other)
    dv.copy(swapped, dv.to_device(host, device=other))
    dv.copy(back, swapped)
    assert_same(swapped, host.astype(swapped.dtype))
    assert_same(back, host)


def test_byte_order_is_converted_in_place(place):
    array = dv.to_device(ramp(100), **place)
    dv.copy(array.view(array.dtype.newbyteorder()), array)
    assert_same(array, ramp(100).byteswap())


def test_padding_in_records_is_not_written(device, other):
    raw, src = noise(5 * PADDED.itemsize), noise(5, PADDED, seed=1)
    buffer = dv.Buffer.to_device(raw, device=device)
    dv.copy(dv.Array(5, PADDED, buffer=buffer), dv.to_device(src, device=other))
    for name in PADDED.names:
        raw.view(PADDED)[name] = src[name]
    assert buffer.tobytes() == raw.tobytes()


LARGE = {
    "transpose": ((1031, 1027), "f4", lambda a: a.T),
    "channels-first": ((2, 701, 1003, 3), "u1", lambda a: a.transpose(0, 3, 1, 2)),
    "channels-last": ((2, 3, 701, 1003), "u1", lambda a: a.transpose(0, 2, 3, 1)),
    "reversal": ((1031, 1027), "f4", lambda a: a[::-1, ::-1]),
    "interior": ((101, 102, 103), "f4", lambda a: a[1:-1, 1:-1, 1:-1]),
    "column": ((300_001, 4), "f4", lambda a: a[:, 1]),
}


@pytest.mark.parametrize(("shape", "dtype", "take"), LARGE.values(), ids=LARGE)
def test_megabytes_down_across_and_up(device, shape, dtype, take):
    host = noise(shape, dtype)
    array = dv.to_device(host, device=device)
    assert_same(take(array), take(host))
    assert_same(take(array).copy("C"), take(host))
    values = noise(take(host).shape, dtype, seed=1)
    take(array)[...] = take(host)[...] = values
    assert_same(array, host)


def test_more_than_the_staging_area_holds(device):
    host = np.arange(18_000_003, dtype="i4").reshape(3, -1)
    away = dv.to_device(host, device="delayed:1")
    array = dv.empty(host.shape, "i4", device=device)
    assert explained(array, away[::-1])[2] <= 64 * MIB
    dv.copy(array, away[::-1])
    assert np.array_equal(array.get(), host[::-1])


def test_explain_writes_nothing(device):
    array = dv.zeros(4, "i4", device=device)
    explained(array, ramp(4))
    assert_same(array, np.zeros(4, "i4"))


def test_explain_an_empty_copy(device):
    assert explained(dv.empty((0, 3), "i4", device=device), ramp(0, 3)) == ("nothing", 0, 0)


def test_explain_a_host_copy():
    assert explained(ramp(3, 4), ramp(4, 3).T) == ("host", 48, 0)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)], ids=str)
def test_axes_merge_into_one_transfer(device, axes):
    host = ramp(4, 5, 6).transpose(axes)
    array = dv.to_device(host, device=device)
    for dst, src in ((array, host), (host, array), (array.copy(), array)):
        route, moved, staged = explained(dst, src)
        assert route in ("host", "transfer")
        assert (moved, staged) == (480, 0)


def test_wide_rows_go_in_a_pitched_transfer(device):
    rows = dv.empty((100, 1024), "u1", device=device)[:, :512]
    route, moved, staged = explained(np.empty(rows.shape, "u1"), rows)
    if device.backend == "sycl" and is_discrete(device):  # It has no pitched transfers.
        assert (route, moved) == ("staged", rows.nbytes)
    else:
        assert route in ("host", "pitched")
        assert (moved, staged) == (rows.nbytes, 0)


@pytest.mark.parametrize("index", [np.s_[:, 5], np.s_[::-1, 7:9], np.s_[::64, ::64]], ids=str)
def test_thin_slice_does_not_move_its_parent(device, index):
    parent = dv.empty((4096, 4096), "f4", device=device)
    thin = parent[index]
    _, moved, staged = explained(np.empty(thin.shape, "f4"), thin)
    assert thin.nbytes <= moved < parent.nbytes // 16
    assert staged < parent.nbytes // 16


def test_staging_is_bounded(device, other):
    src, dst = (dv.empty((6000, 6000), "f4", device=each) for each in (device, other))
    _, moved, staged = explained(dst, src.T)
    assert moved >= src.nbytes
    assert staged <= 64 * MIB


def test_a_number_with_fields_is_copied_whole():
    # In a new process, so that it is the first uint32 that devferry sees.
    printed = run_python(
        """
        union = np.dtype((np.uint32, {"names": ["low"], "formats": ["u1"], "itemsize": 4}))
        for dtype in (union, np.uint32):
            out = np.zeros(1, dtype)
            dv.copy(out, np.array([0x11223344], "u4").view(dtype))
            print(hex(out.view("u4")[0]))
        """
    )
    assert printed.split() == ["0x11223344"] * 2


def test_rows_between_guard_pages():
    code = """
import ctypes, mmap
page, count = mmap.PAGESIZE, (8 << 20) // mmap.PAGESIZE
rows = np.frombuffer(mmap.mmap(-1, 2 * count * page), "u1").reshape(count, 2, page)
rows[:, 0] = np.arange(page) % 251
for guard in rows[:, 1]:
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), page, 0) == 0
print(np.array_equal(dv.view(rows[:, 0, 1:]).get(), rows[:, 0, 1:]))
"""
    assert run_python(code) == "True"
