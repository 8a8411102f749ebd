"""Sharing between processes, where it takes the double to see or to arrange something."""

import gc

import pytest

import devferry as dv
from other_process import MIB, OtherProcess, descriptor_count, eventually
from raw_cuda import RawCuda
from support import assert_same, ramp

COUNTERS = ["live_allocations", "live_allocation_handles", "live_reservations"]


def test_a_gpu_is_found_whatever_its_number_is_in_the_receiver():
    first, second = (dv.share(dv.to_device(ramp(5), device=spec)) for spec in ("cuda:0", "cuda:1"))
    with OtherProcess(CUDA_DOUBLE_FIRST_DEVICE="1", CUDA_DOUBLE_DEVICES="1") as receiver:
        seen = receiver("a = handle.open(); a[0] = 9; str(a.device)", handle=second)
        assert (seen, second.open()[0].item()) == ("cuda:0", 9)
        with pytest.raises(dv.DeviceError, match="calls cuda:0, which this process cannot see"):
            receiver("handle.open()", handle=first)


def test_a_handle_passes_through_a_process_that_has_no_gpu():
    with OtherProcess(LD_LIBRARY_PATH="") as broker:
        broker("None", handle=dv.share(dv.to_device(ramp(5), device="cuda:1")))
        dv.Device("cuda:1").trim()
        with pytest.raises(dv.DeviceError, match="cuda"):
            broker("handle.open()")
        assert_same(broker("handle").open(), ramp(5))


def test_shared_memory_goes_to_another_gpu():
    array = dv.to_device(ramp(64, 48), allocator=dv.Pool("cuda:0", shareable=True))
    there = dv.to_device(array.T[::2], device="cuda:1")
    assert_same(there, ramp(64, 48).T[::2])
    array[:24] = there[:, :48]
    assert_same(array[:24], ramp(64, 48).T[::2, :48])


def test_a_driver_that_exports_nothing_names_pack():
    with (
        OtherProcess(CUDA_DOUBLE_EXPORTABLE="0") as process,
        pytest.raises(dv.DeviceError, match=r"cuda:0 cannot be shared .* pack"),
    ):
        process("dv.share(dv.zeros(3, 'i4', device='cuda:0'))")


def test_a_full_gpu_is_an_error_and_its_last_bytes_can_be_used():
    with OtherProcess(CUDA_DOUBLE_MEMORY=str(64 * MIB)) as process:
        process("pool = dv.Pool('cuda:0', shareable=True); a = pool(60 * MIB); b = pool(3 * MIB)")
        with pytest.raises(dv.OutOfMemoryError, match="cuda:0 is out of memory"):
            process("pool(2 * MIB)")
        assert process("del a; pool(50 * MIB).nbytes") == 50 * MIB


@pytest.mark.parametrize(
    "failing",
    [
        None,
        "cuMemExportToShareableHandle",
        "cuMemImportFromShareableHandle",
        "cuMemAddressReserve",
        "cuMemMap",
        "cuMemSetAccess",
    ],
)
def test_nothing_of_the_drivers_is_left_behind(failing):
    driver = RawCuda()
    dv.share(None).__reduce__()
    gc.collect()
    for spec in ("cuda:0", "cuda:1"):  # Or what earlier tests left warm would go meanwhile.
        dv.Device(spec).trim()
    before = [driver.count(name) for name in COUNTERS], descriptor_count()
    pool = dv.Pool("cuda:0", shareable=True)
    if failing:
        with driver.failing(failing, 999), pytest.raises(dv.DeviceError):
            pool(MIB)
    dv.share(pool(MIB)).open(readonly=True)
    del pool
    assert eventually(lambda: [driver.count(name) for name in COUNTERS] == before[0])
    assert descriptor_count() <= before[1]


def test_a_program_that_is_started_inherits_no_gpu_memory():
    with OtherProcess() as process:
        listing = process("""
            import subprocess
            a = dv.Pool('cuda:0', shareable=True)(1)
            subprocess.check_output(['ls', '-l', '/proc/self/fd'], close_fds=False, text=True)
        """)
    assert "memfd" not in listing
