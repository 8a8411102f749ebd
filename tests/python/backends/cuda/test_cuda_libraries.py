"""Exchange with whichever of CuPy, PyTorch, Numba and RMM are installed. They need a real GPU."""

import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from support import VIEWS, assert_placed, assert_same, ramp

GPU = "cuda:0"
# Enough work that a missing wait gives stale values.
LARGE, STEPS = 1 << 24, 50


@pytest.fixture
def require(cuda):
    if cuda.is_double:
        pytest.skip("other libraries cannot run on the driver double")
    return pytest.importorskip


@pytest.fixture
def cupy(require):
    return require("cupy")


@pytest.fixture
def torch(require):
    torch = require("torch")
    if torch.version.cuda is None:
        pytest.skip("this PyTorch was built without CUDA")
    return torch


def slowly_written_ones():
    queue, array = dv.Queue(GPU), dv.zeros(LARGE, "i4", device=GPU)
    zeros, ones = array.copy(), dv.to_device(np.ones(LARGE, "i4"), device=GPU)
    for source in [zeros] * STEPS + [ones]:
        dv.copy(array, source, queue=queue)
    return array, queue


@pytest.mark.parametrize("name", VIEWS)
def test_cupy_views_import(cupy, name):
    theirs, expected = cupy.asarray(ramp(4, 5, 6)), ramp(4, 5, 6)
    ours = dv.view(VIEWS[name](theirs))
    assert_same(ours, VIEWS[name](expected))
    ours.fill(-1)
    VIEWS[name](expected)[...] = -1
    assert_same(theirs.get(), expected)


@pytest.mark.parametrize("protocol", ["asarray", "from_dlpack"])
def test_cupy_shares_our_memory_after_pending_work(cupy, protocol):
    ours, _queue = slowly_written_ones()
    with cupy.cuda.Stream(non_blocking=True):
        theirs = getattr(cupy, protocol)(ours)
        assert int(theirs.sum()) == LARGE
    assert theirs.data.ptr == ours.buffer.ptr


def test_cupy_work_on_a_side_stream_is_awaited(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        theirs = cupy.zeros(LARGE, "i4")
        for _ in range(STEPS):
            theirs += 1
        assert (dv.view(theirs).get() == STEPS).all()


def test_cupy_allocators_place_arrays(cupy):
    def managed(nbytes):
        return cupy.ndarray(nbytes, "u1", cupy.cuda.malloc_managed(nbytes))

    for allocator, kind in [
        (lambda nbytes: cupy.empty(nbytes, "u1"), "device"),
        (managed, "shared"),
    ]:
        ours = dv.to_device(ramp(5, 7), allocator=allocator)
        assert_placed(ours, dv.Device(GPU), kind)
        assert_same(ours.T, ramp(5, 7).T)


def test_a_cupy_stream_is_a_queue(cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    if not hasattr(stream, "__cuda_stream__"):
        pytest.skip("this CuPy has no __cuda_stream__")
    ours = dv.to_device(ramp(100), queue=stream)
    stream.synchronize()
    assert_same(ours, ramp(100))


def test_torch_tensors_import_and_export(torch):
    theirs = torch.arange(24, dtype=torch.int32, device=GPU).reshape(4, 6)
    assert_same(dv.view(theirs.T[1:]), ramp(4, 6).T[1:])
    for back in (torch.from_dlpack(dv.view(theirs)), torch.as_tensor(dv.view(theirs), device=GPU)):
        assert back.data_ptr() == theirs.data_ptr()
    assert_same(torch.from_dlpack(dv.view(theirs)[::-1]).cpu().numpy(), ramp(4, 6)[::-1])


def test_torch_tensors_import_from_any_gpu(torch):
    spec = f"cuda:{torch.cuda.device_count() - 1}"
    ours = dv.view(torch.arange(9, dtype=torch.int32, device=spec))
    assert (str(ours.device), torch.cuda.current_device()) == (spec, 0)
    assert_same(ours, ramp(9))


def test_torch_bfloat16_keeps_its_type(torch):
    ours = dv.view(torch.tensor([1.0, -2.0], dtype=torch.bfloat16, device=GPU))
    assert_same(ours, np.array([1.0, -2.0], ml_dtypes.bfloat16))
    assert torch.from_dlpack(ours).dtype == torch.bfloat16


def test_torch_side_streams_are_ordered_both_ways(torch):
    ours, _queue = slowly_written_ones()
    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.from_dlpack(ours)
        for _ in range(STEPS):
            theirs += 1
        assert (dv.view(theirs).get() == STEPS + 1).all()


def test_torch_pinned_memory_is_not_staged(torch):
    pinned = torch.arange(LARGE, dtype=torch.int32).pin_memory()
    ours = dv.empty(LARGE, "i4", device=GPU)
    assert "route: transfer" in dv.explain(ours, pinned)
    dv.copy(ours, pinned)
    assert_same(ours, ramp(LARGE))


def test_torch_can_use_a_queues_stream(torch):
    ours, queue = slowly_written_ones()
    with torch.cuda.stream(torch.cuda.ExternalStream(queue.__cuda_stream__()[1])):
        torch.from_dlpack(ours).add_(1)
    queue.synchronize()
    assert (ours.get() == 2).all()


def test_numba_arrays_import_and_export(require):
    numba_cuda = require("numba.cuda")
    if not numba_cuda.is_available():
        pytest.skip("this Numba does not support this driver")
    stream = numba_cuda.stream()
    assert_same(dv.view(numba_cuda.to_device(ramp(4, 6), stream=stream)).T, ramp(4, 6).T)
    ours = dv.to_device(ramp(4, 6), device=GPU)
    numba_cuda.as_cuda_array(ours).copy_to_device(-ramp(4, 6))
    numba_cuda.synchronize()
    assert_same(ours, -ramp(4, 6))


def test_rmm_buffers_import_export_and_allocate(require):
    rmm = require("rmm")
    theirs = rmm.DeviceBuffer.to_device(b"abc")
    assert (dv.Buffer(theirs).ptr, dv.Buffer(theirs).tobytes()) == (theirs.ptr, b"abc")
    theirs.copy_from_device(dv.Buffer.to_device(b"xyz", device=GPU))
    assert theirs.tobytes() == b"xyz"
    assert_same(dv.to_device(ramp(9), allocator=lambda n: rmm.DeviceBuffer(size=n)), ramp(9))
