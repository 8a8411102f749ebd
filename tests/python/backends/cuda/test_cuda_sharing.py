"""What is particular to sharing a GPU's memory between processes."""

import numpy as np
import pytest

import devferry as dv
from cuda_peers import GPU, Torch
from other_process import MIB, OtherProcess, descriptor_count, eventually
from raw_library import SIZE, borrow, filled, write_late
from support import assert_same, ramp, stall


def test_the_mapping_enforces_readonly():
    array = dv.to_device(ramp(64), allocator=dv.Pool(GPU, shareable=True))
    with OtherProcess() as receiver:
        receiver("a = handle.open(readonly=True)", handle=dv.share(array))
        with pytest.raises(ValueError, match="read-only"):
            receiver("dv.copy_host_to_ptr(bytes(4), a.buffer.ptr, device=a.device)")
        source = "__global__ void poke(long long address) { *(int*)address = -1; }"
        receiver("poke = dv.Kernel(source, 'poke', 'void(int64)', language='cuda')", source=source)
        with pytest.raises(dv.DeviceError, match="a kernel has faulted"):
            receiver("q = dv.Queue(a.device); poke[1, 1, q](a.buffer.ptr); q.synchronize()")
    assert_same(array, ramp(64))


def test_a_borrower_of_an_import_is_waited_for_through_any_opening(cuda):
    with OtherProcess() as owner:
        handle = owner("dv.share(dv.zeros(size, 'u1', device='cuda:0'))", size=SIZE)
    readonly, writable = handle.open(readonly=True), handle.open()
    imported = dv.from_dlpack(writable.__dlpack__(stream=-1))
    stream = cuda.new_stream()
    for value in (1, 2):
        _capsule, address = borrow(imported, stream)
        write_late(cuda, address, value, stream)
        assert_same(readonly, filled(value))


def test_many_arrays_take_few_descriptors():
    pool = dv.Pool(GPU, shareable=True)
    dv.share(pool(1))
    before = descriptor_count()
    arrays = [dv.to_device(np.full(1024, i, "i4"), allocator=pool) for i in range(3000)]
    with OtherProcess() as receiver:
        seen = receiver("[a[-1].item() for a in handle.open()]", handle=dv.share(arrays))
    assert seen == list(range(3000))
    assert descriptor_count() - before < 40


def test_a_killed_receiver_gives_its_blocks_back():
    pool = dv.Pool(GPU, shareable=True)
    with OtherProcess() as receiver:
        receiver("a = handle.open()", handle=dv.share(pool(8 * MIB)))
        assert pool.active_bytes == 8 * MIB
    assert eventually(lambda: pool.active_bytes == 0)


def test_more_than_the_gpu_has_is_an_error():
    pool = dv.Pool(GPU, shareable=True)
    with pytest.raises(dv.OutOfMemoryError):
        pool(1 << 40)
    assert (pool.active_bytes, pool.held_bytes, pool(8).nbytes) == (0, 0, 8)


def test_tensors_cross_as_tensors_and_outlive_the_producer():
    torch = Torch().torch
    with OtherProcess() as producer:
        producer("import torch; t = torch.arange(24.0, device='cuda').reshape(4, 6) * 2")
        handle = producer("handle = dv.share({'t': t, 'row': t[1], 'host': t.cpu()}); handle")
        tensors = handle.open()
        assert [str(each.device) for each in tensors.values()] == [GPU, GPU, "cpu"]
        tensors["row"] += 1
        torch.cuda.synchronize()
        assert producer("handle.open(readonly=True)['t'][1, 0].item()") == 13
    expected = ramp(4, 6, dtype="f4") * 2
    expected[1] += 1
    assert_same(tensors["t"].cpu().numpy(), expected)


def test_a_block_is_not_given_back_while_pytorch_still_reads_it():
    torch = Torch().torch
    with OtherProcess() as producer:
        producer("pool = dv.Pool('cuda:0', shareable=True)")
        stream = torch.cuda.Stream()
        for _ in range(3):
            tensor = torch.from_dlpack(
                producer("dv.share(dv.zeros(MIB, 'u1', allocator=pool))").open()
            )
            with torch.cuda.stream(stream):
                stall(stream)
                copied = tensor.clone()
            del tensor
            producer("dv.empty(MIB, 'u1', allocator=pool).fill(255)")
            torch.cuda.synchronize()
            assert copied.max().item() == 0
