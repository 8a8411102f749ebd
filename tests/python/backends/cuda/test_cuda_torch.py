"""What is particular to PyTorch on a real GPU. test_cuda_programs.py has most of the ordering."""

import os

import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from cuda_peers import GPU, SHAPE, Torch, fresh_values, warmed_up
from support import assert_same, ramp, stall


@pytest.fixture
def peer():
    return Torch()


@pytest.fixture
def torch(peer):
    return peer.torch


def test_the_allocator_is_the_one_that_was_asked_for(torch):
    wanted = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    _tensor = torch.empty(1 << 20, device=GPU)
    backend = "cudaMallocAsync" if "backend:cudaMallocAsync" in wanted else "native"
    assert torch.cuda.get_allocator_backend() == backend
    if "expandable_segments:True" in wanted:
        assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def test_tensors_import_and_export(torch):
    theirs = torch.arange(24, dtype=torch.int32, device=GPU).reshape(4, 6)
    assert_same(dv.view(theirs.T[1:]), ramp(4, 6).T[1:])
    assert (str(dv.view(theirs).device), dv.view(theirs).kind) == (GPU, "device")
    for back in (torch.from_dlpack(dv.view(theirs)), torch.as_tensor(dv.view(theirs), device=GPU)):
        assert back.data_ptr() == theirs.data_ptr()
    assert_same(torch.from_dlpack(dv.view(theirs)[::-1]).cpu().numpy(), ramp(4, 6)[::-1])


def test_tensors_import_from_any_gpu(torch):
    spec = f"cuda:{torch.cuda.device_count() - 1}"
    ours = dv.view(torch.arange(9, dtype=torch.int32, device=spec))
    assert (str(ours.device), torch.cuda.current_device()) == (spec, 0)
    assert_same(ours, ramp(9))


def test_bfloat16_keeps_its_type(torch):
    ours = dv.view(torch.tensor([1.0, -2.0], dtype=torch.bfloat16, device=GPU))
    assert_same(ours, np.array([1.0, -2.0], ml_dtypes.bfloat16))
    assert torch.from_dlpack(ours).dtype == torch.bfloat16


def test_a_tensor_that_spans_several_mappings_is_one_buffer(torch):
    """Expandable segments are mapped 20 MiB at a time, and the driver reports single mappings."""
    _neighbour = torch.empty(3 << 20, dtype=torch.uint8, device=GPU)
    theirs = torch.arange(25 << 20, dtype=torch.int32, device=GPU)
    expected = ramp(25 << 20)
    assert_same(dv.view(theirs), expected)
    assert_same(dv.view(theirs[-1000:]), expected[-1000:])
    assert_same(dv.view(theirs).reshape(5120, 5120).T.copy(order="C"), expected.reshape(-1, 5120).T)
    raw = dv.Buffer.from_pointer(theirs.data_ptr(), expected.nbytes, device=GPU)
    assert raw.tobytes() == expected.tobytes()


@warmed_up
def test_emptying_the_cache_spares_a_tensor_that_we_still_read(peer):
    values, queue = fresh_values((4096, 2048)), dv.Queue(GPU)
    theirs, dst = peer.upload(values), dv.zeros(values.shape, "i4", device=GPU)
    stall(queue)
    dv.copy(dst, theirs, queue=queue)
    del theirs
    peer.torch.cuda.empty_cache()
    assert_same(dst, values)


@pytest.mark.parametrize(("kind", "device_type"), [("host", "cpu"), ("shared", "cuda")])
@warmed_up
def test_pinned_and_managed_memory_become_tensors(peer, kind, device_type):
    values, queue = fresh_values(), dv.Queue(GPU)
    ours, src = dv.zeros(SHAPE, "i4", device=GPU, kind=kind), dv.to_device(values, device=GPU)
    stall(queue)
    dv.copy(ours, src, queue=queue)
    theirs = peer.from_dlpack(ours)
    assert (theirs.device.type, theirs.data_ptr()) == (device_type, ours.buffer.ptr)
    theirs += 1
    assert_same(ours.get(), values + 1)


@warmed_up
def test_a_write_to_managed_memory_on_a_side_stream_is_awaited(peer):
    """PyTorch names no stream when it takes managed memory."""
    values = fresh_values()
    ours = dv.to_device(values, device=GPU, kind="shared")
    with peer.use(peer.new_stream()):
        theirs = peer.from_dlpack(ours)
        peer.hold()
        theirs += 1
        assert_same(ours.get(), values + 1)


def test_pinned_tensors_are_not_staged(torch):
    pinned = torch.arange(1 << 24, dtype=torch.int32).pin_memory()
    ours = dv.empty(1 << 24, "i4", device=GPU)
    assert "route: transfer" in dv.explain(ours, pinned)
    dv.copy(ours, pinned)
    assert_same(ours, ramp(1 << 24))


@warmed_up
def test_a_training_step_is_saved_and_restored(peer, tmp_path):
    """The backward pass runs on another thread, and nothing synchronizes before the save."""
    torch, path = peer.torch, tmp_path / "state.safetensors"
    values = fresh_values((256, 256)).astype("f4")
    weights = torch.nn.Parameter(peer.upload(values))
    peer.hold()
    (3 * weights).sum().backward()
    with torch.no_grad():
        weights -= weights.grad
    dv.save(path, {"weights": weights}, durable=False)
    peer.hold()
    with torch.no_grad():
        weights.zero_()
    with dv.open(path) as file:
        file["weights"].read_into(weights)
    assert_same(peer.download(weights.detach()), values - 3)


def test_packed_tensors_come_back_on_the_gpu(peer):
    values = fresh_values()
    theirs = peer.upload(values)
    back = dv.pack({"whole": theirs, "row": theirs[3]}).unpack()
    assert back["whole"].device == theirs.device
    assert_same(peer.download(back["whole"]), values)
    assert_same(peer.download(back["row"]), values[3])
