"""Converting copies over strides, broadcasting, overlap and byte order, with NumPy as the oracle.

On a device each pair of types costs a kernel build, so the everyday run takes a sample of them.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devferry as dv
import layouts
from conversions import PAIRS, TYPES, assert_converted, hard_values, pair_id, some_values, swapped
from support import assert_same, noise

SPARE = 8  # Bytes past the last element, which must not change.

# Has every type, and widens, narrows and keeps the size.
SAMPLE = [
    (np.dtype(dst), np.dtype(src))
    for dst, src in [
        ("bfloat16", "uint8"),
        ("float16", "float32"),
        ("float64", "int16"),
        ("float8_e4m3fn", "int64"),
        ("complex128", "float8_e5m2"),
        ("bool", "complex64"),
        ("uint32", "int32"),
        ("uint64", "float8_e8m0fnu"),
        ("float8_e5m2fnuz", "int8"),
        ("uint16", "float8_e4m3fnuz"),
    ]
]


@st.composite
def converting_copies(draw, pairs, either_order):
    """A destination, and a source of another type that broadcasts to it."""
    dst_type, src_type = (
        swapped(dtype) if either_order and draw(st.booleans()) else dtype
        for dtype in draw(st.sampled_from(pairs))
    )
    shape = draw(layouts.shapes())
    dst = draw(layouts.destinations(shape, dst_type))
    if draw(st.integers(0, 3)) == 3:
        kept = shape[draw(st.integers(0, len(shape))) :]
        shape = tuple(draw(st.sampled_from([extent, 1])) for extent in kept)
    return dst, draw(layouts.sources(shape, src_type))


def check_copy(dst, src, dst_buffer, src_buffer, queue=None):
    """Checks the elements, and that no other byte of the destination's buffer changes."""
    before, source = dst_buffer.copy_to_host(), src.on_host(src_buffer.copy_to_host())
    dv.copy(dst.on_device(dst_buffer), src.on_device(src_buffer), casting="unsafe", queue=queue)
    after = dst_buffer.copy_to_host()
    assert_converted(dst.on_host(after), np.broadcast_to(source, dst.shape))
    raw = f"V{dst.dtype.itemsize}"
    dst.on_host(before).view(raw)[...] = dst.on_host(after).view(raw)
    assert_same(after, before)


def check_apart(dst, src, dst_place, src_place, queue=None):
    dst_buffer = dv.Buffer.to_device(noise(dst.end + SPARE, seed=1), **dst_place)
    check_copy(dst, src, dst_buffer, dv.Buffer.to_device(noise(src.end), **src_place), queue)


def check_overlapping(dst, src, device):
    buffer = dv.Buffer.to_device(noise(max(dst.end, src.end) + SPARE), device=device)
    check_copy(dst, src, buffer, buffer)


def random_layout(random, shape, dtype):
    """Axes in any order and direction, with gaps, at any alignment and in either byte order."""
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in random.permutation(len(shape)):
        step += int(random.choice([0, 0, 0, 1, dtype.itemsize]))
        strides[axis] = step * int(random.choice([1, 1, -1]))
        step *= shape[axis]
    offset = int(random.integers(4)) + sum(
        max(-stride, 0) * (extent - 1) for stride, extent in zip(strides, shape, strict=True)
    )
    dtype = swapped(dtype) if random.integers(3) == 0 else dtype
    return layouts.Layout(shape, dtype, tuple(strides), offset, step + 4)


@pytest.mark.parametrize("src_type", TYPES, ids=str)
def test_every_pair_in_random_layouts_on_the_host(src_type):
    random, cpu = np.random.default_rng(TYPES.index(src_type)), {"device": "cpu"}
    for dst_type in (dtype for dtype in TYPES if dtype != src_type):
        for shape in [(5, 3, 7), (67, 83), (3, 41, 70)]:
            dst, src = (random_layout(random, shape, dtype) for dtype in (dst_type, src_type))
            check_apart(dst, src, cpu, cpu)
            check_overlapping(dst, src, "cpu")
        check_apart(dst, random_layout(random, (41, 1), src_type), cpu, cpu)


@settings(max_examples=5 * settings.default.max_examples)
@given(converting_copies(PAIRS, either_order=True))
def test_any_layout_on_the_host(pair):
    check_apart(*pair, {"device": "cpu"}, {"device": "cpu"})
    check_overlapping(*pair, "cpu")


@settings(max_examples=settings.default.max_examples // 4)
@given(pair=converting_copies(SAMPLE[:2], either_order=False), data=st.data())
def test_any_layout_between_devices(device, other, pair, data):
    places = [
        {"device": each, "kind": data.draw(st.sampled_from(each.kinds))} for each in (device, other)
    ]
    runner = data.draw(st.sampled_from([None, device, other]))
    check_apart(*pair, *places, runner and dv.Queue(runner))


@settings(max_examples=settings.default.max_examples // 4)
@given(pair=converting_copies(SAMPLE[:2], either_order=False))
def test_any_overlap_within_a_device(device, pair):
    check_overlapping(*pair, device)


def test_the_same_bytes_as_another_type(device):
    """The two sides have the same address and strides, yet there is work to do."""
    array = dv.to_device(np.arange(100, dtype="i4"), device=device)
    dv.copy(array.view("u4")[::-1], array[::-1], casting="unsafe")
    dv.copy(array.view("f4"), array, casting="unsafe")
    assert_same(array.view("f4"), np.arange(100, dtype="f4"))


def check_on_device(pair, device, transposed):
    dst_type, src_type = pair
    source = some_values((70, 131), src_type) if transposed else hard_values(src_type)
    result = dv.to_device(source, dtype=src_type, device=device).T.astype(dst_type, order="C")
    assert_converted(result, source.T, dst_type)


@pytest.mark.parametrize("share", range(len(SAMPLE)))
def test_pairs_through_the_copy_kernels(device, share, _cuda_double):
    """A real GPU gets every pair."""
    pairs = PAIRS if dv._core.is_gpu(device) and not _cuda_double else SAMPLE
    for position in range(share, len(pairs), len(SAMPLE)):
        check_on_device(pairs[position], device, transposed=position % 3 == 0)


def test_either_byte_order_on_a_device(device):
    check_on_device((np.dtype(">c8"), np.dtype(">i2")), device, transposed=False)
    check_on_device((np.dtype(">f2"), np.dtype(">c16")), device, transposed=True)


@pytest.mark.slow
@pytest.mark.parametrize("src_type", TYPES, ids=str)
def test_every_pair_on_a_device(device, src_type):
    random, place = np.random.default_rng(TYPES.index(src_type)), {"device": device}
    for dst_type in (dtype for dtype in TYPES if dtype != src_type):
        check_on_device((dst_type, src_type), device, transposed=False)
        dst, src = (random_layout(random, (3, 41, 70), dtype) for dtype in (dst_type, src_type))
        check_apart(dst, src, place, place)


@pytest.mark.parametrize("pair", SAMPLE[:3], ids=pair_id)
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1), (1, 0, 2)], ids=str)
def test_large_enough_for_threads_and_streaming_stores(pair, axes):
    dst_type, src_type = pair
    source = some_values((1777, 2543, 3), src_type).transpose(axes)
    result = np.empty(source.size + 1, dst_type)[1:].reshape(source.shape)
    dv.copy(result, source, casting="unsafe")
    assert_converted(result, source)
    method = dv.explain(result, source, casting="unsafe")
    assert "streaming stores" in method or "portable" in method
