"""How few launches, transfers and waits a plan takes, by the double's counts."""

import contextlib

import numpy as np
import pytest

import devferry as dv
from raw_library import GPU
from support import assert_same, ramp, run_python

ROWS = 100


@contextlib.contextmanager
def expect(count, **increases):
    before = {name: count(name) for name in increases}
    yield
    assert {name: count(name) - before[name] for name in increases} == increases


def rows(**place):
    """Separate allocations, of which the plan uses every other element."""
    values = ramp(ROWS, 64)
    return [dv.to_device(row, **place)[::2] for row in values], values[:, ::2]


def blanks(dtype="i4", **place):
    return [dv.zeros(32, dtype, **place) for _ in range(ROWS)]


def assert_rows(arrays, expected):
    assert_same(np.stack([each.get() for each in arrays]), expected)


@pytest.mark.parametrize(
    ("to", "of"), [("device", "device"), ("device", "host"), ("host", "device")]
)
def test_a_queued_run_is_one_launch_and_leaves_the_host_free(cuda, to, of):
    (sources, expected), copies = rows(device=GPU, kind=of), blanks(device=GPU, kind=to)
    plan, queue = dv.plan(zip(copies, sources, strict=True)), dv.Queue(GPU)
    with expect(cuda.count_here, cuLaunchKernel=1, cuMemcpyAsync=0, host_waits=0):
        plan.run(queue=queue)
    assert_rows(copies, expected)


@pytest.mark.parametrize(
    ("to", "of", "gpus"), [(GPU, "cpu", 1), ("cpu", GPU, 1), ("cuda:1", GPU, 2)]
)
def test_each_gpu_of_a_link_takes_one_launch_and_one_transfer(cuda, to, of, gpus):
    (sources, expected), copies = rows(device=of), blanks(device=to)
    plan = dv.plan(zip(copies, sources, strict=True))
    with expect(cuda.count, cuLaunchKernel=gpus, cuMemcpyAsync=gpus):
        plan.run()
    assert_rows(copies, expected)


@pytest.mark.parametrize(("to", "of"), [("i2", "i4"), ("i8", "i4")])
@pytest.mark.parametrize("way", ["pinned_to_device", "device_to_pinned"])
def test_the_narrower_type_crosses_the_link(cuda, to, of, way):
    ends = [GPU, "cpu"] if way == "pinned_to_device" else ["cpu", GPU]
    (sources, expected), copies = rows(device=ends[1]), blanks(to, device=ends[0])
    plan = dv.plan(zip(copies, sources, strict=True), casting="unsafe")
    narrower = min(np.dtype(to).itemsize, np.dtype(of).itemsize)
    with expect(cuda.count, **{f"bytes_{way}": expected.size * narrower}):
        plan.run()
    assert_rows(copies, expected.astype(to))


def test_large_copies_share_one_wait(cuda):
    sources = [dv.to_device(ramp(1 << 19) + i, device=GPU) for i in range(3)]
    copies = [dv.zeros(1 << 19, "i4", device=GPU) for _ in sources]
    plan = dv.plan(zip(copies, sources, strict=True))
    with expect(cuda.count, cuMemcpyAsync=3, cuStreamSynchronize=1):
        plan.run()
    assert_rows(copies, ramp(1 << 19) + ramp(3, 1))


def test_memory_that_is_unpinned_after_planning_is_not_given_to_a_kernel(cuda):
    host, copies = ramp(ROWS, 32), blanks(device=GPU)
    cuda.cuMemHostRegister_v2(host, host.nbytes, 0)
    plan = dv.plan(zip(copies, host, strict=True))
    with expect(cuda.count, cuLaunchKernel=1, cuMemcpyAsync=0):
        plan.run()
    cuda.cuMemHostUnregister(host)
    host += 1
    with expect(cuda.count, cuLaunchKernel=0):
        plan.run()
    assert_rows(copies, host)


def test_a_full_gpu_still_converts_and_runs_plans():
    code = """
array = dv.zeros((100, 1 << 15), "f4", device="cuda:0")
values = (np.arange(array.size) % 251).astype("u1").reshape(array.shape)
wide, back = values.astype("f4") + 1, np.zeros(array.shape, "f4")
up = dv.plan((array[i], wide[i]) for i in range(100))
down = dv.plan((back[i], array[i]) for i in range(100))
held = []
try:
    while True:
        held.append(dv.Buffer(1 << 18, device="cuda:0"))
except MemoryError:
    pass
array.set(values)
narrow = np.zeros(array.shape, "u1")
dv.copy(narrow, array, casting="unsafe")
up.run()
down.run()
print(np.array_equal(narrow, values), np.array_equal(back, wide))
"""
    assert run_python(code, env={"CUDA_DOUBLE_MEMORY": str(24 << 20)}) == "True True"
