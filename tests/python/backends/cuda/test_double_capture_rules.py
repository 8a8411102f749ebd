"""The driver double's stream capture and context-wide events follow cuda.h."""

import ctypes
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from raw_cuda import (
    DOUBLE_FOLDER,
    GLOBAL_CAPTURE,
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    RELAXED_CAPTURE,
    THREAD_LOCAL_CAPTURE,
    RawCuda,
    refused,
)

NONE, ACTIVE, INVALIDATED = range(3)


@pytest.fixture
def cuda(tmp_path):
    """A private copy of the double, whose state no other test shares."""
    driver = RawCuda(shutil.copy(DOUBLE_FOLDER / "libcuda.so.1", tmp_path))
    with driver.context():
        yield driver


def status(cuda, stream):
    value = ctypes.c_int()
    cuda.cuStreamIsCapturing(stream, ctypes.byref(value))
    return value.value


def exchange_mode(cuda, mode):
    value = ctypes.c_int(mode)
    cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(value))
    return value.value


def record(cuda, stream):
    event = cuda.get("cuEventCreate", 2)
    cuda.cuEventRecord(event, stream)
    return event


def begin(cuda, mode=GLOBAL_CAPTURE, *, blocking=False):
    stream = cuda.new_stream(blocking=blocking)
    cuda.cuStreamBeginCapture_v2(stream, mode)
    return stream


def assert_invalidated(cuda, stream):
    assert status(cuda, stream) == INVALIDATED
    with refused(cuda, 901):
        record(cuda, stream)
    with refused(cuda, 901):
        cuda.end_capture(stream)
    assert status(cuda, stream) == NONE


def on_another_thread(cuda, function):
    def run():
        with cuda.context():
            function()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()


def test_captured_work_does_not_run(cuda):
    address, stream = cuda.allocate(1), cuda.new_stream()
    cuda.cuMemsetD8Async(address, 1, 1, stream)
    with cuda.capturing(stream):
        assert status(cuda, stream) == ACTIVE
        cuda.cuMemsetD8Async(address, 2, 1, stream)
    assert cuda.read(address, 1, stream) == 1
    assert (cuda.count("captured_commands"), cuda.count("violations")) == (1, 0)


def test_bad_beginnings_and_ends(cuda):
    with refused(cuda, 900, "legacy"):
        cuda.cuStreamBeginCapture_v2(LEGACY_STREAM, GLOBAL_CAPTURE)
    with refused(cuda, 401, "not in a capture"):
        cuda.end_capture(cuda.new_stream())
    stream, side = begin(cuda), cuda.new_stream()
    with refused(cuda, 401, "already"):
        cuda.cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE)
    cuda.cuStreamWaitEvent(side, record(cuda, stream), 0)
    with refused(cuda, 903, "another stream"):
        cuda.end_capture(side)
    with refused(cuda, 908, "another thread"):
        on_another_thread(cuda, lambda: cuda.end_capture(stream))
    assert_invalidated(cuda, stream)


def test_destroying_a_stream_ends_its_capture(cuda):
    cuda.cuStreamDestroy_v2(begin(cuda))
    cuda.cuCtxSynchronize()


CONFLICTS = {
    "cuEventQuery": (907, lambda cuda, stream: [record(cuda, stream)]),
    "cuEventSynchronize": (907, lambda cuda, stream: [record(cuda, stream)]),
    "cuStreamQuery": (900, lambda cuda, stream: [stream]),
    "cuStreamSynchronize": (900, lambda cuda, stream: [stream]),
    "cuCtxSynchronize": (900, lambda cuda, stream: []),
    "cuCtxRecordEvent": (900, lambda cuda, _: [cuda.get("cuCtxGetCurrent"), record(cuda, 1)]),
    "cuCtxWaitEvent": (900, lambda cuda, _: [cuda.get("cuCtxGetCurrent"), record(cuda, 1)]),
    "cuStreamWaitEvent": (905, lambda cuda, stream: [stream, record(cuda, 1), 0]),
}


