"""The driver double enforces each of its rules. Otherwise tests that pass on it prove nothing."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from raw_cuda import (
    DOUBLE_FOLDER,
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    CudaError,
    RawCuda,
    compile_with,
    refused,
)
from support import HELPERS

HOST, UNIFIED = 1, 4


@pytest.fixture
def fresh(tmp_path):
    """A private copy of the double, whose state no other test shares."""
    return RawCuda(shutil.copy(DOUBLE_FOLDER / "libcuda.so.1", tmp_path))


@pytest.fixture
def cuda(fresh):
    with fresh.context():
        yield fresh


def compile_image(source, target="sm_80", form="CUBIN"):
    return compile_with(DOUBLE_FOLDER / "libnvrtc.so.13", source, [f"-arch={target}"], form)


def kernel_source(body, qualifier=""):
    return f'extern "C" __global__ void {qualifier} k(int* a) {{ int t = threadIdx.x; {body} }}'


def load(cuda, body, qualifier=""):
    module = cuda.get("cuModuleLoadData", compile_image(kernel_source(body, qualifier)))
    return cuda.get("cuModuleGetFunction", module, b"k")


def launch(cuda, function, address, grid=(1, 1, 1), block=(4, 1, 1)):
    argument = np.array([address], np.uint64)
    parameters = np.array([argument.ctypes.data], np.uint64)
    cuda.cuLaunchKernel(function, *grid, *block, 0, LEGACY_STREAM, parameters, None)


def copy_2d(cuda, dst, dst_pitch, src, src_pitch, width, height):
    def side(memory, pitch):
        if isinstance(memory, np.ndarray):
            return [0, 0, HOST, memory.ctypes.data, 0, 0, pitch]
        return [0, 0, UNIFIED, 0, memory, 0, pitch]

    fields = np.array([*side(src, src_pitch), *side(dst, dst_pitch), width, height], np.uint64)
    cuda.cuMemcpy2DAsync_v2(fields, LEGACY_STREAM)


def run_python(code):
    setup = (
        "import ctypes, os; from raw_cuda import *\n"
        "cuda = RawCuda(DOUBLE_FOLDER / 'libcuda.so.1')\n"
        "scope = cuda.context(); scope.__enter__()\n"
    )
    return subprocess.run([sys.executable, "-c", setup + code], cwd=HELPERS).returncode


def test_calls_need_initialization_and_a_context(fresh):
    with refused(fresh, 3, "cuInit"):
        fresh.get("cuDeviceGetCount")
    fresh.cuInit(0)
    fresh.get("cuDevicePrimaryCtxRetain", 0)
    with refused(fresh, 201, "no context is current"):
        fresh.allocate(8)
    with refused(fresh, 201, "not retained"):
        fresh.cuDevicePrimaryCtxRelease_v2(1)


def test_a_context_is_current_on_one_thread_only(cuda):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(cuda.get("cuCtxGetCurrent")))
    thread.start()
    thread.join()
    assert seen == [0] != [cuda.get("cuCtxGetCurrent")]


def test_the_last_release_frees_the_memory(cuda):
    cuda.allocate(8)
    cuda.cuDevicePrimaryCtxRelease_v2(0)
    assert cuda.count("live_allocations") == 0


def test_a_forked_child_is_refused():
    child = "os._exit(cuda.library.cuInit(0))"
    assert run_python(f"if os.fork() == 0: {child}\nos._exit(os.wait()[1] >> 8)") == 3


def test_device_memory_faults_when_the_host_touches_it():
    used = "a = cuda.allocate(64); cuda.read(a, 64); "
    assert run_python(used + "ctypes.string_at(a, 1)") == -signal.SIGSEGV
    assert run_python("ctypes.string_at(cuda.get('cuMemAllocManaged', 64, 1), 1)") == 0


def test_bad_allocations_and_frees(cuda):
    with refused(cuda, 1, "zero bytes"):
        cuda.allocate(0)
    with refused(cuda, 2):
        cuda.allocate(1 << 40)
    with refused(cuda, 1, "not the start"):
        cuda.cuMemFree_v2(cuda.allocate(64) + 8)
    with refused(cuda, 1, "another kind"):
        cuda.cuMemFreeHost(cuda.allocate(64))


def test_work_runs_only_when_it_is_waited_for(cuda):
    address, out = cuda.allocate(4), np.zeros(4, np.uint8)
    writer, reader = cuda.new_stream(), cuda.new_stream()
    cuda.cuMemsetD8Async(address, 7, 4, writer)
    assert 7 not in cuda.read(address, 4, reader)
    assert 7 not in cuda.read(address, 4, LEGACY_STREAM)

    event = cuda.get("cuEventCreate", 2)
    cuda.cuEventRecord(event, writer)
    cuda.cuStreamWaitEvent(reader, event, 0)
    cuda.cuMemcpyAsync(out, address, 4, reader)
    assert not out.any()
    cuda.cuStreamSynchronize(reader)
    assert (out == 7).all()


def test_a_pageable_source_is_read_late(cuda):
    address, source = cuda.allocate(4), np.ones(4, np.uint8)
    cuda.cuMemcpyAsync(address, source, 4, LEGACY_STREAM)
    source[:] = 2
    assert (cuda.read(address, 4) == 2).all()


def test_the_legacy_stream_is_ordered_with_blocking_streams(cuda):
    address = cuda.allocate(1)
    for stream in (cuda.new_stream(blocking=True), PER_THREAD_STREAM):
        cuda.cuMemsetD8Async(address, 1, 1, stream)
        assert cuda.read(address, 1, LEGACY_STREAM) == 1
        cuda.cuMemsetD8Async(address, 2, 1, LEGACY_STREAM)
        assert cuda.read(address, 1, stream) == 2


def test_polling_ends(cuda):
    event = cuda.get("cuEventCreate", 2)
    cuda.cuEventRecord(event, cuda.new_stream())
    with refused(cuda, 600):
        cuda.cuEventQuery(event)
    cuda.cuEventQuery(event)


def test_handles_belong_to_one_context_and_die(cuda):
    stream, event, function = cuda.new_stream(), cuda.get("cuEventCreate", 2), load(cuda, "")
    with cuda.context(1):
        with refused(cuda, 400, "stream belongs to another"):
            cuda.cuMemsetD8Async(cuda.allocate(1), 0, 1, stream)
        with refused(cuda, 400, "event belongs to another"):
            cuda.cuEventRecord(event, LEGACY_STREAM)
        with refused(cuda, 400, "function belongs to another"):
            launch(cuda, function, 0)
    cuda.cuStreamDestroy_v2(stream)
    with refused(cuda, 400, "destroyed"):
        cuda.cuStreamSynchronize(stream)


def test_freeing_under_pending_work_is_a_sticky_fault(cuda):
    address = cuda.allocate(8)
    cuda.cuMemsetD8Async(address, 0, 8, LEGACY_STREAM)
    cuda.cuMemFree_v2(address)
    with refused(cuda, 700, "freed before its use"):
        cuda.cuCtxSynchronize()
    with refused(cuda, 700):
        cuda.allocate(8)


def test_bad_transfers(cuda):
    a, host = cuda.allocate(4096), np.zeros(4096, np.uint8)
    with refused(cuda, 1, "past the end"):
        cuda.cuMemcpyAsync(a + 1, host, 4096, LEGACY_STREAM)
    with refused(cuda, 1, "overlap"):
        cuda.cuMemcpyAsync(a + 1, a, 2, LEGACY_STREAM)
    with refused(cuda, 1, "zero bytes"):
        cuda.cuMemcpyAsync(a, host, 0, LEGACY_STREAM)
    with refused(cuda, 1, "below the width"):
        copy_2d(cuda, a, 4, host, 8, 8, 2)
    with refused(cuda, 1, "above the maximum"):
        copy_2d(cuda, a, 8, host, 1 << 31, 8, 2)
    with refused(cuda, 1, "cuMemAllocPitch"):
        copy_2d(cuda, a, 24, a + 2048, 8, 8, 2)
    with refused(cuda, 1, "stated memory type"):
        copy_2d(cuda, a, 8, host.ctypes.data, 8, 8, 2)
    with refused(cuda, 1, "fewer rows"):
        side = [0, 0, 0, 0, UNIFIED, 0, a, 0, 0, 8, 1]
        cuda.cuMemcpy3DAsync_v2(np.array([*side, *side, 8, 2, 2], np.uint64), LEGACY_STREAM)
    copy_2d(cuda, a, 512, a + 8, 512, 8, 2)  # Interleaved rows do not overlap.


@pytest.mark.parametrize(
    ("grid", "block", "rule"),
    [
        ((0, 1, 1), (1, 1, 1), "zero"),
        ((1, 65536, 1), (1, 1, 1), "grid is too large"),
        ((1, 1, 1), (1, 1, 65), "block is too large"),
        ((1, 1, 1), (16, 9, 1), "block is too large"),
    ],
)
def test_bad_launch_sizes(cuda, grid, block, rule):
    function = load(cuda, "", "__launch_bounds__(128)")
    with refused(cuda, 1, rule):
        launch(cuda, function, 0, grid, block)


@pytest.mark.parametrize(
    ("body", "code", "rule"),
    [
        ("a[64] = 1;", 700, "outside this device's memory"),
        ("a[t + 1] = 1;", 700, "just outside"),
        ("a[-t] = 1;", 700, "just outside"),
        ("*(long long*)(a + 1) = 1;", 716, "misaligned"),
        ("__shared__ int s[2]; s[t] = 1; a[t] = s[0];", 716, "fixed-size array"),
        ("if (t == 0) __syncthreads(); else __syncthreads();", 719, "different barriers"),
    ],
)
def test_kernel_faults_are_sticky(cuda, body, code, rule):
    launch(cuda, load(cuda, body), cuda.allocate(16))
    with refused(cuda, code, rule):
        cuda.cuCtxSynchronize()
    with refused(cuda, code):
        cuda.new_stream()


def test_a_kernel_cannot_use_pageable_memory(cuda):
    host = np.zeros(4, np.int32)
    launch(cuda, load(cuda, "a[t] = 1;"), host.ctypes.data)
    with refused(cuda, 700, "pageable"):
        cuda.cuCtxSynchronize()


@pytest.mark.parametrize("enabled", [True, False])
def test_a_kernel_needs_peer_access_to_another_device(cuda, enabled):
    with cuda.context(1) as peer:
        address = cuda.allocate(16)
    if enabled:
        cuda.cuCtxEnablePeerAccess(peer, 0)
    launch(cuda, load(cuda, "a[t] = 1;"), address)
    with contextlib.nullcontext() if enabled else refused(cuda, 700, "outside"):
        assert (cuda.read(address, 16).view("i4") == 1).all()


@pytest.mark.parametrize("barrier", ["__syncthreads();", ""])
def test_shared_memory_needs_its_barrier(cuda, barrier):
    body = (
        f"__shared__ int s[1024]; s[t] = t + blockIdx.x; {barrier} atomicAdd(a + t, s[1023 - t]);"
    )
    address = cuda.allocate(4096)
    cuda.cuMemsetD8Async(address, 0, 4096, LEGACY_STREAM)
    launch(cuda, load(cuda, body), address, (2, 1, 1), (1024, 1, 1))
    expected = 2 * np.arange(1024)[::-1] + 1
    assert np.array_equal(cuda.read(address, 4096).view("i4"), expected) == bool(barrier)


def test_a_cubin_fits_one_architecture_and_ptx_later_ones(cuda):
    source = kernel_source("")
    assert compile_image(source, "compute_80") == b""
    with refused(cuda, 218):
        cuda.get("cuModuleLoadData", compile_image(source, "sm_90", "PTX"))
    with refused(cuda, 200):
        cuda.get("cuModuleLoadData", compile_image(source)[:200] + b"\0")
    with cuda.context(1):
        with refused(cuda, 209):
            cuda.get("cuModuleLoadData", compile_image(source))
        assert cuda.get("cuModuleLoadData", compile_image(source, form="PTX"))


def test_a_cubin_loads_in_another_process(tmp_path):
    path = tmp_path / "k.cubin"
    path.write_bytes(compile_image(kernel_source("a[t] = sqrtf(t);")))
    assert run_python(f"cuda.get('cuModuleLoadData', open({os.fspath(path)!r}, 'rb').read())") == 0


@pytest.mark.parametrize("source", ["#include <stdint.h>", kernel_source("undeclared();")])
def test_the_compiler_refuses_what_nvrtc_does(source):
    with pytest.raises(CudaError, match=r"(?s)error.* returned 6"):
        compile_image(source)


def test_failures_can_be_injected(cuda):
    with cuda.failing("cuMemAlloc_v2", 2, spare=1, count=1):
        cuda.allocate(8)
        with refused(cuda, 2):
            cuda.allocate(8)
        cuda.allocate(8)


def test_a_timed_spin_ends_at_once(cuda):
    body = "long long start = clock64(); while (clock64() - start < 100000000) ++a[t];"
    address = cuda.allocate(16)
    cuda.cuMemsetD8Async(address, 0, 16, LEGACY_STREAM)
    launch(cuda, load(cuda, body), address)
    assert not cuda.read(address, 16).any()


def test_calls_are_also_counted_for_each_thread(cuda):
    stream = cuda.new_stream()
    thread = threading.Thread(target=cuda.cuStreamSynchronize, args=[stream])
    thread.start()
    thread.join()
    cuda.cuStreamSynchronize(stream)
    for name in ("cuStreamSynchronize", "host_waits"):
        assert (cuda.count(name), cuda.count_here(name)) == (2, 1)


def test_host_waits_are_the_calls_that_block_on_hardware(cuda):
    def waits(name, *arguments):
        before = cuda.count("host_waits")
        getattr(cuda, name)(*arguments)
        return cuda.count("host_waits") - before

    small, large = 1 << 16, (1 << 16) + 1
    device, pinned = cuda.allocate(large), cuda.get("cuMemHostAlloc", large, 0)
    pageable, event = np.zeros(large, np.uint8), cuda.get("cuEventCreate", 2)
    for dst, src, size, expected in [
        (device, pinned, large, 0),
        (pinned, device, large, 0),
        (device, pageable, small, 0),
        (device, pageable, large, 1),
        (pageable, device, 1, 1),
        (pinned + 1, pinned, 1, 1),
    ]:
        assert waits("cuMemcpyAsync", dst, src, size, LEGACY_STREAM) == expected
    assert waits("cuEventQuery", event) == 0
    assert waits("cuEventSynchronize", event) == waits("cuCtxSynchronize") == 1
    assert waits("cuMemFree_v2", device) == waits("cuMemFreeHost", pinned) == 1


def test_a_blocked_call_sleeps_while_other_calls_run(cuda):
    thread = threading.Thread(target=cuda.cuStreamSynchronize, args=[cuda.new_stream()])
    with cuda.blocked("cuStreamSynchronize"):
        thread.start()
        while thread.is_alive() and cuda.count("blocked_calls") == 0:
            time.sleep(0.001)
        cuda.allocate(8)
        assert cuda.count("host_waits") == 0
    thread.join()
    assert (cuda.count("host_waits"), cuda.count("violations")) == (1, 0)


def test_transfers_in_flight_are_counted_from_a_reset(cuda):
    address, stream = cuda.allocate(2), cuda.new_stream()
    cuda.cuMemcpyAsync(address, address + 1, 1, cuda.new_stream())
    cuda.reset_transfers()
    for burst in (2, 3, 1):
        for _ in range(burst):
            cuda.cuMemcpyAsync(address, address + 1, 1, stream)
        cuda.cuStreamSynchronize(stream)
    assert cuda.count("most_transfers_in_flight") == 3
