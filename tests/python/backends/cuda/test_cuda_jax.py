"""Programs that mix devferry with JAX, and never synchronize. They need a real GPU.

JAX does not expose its streams, so a long computation holds them back.
"""

import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from cuda_peers import GPU, SHAPE, fresh_values, require, warmed_up
from support import assert_placed, assert_same, ramp, stall

# Nine trillion operations, which take even a fast GPU over 0.1 seconds in full precision.
SIDE, PRODUCTS = 4096, 64


class Jax:
    is_warm = True

    def __init__(self):
        self.jax, self.numpy = require("jax"), require("jax").numpy
        self.device = self.jax.devices("cuda")[0]
        self._matrix = self.upload(np.full((SIDE, SIDE), 1 / SIDE, "f4"))
        self._add_one = self.jax.jit(self._add_one_slowly)

    def _add_one_slowly(self, array, matrix):
        # The matrix equals its own square. The loop is unrolled, because XLA may run a loop's
        # condition on the host, and then the call would block.
        for _ in range(PRODUCTS):
            matrix = self.numpy.matmul(matrix, matrix, precision="highest")
        return array + self.numpy.round(matrix.sum() / SIDE).astype(array.dtype)

    def add_one_late(self, array):
        """Returns at once. `array` is read, and the result is written, only at the very end."""
        result = self._add_one(array, self._matrix)
        self.assert_pending(result)
        return result

    def assert_pending(self, array):
        assert not (self.is_warm and array.is_ready()), "the long computation has already finished"

    def upload(self, host):
        return self.jax.device_put(host, self.device).block_until_ready()

    def synchronize(self):
        self.jax.block_until_ready(self.jax.live_arrays())


@pytest.fixture(scope="module")
def peer():
    return Jax()


@pytest.fixture
def queue():
    queue = dv.Queue(GPU)
    yield queue
    queue.synchronize()


def test_arrays_import_and_export(peer):
    theirs = peer.upload(ramp(4, 6))
    ours = dv.view(theirs)
    assert_placed(ours, dv.Device(GPU), "device")
    assert (ours.buffer.ptr, ours.buffer.readonly) == (theirs.unsafe_buffer_pointer(), True)
    assert_same(ours.T[1:], ramp(4, 6).T[1:])
    ours = ours.copy()
    back = peer.numpy.from_dlpack(ours)
    assert back.unsafe_buffer_pointer() == ours.buffer.ptr
    assert_same(np.asarray(back), ramp(4, 6))


def test_bfloat16_keeps_its_type(peer):
    values = ramp(6, dtype=ml_dtypes.bfloat16)
    ours = dv.to_device(peer.upload(values), device=GPU)
    assert_same(ours, values)
    assert_same(np.asarray(peer.numpy.from_dlpack(ours)), values)


@warmed_up
def test_an_import_waits_for_their_result(peer):
    values = fresh_values()
    assert_same(dv.view(peer.add_one_late(peer.upload(values))).get(), values + 1)


@warmed_up
def test_a_save_waits_for_their_result(peer, tmp_path):
    values, path = fresh_values(), tmp_path / "state.safetensors"
    dv.save(path, {"weights": peer.add_one_late(peer.upload(values))}, durable=False)
    assert_same(dv.load(path, device="cpu")["weights"], values + 1)


@warmed_up
def test_a_queued_copy_returns_before_their_result_is_ready(peer, queue):
    values, dst = fresh_values(), dv.zeros(SHAPE, "i4", device=GPU)
    result = peer.add_one_late(peer.upload(values))
    dv.copy(dst.T, result, queue=queue)
    was_ready = result.is_ready()
    assert_same(dst, values.T + 1)
    assert not (peer.is_warm and was_ready), "the copy waited on the host"


@warmed_up
def test_an_export_waits_for_our_queued_write(peer, queue):
    values = fresh_values()
    ours, src = dv.zeros(SHAPE, "i4", device=GPU), dv.to_device(values, device=GPU)
    stall(queue)
    dv.copy(ours, src, queue=queue)
    assert_same(np.asarray(peer.numpy.from_dlpack(ours) + 1), values + 1)


@pytest.mark.parametrize("is_queued", [False, True], ids=["blocking", "queued"])
@warmed_up
def test_our_write_waits_for_their_read(peer, is_queued, queue):
    """JAX reads on another stream than the one that it named in the exchange."""
    values = fresh_values()
    ours = dv.to_device(values, device=GPU)
    result = peer.add_one_late(peer.numpy.from_dlpack(ours))
    ours.set(-1, queue=queue if is_queued else None)
    assert_same(np.asarray(result), values + 1)


@warmed_up
def test_a_block_that_they_still_read_is_not_reused(peer):
    values = fresh_values()
    result = peer.add_one_late(peer.numpy.from_dlpack(dv.to_device(values, device=GPU)))
    for successor in [dv.empty(SHAPE, "i4", device=GPU) for _ in range(4)]:
        successor.fill(-1)
    assert_same(np.asarray(result), values + 1)


@warmed_up
def test_their_allocator_does_not_reuse_what_we_still_read(peer, queue):
    values, dst = fresh_values(), dv.zeros(SHAPE, "i4", device=GPU)
    theirs, other = peer.upload(values), peer.upload(-values)
    stall(queue)
    dv.copy(dst, theirs, queue=queue)
    theirs.delete()
    successors = [other + 1 for _ in range(4)]
    assert_same(dst, values)
    assert_same(np.asarray(successors[-1]), 1 - values)
