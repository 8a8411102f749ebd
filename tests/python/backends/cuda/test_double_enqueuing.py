"""A call with a queue leaves the waiting to the GPU or to the feeder, by the double's counts."""

import contextlib
import threading

import numpy as np
import pytest

import devferry as dv
from raw_library import GPU, InterfaceOnly, Stream, Tensor, TensorWithInterface, borrow, filled
from support import PADDED, assert_same, late_event, noise, ramp

MIB = 1 << 20


@contextlib.contextmanager
def expect_here(cuda, **increases):
    """This thread waits for nothing, and makes just these calls of the entry points named."""
    increases["host_waits"] = 0
    before = {name: cuda.count_here(name) for name in increases}
    yield
    assert {name: cuda.count_here(name) - before[name] for name in increases} == increases


@pytest.fixture(params=["own", "foreign"])
def any_queue(request, cuda):
    dv.Device(GPU).trim()  # A full cache would free a block now and then, which counts as a wait.
    return dv.Queue(GPU) if request.param == "own" else Stream(cuda.new_stream())


def test_a_fill_with_one_byte_is_one_memset(cuda, any_queue):
    array = dv.empty(64 * MIB, "f4", device=GPU)
    with expect_here(cuda, cuMemsetD8Async=1, cuMemcpyAsync=0, cuLaunchKernel=0):
        array.set(0, queue=any_queue)
    assert not array[::4099].get().any()


@pytest.mark.parametrize("index", [np.s_[:], np.s_[1:, 3:], np.s_[::-2, ::3]], ids=str)
@pytest.mark.parametrize(("dtype", "value"), [("f4", 1.5), ("c16", 2 - 1j), ("S3", b"abc")])
def test_any_other_fill_is_one_kernel(cuda, any_queue, dtype, value, index):
    expected = noise((90, 70), dtype)
    array = dv.to_device(expected, device=GPU)
    with expect_here(cuda, cuMemsetD8Async=0, cuMemcpyAsync=0, cuLaunchKernel=1):
        array[index].set(value, queue=any_queue)
    expected[index] = value
    assert_same(array, expected)


@pytest.mark.parametrize(("index", "value"), [(np.s_[:], 0), (np.s_[::-2, 1::3], 1.5)])
def test_a_fill_of_pinned_memory_leaves_the_host_free(cuda, any_queue, index, value):
    expected = noise((90, 70), "f4")
    array = dv.to_device(expected, device=GPU, kind="host")
    with expect_here(cuda, cuMemsetD8Async=value == 0, cuLaunchKernel=value != 0):
        array[index].set(value, queue=any_queue)
    expected[index] = value
    assert_same(array, expected)


@pytest.mark.parametrize("source", [ramp(70), ramp(90, 1), noise((), PADDED)], ids=np.shape)
def test_a_small_source_is_repeated_on_the_gpu(cuda, any_queue, source):
    array = dv.zeros((90, 70), source.dtype, device=GPU)
    with expect_here(cuda):
        array.set(source, queue=any_queue)
    assert_same(array, np.broadcast_to(source, (90, 70)))


PINNED_VIEWS = {
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, ::-1],
    "wide rows, transposed": lambda a: a[:, 3:290].T,
    "stepped": lambda a: a[:, ::2],
    "column": lambda a: a[:, 5],
}


@pytest.mark.parametrize("name", PINNED_VIEWS)
@pytest.mark.parametrize("pinned_by", ["devferry", "another library"])
def test_a_strided_pinned_operand_is_a_transfer_and_a_kernel(cuda, any_queue, pinned_by, name):
    view, expected = PINNED_VIEWS[name], ramp(300, 300)
    pinned = dv.to_device(expected, device=GPU, kind="host")
    operand = view(pinned if pinned_by == "devferry" else np.asarray(pinned))
    array = dv.empty(operand.shape, "i4", device=GPU)
    negated = dv.to_device(np.ascontiguousarray(-view(expected)), device=GPU)

    def transfers():
        return cuda.count_here("cuMemcpyAsync") + cuda.count_here("cuMemcpy2DAsync_v2")

    # Where a transfer cannot carry the gaps, the kernel reaches into the pinned memory.
    for dst, src, count in [
        (array, operand, name != "column"),
        (operand, negated, name not in ("stepped", "column")),
    ]:
        before = transfers()
        with expect_here(cuda, cuLaunchKernel=1):
            dv.copy(dst, src, queue=any_queue)
        assert transfers() - before == count
    assert_same(array, view(expected))
    view(expected)[...] *= -1
    assert_same(pinned, expected)


