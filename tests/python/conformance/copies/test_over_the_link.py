"""Fills, and copies between a device and pinned memory, which have routes of their own."""

import numpy as np
import pytest

import devferry as dv
from support import PADDED, assert_same, noise, ramp, stall

VIEWS = {
    "whole": lambda a: a[...],
    "odd start": lambda a: a.reshape(-1)[3:-2],
    "cropped": lambda a: a[1:, 3:-1],
    "stepped": lambda a: a[::-2, ::3],
    "column": lambda a: a[:, 5],
    "transposed": lambda a: a[:, 2:].T,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", ["u1", "S3", "f4", "c16", "S40", PADDED], ids=str)
def test_a_fill_writes_only_its_elements(queue, dtype, view):
    expected = noise((37, 61), dtype)
    array = dv.to_device(expected, queue=queue)
    for value in (noise((), dtype, seed=1), np.zeros((), dtype)):
        view(array).set(value, queue=queue)
        view(expected)[...] = value
        assert_same(array, expected)


def test_a_fill_takes_the_value_that_earlier_work_leaves(queue):
    value, array = np.zeros(1, "i4"), dv.zeros(500, "i4", device=queue.device)
    seven = dv.to_device(np.array([7], "i4"), device=queue.device)
    stall(queue)
    seven.get(value, queue=queue)
    array.set(value, queue=queue)
    assert_same(array, np.full(500, 7, "i4"))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("queued", [False, True])
def test_strided_pinned_memory_goes_both_ways(queue, queued, view):
    device, expected = queue.device, ramp(300, 70)
    kind = "host" if "host" in device.kinds else "device"
    pinned = dv.to_device(expected, device=device, kind=kind)
    array = dv.empty(view(expected).shape, "i4", device=device)
    dv.copy(array, view(pinned), queue=queue if queued else None)
    dv.copy(view(pinned), array[::-1], queue=queue if queued else None)
    assert_same(array, view(expected))
    view(expected)[...] = view(expected)[::-1].copy()
    assert_same(pinned, expected)


GATE = """DV_KERNEL void gate(int* is_open) {
    for (long spins = 0; *(volatile int*)is_open == 0 && spins < 20000000000; ++spins) {}
}"""


def test_steps_on_the_host_do_not_hold_up_the_caller(queue):
    host, array = ramp(90, 70), dv.empty((70, 90), "i4", device=queue.device)
    negate = dv.jit("def negate(a):\n    a[grid(1), 0] = -a[grid(1), 0]\n")
    negate[1, 70](array)  # Compiles it.
    is_open, gatekeeper = np.zeros(1, "i4"), dv.Queue("cpu")
    dv.Kernel(GATE, "gate", "void(int32*)", language="portable")[1, 1, gatekeeper](is_open)
    opened = gatekeeper.record()
    try:
        queue.wait(opened)
        array.set(host.T, queue=queue)
        negate[1, 70, queue](array)
        out = array[::2].T.get(queue=queue)
        assert not opened.done
    finally:
        is_open[0] = 1
    queue.synchronize()
    host[0] *= -1
    assert_same(out, host[:, ::2])
