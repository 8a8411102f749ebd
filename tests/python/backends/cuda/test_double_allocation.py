"""Freed blocks are kept for reuse, within a cap, and a free holds up no other thread."""

import threading
import time

import pytest

import devferry as dv
from double_process import on_double
from raw_library import GPU, Stream
from support import assert_same, ramp

DRIVER_CALLS = ("cuMemAlloc_v2", "cuMemHostAlloc", "cuMemFree_v2", "cuMemFreeHost")


def test_a_loop_stops_calling_the_driver(cuda):
    checked = dv.jit(boundscheck=True)("def double(a):\n    a[grid(1)] *= 2\n")

    def step():
        for kind in ("device", "host"):
            array = dv.to_device(ramp(50, 50), device=GPU, kind=kind)
            dv.copy(array, array.T)  # Through a temporary.
            assert_same(array, ramp(50, 50).T)
        checked[1, 8](ramp(8))  # With a stand-in, and a record for faults.
        return [cuda.count(name) for name in DRIVER_CALLS]

    dv.Device(GPU).trim()
    assert step() == step() == step()


@pytest.mark.parametrize("kind", ["device", "host"])
def test_a_loop_that_exports_stops_calling_the_driver(cuda, kind):
    def steps():
        for _ in range(10):
            dv.empty(999, "u1", device=GPU, kind=kind).__dlpack__(stream=1)
        return [cuda.count(name) for name in DRIVER_CALLS]

    dv.Device(GPU).trim()
    with cuda.failing("cuEventQuery", 600):  # The GPU never seems to catch up.
        assert steps() == steps()


def test_a_pools_limit_leaves_the_cache_alone(cuda):
    pool = dv.Pool(GPU, limit=1 << 20)
    dv.Device(GPU).trim()
    dv.Buffer(64, device=GPU)
    pool(1 << 20)
    before = cuda.count("cuMemFree_v2")
    kept = pool(1 << 19)
    with pytest.raises(dv.OutOfMemoryError):
        pool(2 * kept.nbytes)
    assert cuda.count("cuMemFree_v2") == before + 1


@pytest.mark.parametrize(("setting", "kept"), [("3145728", 3), ("0", 0), ("", 8)])
def test_the_cache_has_a_cap(setting, kept):
    on_double(f"""
        os.environ["DEVFERRY_CUDA_CACHE_BYTES"] = "{setting}"
        for kind in ("device", "host"):
            blocks = [dv.Buffer(1 << 20, device="cuda:0", kind=kind) for _ in range(8)]
            del blocks
            assert RawCuda().count("live_allocations") == {kept}
            dv.Device("cuda:0").trim()
            assert RawCuda().count("live_allocations") == 0
    """)


@pytest.mark.parametrize("setting", ["1GB", "-1", "1e9"])
def test_a_bad_cap_is_reported(setting):
    message = on_double(f"""
        os.environ["DEVFERRY_CUDA_CACHE_BYTES"] = "{setting}"
        print(cause(dv.DeviceError, lambda: dv.zeros(3)))
    """)
    assert f"DEVFERRY_CUDA_CACHE_BYTES must be a whole number of bytes, not '{setting}'" in message


@pytest.mark.parametrize(
    "work",
    [
        "dv.Buffer(15 << 20, device='cuda:0')",
        "dv.Buffer(15 << 20, allocator=dv.Pool('cuda:0'))",
        "[dv.Buffer((8 << 20) + more, device='cuda:0') for more in (-(1 << 19), 1)]",
        "dv.empty((7 << 20, 2), 'u1', device='cuda:0')[:, 0].set(noise(7 << 20))",
    ],
)
def test_exhaustion_empties_the_cache(work):
    code = f"""
        os.environ["DEVFERRY_CUDA_CACHE_BYTES"] = str(1 << 30)
        dv.Buffer(2 << 20, device="cuda:0")
        {work}
    """
    on_double(code, MEMORY=16 << 20)


@pytest.mark.parametrize("queue", ["None", "dv.Queue('cuda:0')"])
def test_a_full_gpu_takes_a_strided_pinned_operand_without_scratch(queue):
    code = f"""
        host = noise((1 << 10, 5 << 8), "c16")
        pinned = dv.to_device(host, device="cuda:0", kind="host")
        array = dv.empty(host.shape, "c16", device="cuda:0")
        dv.copy(array, pinned[::-1, ::-1], queue={queue})
        assert_same(array, host[::-1, ::-1])
    """
    on_double(code, MEMORY=32 << 20)


@pytest.mark.parametrize("pooled", [False, True])
def test_a_trim_frees_the_operands_of_ended_work(cuda, pooled):
    owner = dv.Pool(GPU) if pooled else dv.Device(GPU)
    stream = Stream(cuda.new_stream())
    dv.Device(GPU).trim()
    before = cuda.count("live_allocations")
    dv.empty(999, "u1", device=GPU, allocator=owner if pooled else None).set(0, queue=stream)
    cuda.cuStreamSynchronize(stream.handle)
    owner.trim()
    assert cuda.count("live_allocations") == before


@pytest.mark.parametrize("how", ["managed", "above the cap", "pool", "trim"])
def test_other_threads_run_during_a_free(cuda, how):
    held = {
        "managed": lambda: dv.Buffer(64, device=GPU, kind="shared"),
        "above the cap": lambda: dv.Buffer(1 << 30, device=GPU),
        "pool": lambda: dv.Pool(GPU)(64),
        "trim": lambda: dv.Buffer(64, device=GPU),
    }[how]
    held, before = [held()], cuda.count("blocked_calls")
    thread = threading.Thread(target=lambda: (held.clear(), dv.Device(GPU).trim()))
    # If the free held the GIL, this thread could not lift the block, and the double would object.
    with cuda.blocked("cuMemFree_v2"):
        thread.start()
        while cuda.count("blocked_calls") == before and thread.is_alive():
            time.sleep(0.001)
        assert thread.is_alive()
    thread.join()