def test_a_large_pinned_operand_takes_turns_in_bounded_scratch(cuda):
    host = noise((3, 30 * MIB // 16), "c16")
    pinned, array = dv.to_device(host, device=GPU, kind="host"), dv.empty(host.shape, "c16")
    assert f"staged: {64 * MIB} bytes" in dv.explain(array, pinned[::-1, ::-1])
    queue = dv.Queue(GPU)
    with expect_here(cuda, cuMemcpyAsync=2, cuLaunchKernel=2):
        dv.copy(array, pinned[::-1, ::-1], queue=queue)
    assert_same(array, host[::-1, ::-1])


def test_a_backlog_shares_one_scratch_block(cuda):
    pinned = dv.to_device(ramp(40, 300), device=GPU, kind="host")
    queue, array = dv.Queue(GPU), dv.empty((20, 300, 40), "i4", device=GPU)
    dv.Device(GPU).trim()
    with expect_here(cuda, cuMemAlloc_v2=1):
        for part in array:
            dv.copy(part, pinned.T, queue=queue)
    assert_same(array, np.broadcast_to(ramp(40, 300).T, array.shape))


HOST_STEPS = {
    "large upload": lambda: (dv.empty(16 * MIB, "u1", device=GPU), noise(16 * MIB)),
    "upload": lambda: (dv.empty(MIB, "u1", device=GPU), noise(MIB)),
    "download": lambda: (np.empty(9, "i4"), dv.to_device(ramp(9), device=GPU)),
    "strided upload": lambda: (dv.empty((90, 70), "i4", device=GPU), ramp(70, 90).T),
    "strided download": lambda: (np.empty(300, "i4"), dv.to_device(ramp(900), device=GPU)[::3]),
    "within the host": lambda: (np.empty(9, "i4"), ramp(9)),
    "from opencl": lambda: (dv.empty(9, "i4", device=GPU), dv.to_device(ramp(9), device="opencl")),
    "between GPUs": lambda: (
        dv.empty((90, 70), "i4", device="cuda:1"),
        dv.to_device(ramp(70, 90), device=GPU).T,
    ),
}


@pytest.mark.parametrize("name", HOST_STEPS)
def test_steps_that_need_the_host_run_on_the_feeder(cuda, name):
    (dst, src), queue = HOST_STEPS[name](), dv.Queue(GPU)
    after = dv.empty(dst.shape, dst.dtype, device=GPU)
    expected = dv.view(src).get()
    with cuda.blocked("cuEventSynchronize"), expect_here(cuda):
        dv.copy(dst, src, queue=queue)
        dv.copy(after, dst, queue=queue)
    assert_same(after, expected)


def test_another_back_ends_event_is_awaited_on_the_feeder(cuda):
    queue, array = dv.Queue(GPU), dv.zeros(9, "i4", device=GPU)
    event = late_event()
    with expect_here(cuda, cuMemsetD8Async=0):
        queue.wait(event)
        array.set(-1, queue=queue)
    assert_same(array, np.full(9, -1, "i4"))
    assert event.done


@pytest.mark.parametrize("library", [Tensor, TensorWithInterface, InterfaceOnly])
def test_an_import_waits_on_the_gpu(cuda, any_queue, library):
    theirs, ours = library(cuda, cuda.new_stream()), dv.empty(64, "u1", device=GPU)
    theirs.write_late(7)
    with expect_here(cuda):
        dv.copy(ours, theirs, queue=any_queue)
        view = dv.view(theirs)
        view.set(9, queue=any_queue)
    assert_same(theirs.read(), filled(9))
    assert_same(ours, filled(7))


def test_a_known_stream_involves_no_other(cuda):
    theirs, queue = TensorWithInterface(cuda, cuda.new_stream()), dv.Queue(GPU)
    with expect_here(cuda, cuCtxRecordEvent=0, cuCtxWaitEvent=0):
        dv.view(theirs).set(1, queue=queue)


def test_memory_that_has_come_back_is_ordered_with_no_stream(cuda):
    queue, array = dv.Queue(GPU), dv.zeros(64, "u1", device=GPU)
    borrow(array, 1)
    array.get()
    with expect_here(cuda, cuStreamWaitEvent=0, cuEventRecord=1):
        array.set(1, queue=queue)


@pytest.mark.parametrize("reallocates", [False, True])
def test_a_backlog_makes_no_call_dearer(cuda, reallocates):
    queue, array, costs = dv.Queue(GPU), dv.empty(64, "u1", device=GPU), []
    with cuda.failing("cuEventQuery", 600):  # The GPU never seems to catch up.
        for _ in range(40):
            before = cuda.count("cuEventQuery") + cuda.count("cuStreamWaitEvent")
            if reallocates:
                array = dv.empty(64, "u1", queue=queue)
            borrow(array, 1)
            costs.append(cuda.count("cuEventQuery") + cuda.count("cuStreamWaitEvent") - before)
    assert costs[-1] <= costs[20]


def test_a_new_stream_for_each_step_makes_no_call_dearer(cuda):
    costs = []
    with cuda.failing("cuEventQuery", 600):
        for array in dv.empty((40, 64), "u1", device=GPU):
            before = cuda.count("cuEventQuery")
            array.set(0, queue=Stream(cuda.new_stream()))
            costs.append(cuda.count("cuEventQuery") - before)
    assert costs[-1] <= costs[20]


def test_the_array_interface_does_not_wait_for_its_consumer(cuda):
    array = dv.zeros(64, "u1", device=GPU)
    with expect_here(cuda):
        for value in range(3):
            cuda.cuMemsetD8Async(array.__cuda_array_interface__["data"][0], value, 64, 1)
    assert_same(array, filled(2))


def test_threads_share_a_queue_with_its_feeder():
    queue, results = dv.Queue(GPU), {}

    def work(seed):
        array = dv.empty((40, 30), "i4", device=GPU)
        for step in range(20):
            array.set((ramp(30, 40) + seed + step).T, queue=queue)
            results[seed, step] = array.copy(queue=queue).get(queue=queue)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    queue.synchronize()
    assert len(results) == 80
    for (seed, step), result in results.items():
        assert_same(result, (ramp(30, 40) + seed + step).T)
