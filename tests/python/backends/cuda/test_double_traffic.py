"""What reaches the driver, by the double's own counts."""

import contextlib
import ctypes

import numpy as np
import pytest

import devferry as dv
from double_process import on_double
from support import assert_same, noise, ramp

MIB = 1 << 20


@contextlib.contextmanager
def expect(cuda, **increases):
    before = {name: cuda.count(name) for name in increases}
    yield
    assert {name: cuda.count(name) - before[name] for name in increases} == increases


def test_pageable_copies_go_through_reused_pinned_staging(cuda):
    host = noise(16 * MIB)
    array = dv.to_device(host, device="cuda:0")
    with expect(
        cuda,
        bytes_pinned_to_device=host.nbytes,
        bytes_device_to_pinned=host.nbytes,
        cuMemcpyAsync=16,  # Pieces of 2 MiB.
        cuMemHostAlloc=0,
    ):
        array.set(host)
        assert_same(array, host)


def test_three_staged_pieces_are_in_flight(cuda):
    host = noise(16 * MIB)
    array = dv.empty(16 * MIB, "u1", device="cuda:0")
    for work in (lambda: array.set(host), array.get):
        cuda.reset_transfers()
        work()
        assert cuda.count("most_transfers_in_flight") == 3


def test_checkpoints_go_through_reused_pinned_staging():
    """With one thread, any overlap of transfers and file I/O is that thread's own."""
    on_double("""
        import tempfile
        os.environ["DEVFERRY_NUM_THREADS"] = "1"
        cuda, folder = RawCuda(), tempfile.TemporaryDirectory()
        path = os.path.join(folder.name, "state")
        host = {"large": noise(24 << 20), "turned": ramp(900, 1000).T}
        host |= {str(i): noise(1000, seed=i) for i in range(50)}
        tree = {name: dv.to_device(value, device="cuda:0") for name, value in host.items()}
        steps = [
            lambda: dv.save(path, tree, durable=False),
            lambda: tree.update(dv.load(path)),
            lambda: dv.open(path)["large"].read_into(tree["large"]),
        ]
        unwanted = ["bytes_pageable_to_device", "bytes_device_to_pageable", "cuMemHostAlloc"]
        unwanted += ["cuStreamCreate", "cuStreamDestroy_v2"]
        for is_warm in (False, True):
            before = list(map(cuda.count, unwanted))
            for step in steps:
                cuda.reset_transfers()
                step()
                assert cuda.count("most_transfers_in_flight") >= 2
            assert not is_warm or list(map(cuda.count, unwanted)) == before
        for name, value in host.items():
            assert_same(tree[name], value)
    """)


def test_pinned_memory_of_any_origin_takes_one_transfer(cuda):
    address = cuda.get("cuMemHostAlloc", 16 * MIB, 1)
    foreign = np.frombuffer((ctypes.c_char * (16 * MIB)).from_address(address), np.uint8)
    foreign[:] = noise(16 * MIB)
    for source in (
        foreign,
        *(dv.to_device(foreign, device=f"cuda:{i}", kind="host") for i in (0, 1)),
    ):
        with expect(cuda, cuMemcpyAsync=1, bytes_pinned_to_device=16 * MIB):
            array = dv.to_device(source, device="cuda:0")
        assert_same(array, foreign)


@pytest.mark.parametrize(
    ("index", "call"),
    [(np.s_[0, :, :512], "cuMemcpy2DAsync_v2"), (np.s_[:, 1:5, :512], "cuMemcpy3DAsync_v2")],
)
def test_wide_rows_take_one_pitched_transfer(cuda, index, call):
    host = ramp(5, 8, 700)
    array = dv.to_device(host, device="cuda:0")
    host[index] *= -1
    with expect(cuda, cuLaunchKernel=0, cuMemcpyAsync=0, **{call: 2}):
        array[index] = host[index].copy()
        assert_same(array[index], host[index])
    assert_same(array, host)


@pytest.mark.parametrize("index", [np.s_[:, 3], np.s_[::2, ::2], np.s_[:, :32]])
def test_narrow_rows_are_packed_before_they_cross_the_bus(cuda, index):
    host = ramp(1000, 64)
    array = dv.to_device(host, device="cuda:0")
    with expect(cuda, cuLaunchKernel=1, cuMemcpyAsync=1, bytes_device_to_pinned=host[index].nbytes):
        assert_same(array[index], host[index])


def test_large_rows_within_a_gpu_take_one_kernel(cuda):
    host = noise((8, 300_000))
    array = dv.to_device(host, device="cuda:0")
    with expect(cuda, cuLaunchKernel=1, cuMemcpyAsync=0):
        part = array[:, 16:].copy()
    assert_same(part, host[:, 16:])


@pytest.mark.parametrize("queue_on", [None, "cuda:0", "cuda:1"])
@pytest.mark.parametrize(
    ("dst_index", "src_index"),
    [(np.s_[:600], np.s_[:600]), (np.s_[:600], np.s_[::-2]), (np.s_[::2, ::-1], np.s_[1::2])],
)
def test_copies_between_gpus_avoid_the_host(cuda, dst_index, src_index, queue_on):
    host, expected = ramp(1200, 1001), np.zeros((1200, 1001), "i4")
    src, dst = dv.to_device(host, device="cuda:0"), dv.to_device(expected, device="cuda:1")
    queue = dv.Queue(queue_on) if queue_on else None
    expected[dst_index] = host[src_index]
    with expect(cuda, bytes_device_to_device=host.nbytes // 2, bytes_device_to_pinned=0):
        dv.copy(dst[dst_index], src[src_index], queue=queue)
        if queue:
            queue.synchronize()
    assert "route: peer" in dv.explain(dst[dst_index], src[src_index])
    assert cuda.count("cuCtxEnablePeerAccess") >= 2
    assert_same(dst, expected)


def test_memory_of_one_gpu_is_not_taken_for_anothers():
    buffer = dv.Buffer(8, device="cuda:1")
    with pytest.raises(ValueError, match="memory of cuda:1, not of cuda:0"):
        dv.Buffer.from_pointer(buffer.ptr, 8, device="cuda:0")


def test_a_signature_that_does_not_fit_the_source_launches_nothing(cuda):
    source = "typedef double real; __global__ void store(real* a, real x) { *a = x; }"
    store = dv.Kernel(source, "store", "void(f8*, f4)", language="cuda")
    message = r"'store' have \(8, 8\) bytes in its source, but \(8, 4\)"
    with expect(cuda, cuLaunchKernel=0), pytest.raises(dv.CompileError, match=message):
        store[1, 1](dv.zeros(1, "f8", device="cuda:0"), 1)


def test_prefetching_reaches_the_driver(cuda):
    buffer = dv.Buffer(4096, device="cuda:0", kind="shared")
    for target, place in [(None, "0"), ("cuda:1", "1"), ("cpu", "host")]:
        with expect(cuda, **{f"bytes_prefetched_to_{place}": 4096}):
            buffer.prefetch(target)


def test_queued_work_and_dlpack_exports_do_not_block(cuda):
    class Stream:
        handle = cuda.new_stream()

        def __cuda_stream__(self):
            return 0, self.handle

    queue = dv.Queue("cuda:0")
    a, b, c = (dv.to_device(ramp(70, 70) * sign, device="cuda:0") for sign in (1, 0, 0))
    with expect(cuda, cuStreamSynchronize=0, cuEventSynchronize=0):
        dv.copy(b, a.T, queue=queue)
        dv.copy(c, b.T, queue=Stream())
        c.__dlpack__(stream=cuda.new_stream())
    assert_same(c, ramp(70, 70))
