"""The caching allocator."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import devferry as dv
from support import assert_placed, assert_same, has_address, ramp, stall

MIB = 1 << 20


def test_blocks_are_counted_reused_and_trimmed(place):
    pool = dv.Pool(**place)
    assert (pool.active_bytes, pool.held_bytes) == (0, 0)
    buffer = pool(1000)
    block, address = pool.active_bytes, buffer.ptr
    assert_placed(buffer, **place)
    assert buffer.nbytes == 1000 <= block
    del buffer
    assert (pool.active_bytes, pool.held_bytes) == (0, block)
    buffer = pool(1000)
    assert (pool.active_bytes, pool.held_bytes, buffer.ptr) == (block, 0, address)
    del buffer
    pool.trim()
    assert (pool.active_bytes, pool.held_bytes) == (0, 0)


def test_a_view_keeps_its_block_active(device):
    pool = dv.Pool(device)
    tail = dv.to_device(ramp(100), allocator=pool)[90:]
    dv.zeros(100, "i4", allocator=pool)
    pool.trim()
    assert pool.active_bytes >= 400
    assert_same(tail, ramp(100)[90:])


def test_limit_is_enforced(device):
    pool = dv.Pool(device, limit=MIB)
    kept = pool(MIB)
    with pytest.raises(dv.OutOfMemoryError, match=str(MIB)):
        pool(1)
    assert pool.active_bytes == kept.nbytes


def test_exhaustion_trims_and_retries(device):
    pool = dv.Pool(device, limit=MIB)
    pool(MIB // 2)
    assert pool.held_bytes > 0
    assert pool(MIB - 1).nbytes == MIB - 1
    assert pool.active_bytes + pool.held_bytes <= MIB


def test_exhaustion_waits_for_blocks_with_pending_work(device, queue):
    pool = dv.Pool(device, limit=MIB)
    stall(queue)
    pool(MIB).copy_from_host(b"late", queue=queue)
    assert pool(MIB).nbytes == MIB


def test_block_is_not_reused_while_work_on_it_is_pending(device, queue):
    pool = dv.Pool(device)
    stall(queue)
    pool(4096).copy_from_host(b"\xff" * 4096, queue=queue)
    fresh = dv.zeros(4096, "u1", allocator=pool)
    queue.synchronize()
    assert_same(fresh, np.zeros(4096, "u1"))


def test_zeros_clears_a_reused_block(place):
    pool = dv.Pool(**place)
    pool(4096).fill(0xFF)
    assert pool.held_bytes > 0
    zeros = dv.zeros(4096, "u1", allocator=pool)
    assert pool.held_bytes == 0
    assert_same(zeros, np.zeros(4096, "u1"))


def test_buffers_outlive_their_pool(place):
    array = dv.to_device(ramp(100), allocator=dv.Pool(**place))
    assert_same(array, ramp(100))


def test_zero_bytes_take_no_block(device):
    pool = dv.Pool(device, limit=0)
    assert pool(0).nbytes == 0
    assert pool.active_bytes == 0


def test_alignment_is_honoured(place):
    buffer = dv.Buffer(100, alignment=1 << 14, allocator=dv.Pool(**place))
    assert (buffer.nbytes, buffer.alignment) == (100, 1 << 14)
    if has_address(**place):
        assert buffer.ptr % (1 << 14) == 0


def test_threads_never_share_a_block(device):
    pool = dv.Pool(device)

    def churn(value):
        for _ in range(20):
            buffer = pool(512)
            buffer.fill(value)
            assert buffer.tobytes() == bytes([value]) * 512

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert pool.active_bytes == 0
