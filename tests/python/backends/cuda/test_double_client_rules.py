"""The rules of the entry points that the driver double has for other libraries' sake."""

import ctypes
import shutil

import numpy as np
import pytest

from raw_cuda import DOUBLE_FOLDER, LEGACY_STREAM, PER_THREAD_STREAM, RawCuda, call, refused

FOUND, NOT_FOUND, TOO_OLD = range(3)
PER_THREAD_FLAG = 2
CONTEXT, MEMORY_TYPE = 1, 2


@pytest.fixture
def cuda(tmp_path):
    """A private copy of the double, whose state no other test shares."""
    driver = RawCuda(shutil.copy(DOUBLE_FOLDER / "libcuda.so.1", tmp_path))
    with driver.context():
        yield driver


def look_up(cuda, name, version, flags=0):
    address, status = ctypes.c_void_p(), ctypes.c_int()
    cuda.cuGetProcAddress_v2(
        name.encode(), ctypes.byref(address), version, flags, ctypes.byref(status)
    )
    return address.value, status.value


def function(cuda, name, version, flags=0):
    found = ctypes.CFUNCTYPE(ctypes.c_int)(look_up(cuda, name, version, flags)[0])
    found.argtypes, found.__name__ = None, name
    return lambda *arguments: call(found, *arguments)


def test_a_lookup_gives_the_abi_of_the_requested_version(cuda):
    exported = ctypes.cast(cuda.library.cuMemAlloc_v2, ctypes.c_void_p).value
    assert look_up(cuda, "cuMemAlloc", 3020) == look_up(cuda, "cuMemAlloc", 13000)
    assert look_up(cuda, "cuMemAlloc", 3020) == (exported, FOUND)
    assert look_up(cuda, "cuMemAlloc", 3010)[0] != exported
    assert look_up(cuda, "cuCtxRecordEvent", 12040) == (None, TOO_OLD)
    assert look_up(cuda, "cuMemAlloc_v2", 13000) == (None, NOT_FOUND)
    with refused(cuda, 1):
        look_up(cuda, "cuMemAlloc", 13010)


def test_a_function_that_is_not_modelled_says_so(cuda):
    function(cuda, "cuCtxSynchronize", 12090)()
    for name in ("cuCtxSynchronize", "cuGraphLaunch"):
        with refused(cuda, 801, f"{name}: the double does not model"):
            function(cuda, name, 13000)(0, 0)


def test_the_per_thread_flag_changes_the_null_stream(cuda):
    address = cuda.get("cuMemAllocManaged", 2, 1)
    function(cuda, "cuMemsetD8Async", 7000, PER_THREAD_FLAG)(address, 1, 1, 0)
    function(cuda, "cuMemsetD8Async", 7000)(address + 1, 1, 1, 0)
    cuda.cuStreamSynchronize(PER_THREAD_STREAM)
    assert [byte == 1 for byte in ctypes.string_at(address, 2)] == [True, False]


def test_setting_a_context_replaces_the_top_of_the_stack(cuda):
    first, second = cuda.get("cuCtxGetCurrent"), cuda.get("cuDevicePrimaryCtxRetain", 1)
    cuda.cuCtxPushCurrent_v2(first)
    cuda.cuCtxSetCurrent(second)
    assert cuda.get("cuCtxGetCurrent") == second
    cuda.cuCtxSetCurrent(0)
    assert cuda.get("cuCtxGetCurrent") == first


def test_a_plain_upload_returns_once_it_is_staged(cuda):
    address, values = cuda.allocate(4), np.ones(4, np.uint8)
    cuda.cuMemcpyHtoD_v2(address, values, 4)
    assert cuda.count("host_waits") == 1
    values[:] = 2
    assert 1 not in cuda.read(address, 4, cuda.new_stream())
    cuda.cuMemcpyDtoH_v2(values, address, 4)
    assert (values == 1).all()


def test_plain_calls_within_a_device_do_not_wait(cuda):
    address = cuda.allocate(2)
    cuda.cuMemsetD8_v2(address, 1, 1)
    cuda.cuMemcpyDtoD_v2(address + 1, address, 1)
    assert cuda.count("host_waits") == 0
    assert 1 not in cuda.read(address, 2, cuda.new_stream())
    assert (cuda.read(address, 2) == 1).all()
    with refused(cuda, 1, "not a device address"):
        cuda.cuMemcpyDtoD_v2(address, np.zeros(1, np.uint8), 1)


def test_plain_calls_finish_with_pinned_memory(cuda):
    address, pinned = cuda.allocate(1), cuda.get("cuMemHostAlloc", 1, 0)
    cuda.cuMemsetD8_v2(pinned, 1, 1)
    assert ctypes.string_at(pinned, 1) == b"\1"
    cuda.cuMemcpyHtoD_v2(address, pinned, 1)
    assert cuda.read(address, 1, cuda.new_stream()) == 1


def test_registered_memory_is_pinned_until_it_is_unregistered(cuda):
    host = np.zeros(64, np.uint8)
    cuda.cuMemHostRegister_v2(host[8:], 16, 0)
    assert cuda.get("cuPointerGetAttribute", MEMORY_TYPE, host[8:]) == 1
    assert cuda.get("cuMemHostGetDevicePointer_v2", host[9:], 0) == host[9:].ctypes.data
    with refused(cuda, 712):
        cuda.cuMemHostRegister_v2(host, 64, 0)
    with refused(cuda, 1, "another kind"):
        cuda.cuMemFreeHost(host[8:])
    with refused(cuda, 713, "not the start"):
        cuda.cuMemHostUnregister(host[9:])
    cuda.cuMemHostUnregister(host[8:])
    with refused(cuda, 1):
        cuda.get("cuPointerGetAttribute", MEMORY_TYPE, host[8:])


def test_stream_ordered_memory_has_no_context_and_is_freed_in_order(cuda):
    stream = cuda.new_stream()
    address = cuda.get("cuMemAllocAsync", 8, stream)
    assert cuda.get("cuPointerGetAttribute", CONTEXT, address) == 0
    cuda.cuMemsetD8Async(address, 1, 8, stream)
    cuda.cuMemFreeAsync(address, stream)
    assert (cuda.count("live_allocations"), cuda.count("host_waits")) == (1, 0)
    cuda.cuStreamSynchronize(stream)
    assert cuda.count("live_allocations") == 0


def test_stream_ordered_memory_cannot_be_used_early(cuda):
    address = cuda.get("cuMemAllocAsync", 8, cuda.new_stream())
    with refused(cuda, 700, "before its stream allocated it"):
        cuda.read(address, 8, LEGACY_STREAM)
