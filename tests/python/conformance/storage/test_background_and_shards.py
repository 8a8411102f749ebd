"""Snapshots and shards of every device's memory. The ranks are threads."""

import threading

import numpy as np
import pytest

import devferry as dv
from processes import PATIENCE
from support import VIEWS, assert_placed, assert_same, noise, ramp, stall
from thread_ranks import cut, save_trees


@pytest.mark.parametrize("rows", [5, 3000], ids=["small", "large"])
def test_arrays_are_free_to_change_once_save_async_returns(rows, place, queue, tmp_path):
    for seed in range(2):  # The second snapshot reuses the memory of the first.
        values, go = noise((rows, 500), "i4", seed), threading.Event()
        array = dv.zeros(values.shape, "i4", **place)
        source = dv.to_device(values, **place)
        stall(queue)
        dv.copy(array, source, queue=queue)
        tree = {"a": array, "column": source[:, 3], "host": ramp(3)}
        future = dv.save_async(tmp_path / "a", tree, progress=lambda *_, go=go: go.wait(PATIENCE))
        array.fill(0)
        source.fill(0)
        go.set()
        future.result()
        loaded = dv.load(tmp_path / "a")
        assert_placed(loaded["a"], array.device, array.kind)
        assert_same(loaded["a"], values)
        assert_same(loaded["column"], values[:, 3])


@pytest.mark.parametrize("view", ["whole", "reversed", "permuted"])
def test_shards_are_saved_from_a_device_and_read_into_it(view, place, tmp_path):
    whole = VIEWS[view](ramp(4, 5, 6))
    array = VIEWS[view](dv.to_device(ramp(4, 5, 6), **place))
    save_trees(tmp_path, [{"w": cut(array, rank, 3), "replica": array} for rank in range(3)])
    loaded = dv.load(tmp_path)
    assert_placed(loaded["w"], array.device, array.kind)
    assert_same(loaded["w"], whole)

    target, expected = dv.zeros(whole.shape, "f8", **place), np.zeros(whole.shape)
    dv.load_into(tmp_path, {"w": cut(target, 1, 2, axis=1)}, casting="safe", strict=False)
    cut(expected, 1, 2, axis=1).local[...] = cut(whole, 1, 2, axis=1).local
    assert_same(target, expected)
