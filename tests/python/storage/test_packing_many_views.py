"""How `pack` groups many views. Grouping depends only on addresses, so one device is enough."""

import numpy as np
import pytest

import devferry as dv
from aliased_views import assert_same_sharing
from support import assert_same, ramp


@pytest.mark.parametrize("seed", range(20))
def test_many_interleaved_views_are_grouped_exactly(seed):
    random = np.random.default_rng(seed)
    host = ramp(12, 61, dtype="u2")
    whole = dv.to_device(host, device="cpu")

    def pick(a, row, column, height, width, step, shift):
        shifted = a.reshape(-1)[shift : shift + 11 * 61].reshape(11, 61)
        return shifted[row : row + height : step, column : column + width][:: step * 2 - 3]

    picks = random.integers([0, 0, 2, 1, 1, 0], [6, 61, 9, 4, 3, 61], (24, 6)).tolist()
    views = [pick(whole, *numbers) for numbers in picks]
    copies = dv.pack(views).unpack()
    assert_same_sharing(copies, views)
    elements = [set(pick(host, *numbers).ravel().tolist()) for numbers in picks]
    alone = [
        copied
        for own, copied in zip(elements, copies, strict=True)
        if not any(own & other for other in elements if other is not own)
    ]
    assert 0 < len(alone) < len(copies)
    for copied in alone:
        assert copied.buffer.nbytes == copied.nbytes


@pytest.mark.parametrize(
    ("pattern", "buffers"),
    [("columns", 100_000), ("tiles", 100_000), ("windows", 1), ("columns and whole", 1)],
)
def test_a_hundred_thousand_views(pattern, buffers):
    host = ramp(4, 100_000)

    def views(a):
        if pattern == "tiles":
            return [a[i : i + 2, j : j + 2] for i in (0, 2) for j in range(0, 100_000, 2)]
        if pattern == "windows":
            return [a.reshape(-1)[i : i + 300_001] for i in range(100_000)]
        return [a[:, i] for i in range(100_000)] + [a] * (pattern != "columns")

    packed = dv.pack(views(dv.to_device(host, device="cpu")))
    assert packed.nbytes == host.nbytes
    copies = packed.unpack()
    assert len({id(one.buffer) for one in copies}) == buffers
    for copied, expected in zip(copies[::9973], views(host)[::9973], strict=True):
        assert_same(copied, expected)
