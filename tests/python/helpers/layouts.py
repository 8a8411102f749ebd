"""Hypothesis strategies for strided layouts, and NumPy as the oracle for them."""

from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

import devferry as dv
from support import NESTED, PADDED

# One dtype for each way of copying an element: every word size, odd sizes, two words, and records.
dtypes = st.sampled_from(
    [*map(np.dtype, ["u1", "i2", "f4", "i4", "f8", "c16", "S3", "V20", "U2"]), PADDED, NESTED]
)
# Mostly small, with some extents just below and just above the size of a vector tile.
extents = st.sampled_from([2, 3, 1, 4, 5, 2, 3, 7, 8, 9, 17, 33])


@dataclass(frozen=True)
class Layout:
    shape: tuple
    dtype: np.dtype
    strides: tuple
    offset: int
    end: int  # The size of the smallest buffer that holds this layout.

    def on_host(self, raw):
        return np.ndarray(self.shape, self.dtype, raw, self.offset, self.strides)

    def on_device(self, buffer):
        return dv.Array(
            self.shape, self.dtype, buffer=buffer, offset=self.offset, strides=self.strides
        )

    def swapped(self):
        return replace(self, dtype=self.dtype.newbyteorder())


@st.composite
def shapes(draw, most=3000):
    shape = []
    for extent in draw(st.lists(extents, min_size=draw(st.sampled_from([2, 1, 3, 0])), max_size=6)):
        if np.prod(shape) * extent <= most:
            shape.append(extent)
    if shape and draw(st.integers(0, 19)) == 19:
        shape[draw(st.integers(0, len(shape) - 1))] = 0
    return tuple(shape)


def _placed(draw, shape, dtype, strides, unit):
    reaches = [stride * max(extent - 1, 0) for extent, stride in zip(shape, strides, strict=True)]
    offset = unit * draw(st.integers(0, 9)) - sum(min(reach, 0) for reach in reaches)
    end = offset + sum(max(reach, 0) for reach in reaches) + dtype.itemsize
    return Layout(shape, dtype, tuple(strides), offset, end)


@st.composite
def destinations(draw, shape, dtype):
    """No two elements share a byte. Axes come in any order and direction, with any gaps."""
    unit = draw(st.sampled_from([dtype.itemsize, dtype.itemsize, 1]))
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in draw(st.permutations(range(len(shape))))[::-1]:
        step += unit * draw(st.sampled_from([0, 0, 0, 1, 3]))
        strides[axis] = step * draw(st.sampled_from([1, 1, -1]))
        step *= max(shape[axis], 1)
    return _placed(draw, shape, dtype, strides, unit)


@st.composite
def sources(draw, shape, dtype):
    """Like `destinations`, or with any strides at all: zero, or so small that items overlap."""
    if draw(st.booleans()):
        return draw(destinations(shape, dtype))
    unit = draw(st.sampled_from([dtype.itemsize, 1]))
    strides = [unit * draw(st.integers(-40, 40)) for _ in shape]
    return _placed(draw, shape, dtype, strides, unit)


@st.composite
def copies(draw):
    """A destination, and a source that broadcasts to it. Their byte orders may differ."""
    shape, dtype = draw(shapes()), draw(dtypes)
    dst = draw(destinations(shape, dtype))
    if draw(st.integers(0, 3)) == 3:
        kept = shape[draw(st.integers(0, len(shape))) :]
        shape = tuple(draw(st.sampled_from([extent, 1])) for extent in kept)
    src = draw(sources(shape, dtype))
    swaps = draw(st.sampled_from(["", "", "", "", "dst", "src", "dst src"]))
    return dst.swapped() if "dst" in swaps else dst, src.swapped() if "src" in swaps else src


def assign(dst, src):
    """`dst[...] = src`, a field at a time, because NumPy may or may not copy padding."""
    if dst.dtype.names is None:
        dst[...] = src
    for name in dst.dtype.names or ():
        assign(dst[name], src[name])
