"""Sets of views of one buffer, and a check that their copies alias in the same way."""

import itertools

import numpy as np
from hypothesis import strategies as st

import devferry as dv
from layouts import dtypes, shapes, sources
from support import assert_same


@st.composite
def layout_sets(draw):
    """A few layouts of any types and strides, which may or may not overlap."""
    return [
        draw(sources(draw(shapes(most=60)), draw(dtypes))) for _ in range(draw(st.integers(1, 4)))
    ]


def bytes_of(array):
    """The position in its buffer of each byte of each element."""
    positions = np.arange(array.dtype.itemsize) + array.offset
    for extent, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
        positions = np.add.outer(np.arange(extent) * stride, positions)
    return positions.ravel()


def assert_same_sharing(copies, originals):
    """Checks that the values are equal, and that copies share the bytes their originals share."""
    for copy, original in zip(copies, originals, strict=True):
        assert isinstance(copy, dv.Array)
        assert_same(copy, original.get())
    for (a, old_a), (b, old_b) in itertools.combinations(zip(copies, originals, strict=True), 2):
        _, in_a, in_b = np.intersect1d(bytes_of(old_a), bytes_of(old_b), return_indices=True)
        if len(in_a):
            assert a.buffer is b.buffer
            assert (bytes_of(a)[in_a] == bytes_of(b)[in_b]).all()
        elif a.buffer is b.buffer:
            assert not len(np.intersect1d(bytes_of(a), bytes_of(b)))
