"""Seeded random layouts, with NumPy as the oracle. `--hypothesis-profile thorough` draws more."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import devferry as dv
import layouts
from support import assert_same, noise

SPARE = 8  # Bytes past the last element, which must not change.


def upload(raw, device, data):
    """`raw` in any kind of memory on `device`."""
    return dv.Buffer.to_device(raw, device=device, kind=data.draw(st.sampled_from(device.kinds)))


def draw_queue(data, *devices):
    device = data.draw(st.sampled_from([None, *devices]))
    return None if device is None else dv.Queue(device)


def draw_array(data, device):
    """An array in any layout, and an equal NumPy array with the same layout."""
    layout = data.draw(layouts.sources(data.draw(layouts.shapes(300)), data.draw(layouts.dtypes)))
    raw = noise(layout.end + SPARE)
    return layout.on_device(upload(raw, device, data)), layout.on_host(raw)


def assert_same_view(array, host):
    """Checks that the layouts match, ignoring strides and offsets that have no effect."""
    assert (array.shape, array.dtype) == (host.shape, host.dtype)
    if host.size:
        root = host
        while isinstance(root.base, np.ndarray):
            root = root.base
        moving = np.array(host.shape) > 1
        assert array.offset == host.ctypes.data - root.ctypes.data
        assert list(np.array(array.strides)[moving]) == list(np.array(host.strides)[moving])


@given(pair=layouts.copies(), data=st.data())
def test_copy_between_devices(device, other, pair, data):
    dst, src = pair
    dst_raw, src_raw = noise(dst.end + SPARE, seed=1), noise(src.end, seed=2)
    dst_buffer, src_buffer = upload(dst_raw, device, data), upload(src_raw, other, data)
    queue = draw_queue(data, device, other)
    dv.copy(dst.on_device(dst_buffer), src.on_device(src_buffer), queue=queue)
    layouts.assign(dst.on_host(dst_raw), src.on_host(src_raw))
    assert_same(dst_buffer.copy_to_host(), dst_raw)
    assert_same(src_buffer.copy_to_host(), src_raw)


@given(pair=layouts.copies(), data=st.data())
def test_copy_within_one_buffer(place, pair, data):
    dst, src = pair
    raw = noise(max(dst.end, src.end) + SPARE)
    buffer = dv.Buffer.to_device(raw, **place)
    dv.copy(dst.on_device(buffer), src.on_device(buffer), queue=draw_queue(data, place["device"]))
    layouts.assign(dst.on_host(raw), src.on_host(raw.copy()))
    assert_same(buffer.copy_to_host(), raw)


@given(pair=layouts.copies(), data=st.data())
def test_copy_to_and_from_numpy(device, pair, data):
    dst, src = pair
    src_raw, expected = noise(src.end, seed=2), noise(dst.end + SPARE, seed=1)
    downloaded, uploaded = expected.copy(), upload(expected, device, data)
    layouts.assign(dst.on_host(expected), src.on_host(src_raw))
    dv.copy(dst.on_host(downloaded), src.on_device(upload(src_raw, device, data)))
    dv.copy(dst.on_device(uploaded), src.on_host(src_raw))
    assert_same(downloaded, expected)
    assert_same(uploaded.copy_to_host(), expected)


flips = st.tuples(*[st.sampled_from([np.s_[:], np.s_[::-1]])] * 3)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(15, 70), st.integers(15, 70)),
    dtype=st.sampled_from(["u1", "i2", "f4", "f8", "c16"]),
    axes=st.sampled_from([(0, 2, 1), (2, 0, 1)]),
    dst_flip=flips,
    src_flip=flips,
)
def test_transposes_large_enough_for_tiles(device, shape, dtype, axes, dst_flip, src_flip):
    src = noise(shape, dtype)
    dst = noise([shape[axis] + 2 for axis in axes], dtype, seed=1)
    on_device = dv.to_device(dst, device=device), dv.to_device(src, device=device)
    for parent, source in (on_device, (dst, src)):
        parent[1:-1, 1:-1, 1:-1][dst_flip] = source[src_flip].transpose(axes)
    assert_same(on_device[0], dst)


@given(data=st.data())
def test_indexing_and_transposing(device, data):
    array, host = draw_array(data, device)
    for _ in range(2):
        index = data.draw(basic_indices(host.shape, allow_newaxis=True))
        entries = index if isinstance(index, tuple) else (index,)
        # With an ellipsis NumPy gives a 0-d view where it would give a scalar.
        array, host = array[index], host[entries if ... in entries else (*entries, ...)]
        axes = data.draw(st.permutations(range(host.ndim)))
        array, host = array.transpose(axes), host.transpose(axes)
        assert_same_view(array, host)
    assert_same(array, host)


bounds = st.none() | st.integers(-12, 12)


@given(
    st.lists(st.builds(slice, bounds, bounds, bounds.filter(lambda step: step != 0)), min_size=10)
)
def test_slice_bounds_are_clamped(slices):
    host = np.arange(7)
    for each in slices:
        assert_same(dv.view(host)[each], host[each])


@given(data=st.data())
def test_reshape_is_a_view_exactly_where_numpys_is(device, data):
    array, host = draw_array(data, device)
    shape, rest = [], host.size
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, 301) if rest % n == 0])))
        rest //= shape[-1]
    shape.append(-1 if data.draw(st.booleans()) else rest)
    expected = host.reshape(shape)
    if host.size == 0 or np.may_share_memory(expected, host):
        assert_same_view(array.reshape(shape), expected)
    else:
        with pytest.raises(ValueError, match="copy"):
            array.reshape(shape)


@given(pairs=st.lists(layouts.copies(), min_size=1, max_size=2), data=st.data())
def test_pickled_views_are_the_same_views_of_one_buffer(device, pairs, data):
    views = [layout for pair in pairs for layout in pair]
    raw = noise(max(layout.end for layout in views))
    buffer = upload(raw, device, data)
    protocol, frames = data.draw(st.integers(2, 5)), []
    callback = frames.append if protocol == 5 and data.draw(st.booleans()) else None
    stored = pickle.dumps([v.on_device(buffer) for v in views], protocol, buffer_callback=callback)
    loaded = pickle.loads(stored, buffers=frames)
    assert (loaded[0].device, loaded[0].kind) == (device, buffer.kind)
    assert_same(loaded[0].buffer.copy_to_host(), raw)
    for array, layout in zip(loaded, views, strict=True):
        assert array.buffer is loaded[0].buffer
        assert_same_view(array, layout.on_host(raw))
