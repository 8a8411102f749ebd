"""Copies within a device that are large enough for the tuned kernels."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import devferry as dv
from kernel_layouts import LAYOUTS, copy_layout
from layouts import Layout
from support import assert_same, is_discrete, noise


def uses_kernels(device):
    return device.backend == "cuda" or is_discrete(device)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_kind_of_kernel(device, name):
    explanation = copy_layout(name, device)
    if uses_kernels(device):
        assert LAYOUTS[name][-1] in explanation


def test_more_axes_than_a_kernel_takes(device):
    """Broadcasting prevents the axes from merging, and keeps the source small."""
    host = noise((2, 1) * 12 + (2,))
    dst = dv.empty((2,) * 25, "u1", device=device)
    dv.copy(dst, dv.to_device(host, device=device))
    assert np.array_equal(dst.get().reshape(-1), np.broadcast_to(host, dst.shape).reshape(-1))


class Images(NamedTuple):
    """How a batch of images is stored. N is the image, H the row, W the column, C the channel."""

    dtype: str
    channels: int
    dst_order: str
    src_order: str
    src_reversed: str = ""


# These need the same kernels as `kernel_layouts.REALIGNED`, so they build no more.
IMAGES = [
    Images("u1", 1, "NHWC", "NHWC"),
    Images("u1", 3, "NHWC", "NHWC", "C"),
    Images("f4", 3, "NHWC", "NHWC", "W"),
    Images("u1", 3, "NCHW", "NHWC"),
    Images("u1", 3, "NHWC", "NCHW"),
    Images("u1", 1, "NHWC", "NWHC"),
    Images("i2", 1, "NHWC", "NWHC"),
    Images("u1", 3, "NHWC", "NWHC", "H"),
    Images("f4", 3, "NHWC", "NWHC"),
]


def draw_layout(draw, extents, dtype, order, reversed_axes, first_item):
    """Rows are contiguous. The axes outside them have any gaps and directions."""
    outer = order[:-2] if order.endswith("C") else order[:-1]
    strides, step = {}, dtype.itemsize
    for axis in order[::-1]:
        if axis in outer:
            step += dtype.itemsize * draw(st.integers(0, 17))
        backwards = axis in reversed_axes or (axis in outer and draw(st.booleans()))
        strides[axis] = -step if backwards else step
        step *= extents[axis]
    reaches = [strides[axis] * (extents[axis] - 1) for axis in order]
    start = first_item * dtype.itemsize
    return Layout(
        tuple(extents[axis] for axis in "NHWC"),
        dtype,
        tuple(strides[axis] for axis in "NHWC"),
        start - sum(min(reach, 0) for reach in reaches),
        start + sum(map(abs, reaches)) + dtype.itemsize,
    )


@st.composite
def realigned_copies(draw):
    """Copies of at least 64 KiB. One side starts at an odd item, which rules out wider words."""
    images = draw(st.sampled_from(IMAGES))
    dtype = np.dtype(images.dtype)
    pixel = images.channels * dtype.itemsize
    if images.src_order == "NWHC":
        height, width = (draw(st.integers(100, 100 + 300 // pixel)) for _ in "HW")
    else:
        height, width = draw(st.integers(2, 40)), draw(st.integers(48, 1100))
    count = 65536 // (height * width * pixel) + 1
    extents = {"N": count, "H": height, "W": width, "C": images.channels}
    odd, any_item = 2 * draw(st.integers(0, 7)) + 1, draw(st.integers(0, 15))
    dst_start, src_start = draw(st.permutations([odd, any_item]))
    return (
        draw_layout(draw, extents, dtype, images.dst_order, "", dst_start),
        draw_layout(draw, extents, dtype, images.src_order, images.src_reversed, src_start),
    )


@given(pair=realigned_copies())
def test_realigning_kernels(device, pair):
    """The source's buffer ends with its last item, so that Oclgrind reports any load past it."""
    to, source = pair
    dst_raw, src_raw = noise(to.end + 32, seed=1), noise(source.end, seed=2)
    dst_buffer = dv.Buffer.to_device(dst_raw, device=device)
    dst = to.on_device(dst_buffer)
    src = source.on_device(dv.Buffer.to_device(src_raw, device=device))
    dv.copy(dst, src)
    to.on_host(dst_raw)[...] = source.on_host(src_raw)
    assert_same(dst_buffer.copy_to_host(), dst_raw)
    explanation = dv.explain(dst, src)
    if "route: kernel" in explanation:
        assert "realigned to 16-byte words" in explanation