@pytest.mark.parametrize("name", CONFLICTS)
def test_some_calls_conflict_even_with_a_relaxed_capture(cuda, name):
    code, arguments = CONFLICTS[name]
    stream = begin(cuda, RELAXED_CAPTURE)
    exchange_mode(cuda, RELAXED_CAPTURE)
    with refused(cuda, code, "capture"):
        getattr(cuda, name)(*arguments(cuda, stream))
    assert_invalidated(cuda, stream)


def test_a_captured_event_is_unusable_until_it_is_recorded_again(cuda):
    stream = cuda.new_stream()
    with cuda.capturing(stream):
        event = record(cuda, stream)
    with refused(cuda, 907, "capture"):
        cuda.cuEventQuery(event)
    with refused(cuda, 907, "has ended"):
        cuda.cuStreamWaitEvent(stream, event, 0)
    cuda.cuEventRecord(event, stream)
    cuda.cuEventSynchronize(event)


@pytest.mark.parametrize("joined", ["after its work", "before its work", "never"])
def test_a_stream_that_enters_a_capture_must_be_joined_back(cuda, joined):
    address, side = cuda.allocate(1), cuda.new_stream()
    stream = begin(cuda)
    cuda.cuStreamWaitEvent(side, record(cuda, stream), 0)
    assert status(cuda, side) == ACTIVE
    if joined == "before its work":
        cuda.cuStreamWaitEvent(stream, record(cuda, side), 0)
    cuda.cuMemsetD8Async(address, 1, 1, side)
    if joined == "after its work":
        cuda.cuStreamWaitEvent(stream, record(cuda, side), 0)
        assert cuda.end_capture(stream)
    else:
        with refused(cuda, 904, "not joined"):
            cuda.end_capture(stream)
    assert cuda.read(address, 1, side) != 1


def test_captures_cannot_merge(cuda):
    first, second = begin(cuda), begin(cuda)
    with refused(cuda, 902, "merge"):
        cuda.cuStreamWaitEvent(first, record(cuda, second), 0)
    assert_invalidated(cuda, first)
    assert_invalidated(cuda, second)


@pytest.mark.parametrize("use", [record, lambda cuda, stream: cuda.cuStreamSynchronize(stream)])
def test_a_blocking_streams_capture_takes_the_legacy_stream_away(cuda, use):
    with cuda.capturing(cuda.new_stream(), RELAXED_CAPTURE):
        assert status(cuda, LEGACY_STREAM) == NONE
        use(cuda, LEGACY_STREAM)
    stream = begin(cuda, RELAXED_CAPTURE, blocking=True)
    with refused(cuda, 906):
        status(cuda, LEGACY_STREAM)
    use(cuda, PER_THREAD_STREAM)
    with cuda.context(1):
        use(cuda, LEGACY_STREAM)
    assert status(cuda, stream) == ACTIVE
    with refused(cuda, 906, "legacy"):
        use(cuda, LEGACY_STREAM)
    assert_invalidated(cuda, stream)


def test_the_legacy_stream_cannot_enter_a_capture(cuda):
    stream = begin(cuda)
    with refused(cuda, 906, "cannot join"):
        cuda.cuStreamWaitEvent(LEGACY_STREAM, record(cuda, stream), 0)
    assert_invalidated(cuda, stream)


UNSAFE = {
    "cuMemAlloc_v2": lambda cuda: [ctypes.byref(ctypes.c_uint64()), 8],
    "cuMemAllocManaged": lambda cuda: [ctypes.byref(ctypes.c_uint64()), 8, 1],
    "cuMemHostAlloc": lambda cuda: [ctypes.byref(ctypes.c_uint64()), 8, 0],
    "cuMemFree_v2": lambda cuda: [cuda.allocate(8)],
    "cuMemFreeHost": lambda cuda: [cuda.get("cuMemHostAlloc", 8, 0)],
    "cuEventQuery": lambda cuda: [cuda.get("cuEventCreate", 2)],
    "cuEventSynchronize": lambda cuda: [cuda.get("cuEventCreate", 2)],
    "cuStreamQuery": lambda cuda: [cuda.new_stream()],
    "cuStreamSynchronize": lambda cuda: [cuda.new_stream()],
}


