"""Records of any structure come back from a checkpoint. NumPy is the oracle."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import devferry as dv
from support import noise

SIMPLE = ["?", "u1", "<i2", ">i2", ">f8", "<c8", ">c16", "S3", ">U2", "V5", ">M8[25us]", "m8"]
NAMES = st.text(st.characters(exclude_categories=()) | st.sampled_from("'\"\\ :,}"), max_size=3)
SHAPES = st.lists(st.integers(0, 3), min_size=1, max_size=2).map(tuple)


@st.composite
def records(draw, members):
    """Fields lie anywhere, so they may be out of order, leave gaps or overlap."""
    formats = draw(st.lists(members, max_size=4))
    count = len(formats)
    keys = draw(st.lists(NAMES, min_size=2 * count, max_size=2 * count, unique=True))
    offsets = [draw(st.integers(0, 20)) for _ in formats]
    ends = [offset + one.itemsize for offset, one in zip(offsets, formats, strict=True)]
    return np.dtype(
        {
            "names": keys[:count],
            "titles": [key if draw(st.booleans()) else None for key in keys[count:]],
            "formats": formats,
            "offsets": offsets,
            "itemsize": max(ends, default=1) + draw(st.integers(0, 2)),
        }
    )


def subarrays(members):
    """An empty one is native: it has no part that could store a byte order, so `save` refuses."""
    blocks = st.tuples(members.filter(lambda dtype: dtype.itemsize > 0), SHAPES).map(np.dtype)
    return blocks.map(lambda dtype: dtype if dtype.itemsize > 0 else dtype.newbyteorder("="))


MEMBERS = st.recursive(
    st.sampled_from(SIMPLE).map(np.dtype),
    lambda members: records(members) | subarrays(members),
    max_leaves=6,
)


@given(records(MEMBERS))
def test_any_record_comes_back(tmp_path_factory, dtype):
    assume(dtype.itemsize > 0)
    path = tmp_path_factory.getbasetemp() / "record.safetensors"
    host = noise(2, dtype)
    dv.save(path, host, durable=False)
    loaded = dv.load(path)
    assert loaded.dtype == dtype
    assert loaded.dtype.fields == dtype.fields
    assert loaded.buffer.tobytes() == host.tobytes()


def nested(dtype, depth, name="n"):
    for _ in range(depth):
        dtype = np.dtype([(name, dtype)])
    return dtype


@pytest.mark.parametrize(
    "dtype",
    [
        nested(np.dtype([(f"f{i}", "f4") for i in range(20_000)]), 20),
        nested(np.dtype([("block", "u1,u1", (50_000,))]), 100),
        nested(np.dtype("u1"), 150, "n" * 500),
        np.dtype([("none", [("huge", [("c", "S1")], (2_000_000_000,))], (0,)), ("z", "u1")]),
    ],
    ids=["wide", "many parts", "long names", "billions of parts in an empty field"],
)
def test_the_cost_of_a_record_does_not_multiply_with_its_nesting(tmp_path, dtype):
    dv.save(tmp_path / "record", np.zeros(1, dtype), durable=False)
    assert dv.load(tmp_path / "record").dtype == dtype