@pytest.mark.parametrize("name", UNSAFE)
def test_unsafe_calls_need_the_relaxed_mode(cuda, name):
    arguments = UNSAFE[name](cuda)
    stream = begin(cuda)
    with refused(cuda, 900, "unsafe"):
        getattr(cuda, name)(*arguments)
    assert_invalidated(cuda, stream)
    with cuda.capturing(stream):
        assert exchange_mode(cuda, RELAXED_CAPTURE) == GLOBAL_CAPTURE
        getattr(cuda, name)(*arguments)


@pytest.mark.parametrize(
    ("capture_mode", "thread_mode", "same_thread", "allowed"),
    [
        (GLOBAL_CAPTURE, GLOBAL_CAPTURE, False, False),
        (GLOBAL_CAPTURE, THREAD_LOCAL_CAPTURE, False, True),
        (GLOBAL_CAPTURE, THREAD_LOCAL_CAPTURE, True, False),
        (THREAD_LOCAL_CAPTURE, GLOBAL_CAPTURE, False, True),
        (THREAD_LOCAL_CAPTURE, GLOBAL_CAPTURE, True, False),
        (RELAXED_CAPTURE, GLOBAL_CAPTURE, True, True),
    ],
)
def test_modes_decide_who_may_be_unsafe(cuda, capture_mode, thread_mode, same_thread, allowed):
    def allocate():
        exchange_mode(cuda, thread_mode)
        cuda.allocate(8)

    attempt = allocate if same_thread else lambda: on_another_thread(cuda, allocate)
    stream = begin(cuda, capture_mode)
    if allowed:
        attempt()
        assert cuda.end_capture(stream)
    else:
        with refused(cuda, 900, "unsafe"):
            attempt()
        assert_invalidated(cuda, stream)


@pytest.mark.parametrize("code", [401, *range(900, 909)])
def test_capture_errors_have_names(cuda, code):
    name = ctypes.c_char_p()
    cuda.cuGetErrorName(code, ctypes.byref(name))
    assert name.value.startswith(b"CUDA_ERROR_")


def test_a_context_event_covers_earlier_work_even_of_destroyed_streams(cuda):
    address, event = cuda.allocate(3), cuda.get("cuEventCreate", 2)
    live, destroyed = cuda.new_stream(), cuda.new_stream()
    cuda.cuMemsetD8Async(address, 1, 1, live)
    cuda.cuMemsetD8Async(address + 1, 1, 1, destroyed)
    cuda.cuStreamDestroy_v2(destroyed)
    cuda.cuCtxRecordEvent(cuda.get("cuCtxGetCurrent"), event)
    cuda.cuMemsetD8Async(address + 2, 1, 1, live)
    assert 1 not in cuda.read(address, 3)
    cuda.cuEventSynchronize(event)
    assert (cuda.read(address, 3) == 1).tolist() == [True, True, False]
    with cuda.context(1) as other, refused(cuda, 400, "another context"):
        cuda.cuCtxRecordEvent(other, event)


@pytest.mark.parametrize("stream_is_new", [False, True])
def test_a_context_wait_holds_back_all_later_work(cuda, stream_is_new):
    address, writer, reader = cuda.allocate(1), cuda.new_stream(), cuda.new_stream()
    cuda.cuMemsetD8Async(address, 1, 1, writer)
    cuda.cuCtxWaitEvent(cuda.get("cuCtxGetCurrent"), record(cuda, writer))
    assert cuda.read(address, 1, cuda.new_stream() if stream_is_new else reader) == 1
