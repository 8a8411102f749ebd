"""Queues, events, and the ordering that callers get without asking."""

import collections
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import devferry as dv
from support import assert_same, late_event, noise, ramp, run_python, stall


def test_idle_queue(device):
    queue = dv.Queue(str(device))
    event = queue.record()
    event.synchronize()
    event.synchronize()
    queue.wait(event)
    queue.synchronize()
    assert queue.device == device
    assert event.done is True


def test_a_call_with_a_queue_only_enqueues(device, queue):
    # Large enough that copying takes longer than enqueueing.
    nbytes = 1 << (26 if device.backend == "cuda" else 22)
    src, dst = (dv.zeros(nbytes, "u1", device=device) for _ in range(2))
    for repeats in (4, 16, 64, 256):
        for _ in range(repeats):
            dv.copy(dst, src, queue=queue)
        if not queue.record().done:
            return
    pytest.fail("the queue had always finished when the calls returned")


def test_work_runs_in_order(place):
    queue = dv.Queue(place["device"])
    array = dv.zeros(16, "i4", **place)
    stall(queue)
    snapshots = []
    for step in range(8):
        array.set(ramp(16) + step, queue=queue)
        snapshots.append(array.get(queue=queue))
    queue.synchronize()
    assert_same(np.array(snapshots), ramp(16) + ramp(8, 1))


def test_every_call_that_takes_a_queue(device, queue):
    stall(queue)
    first = dv.to_device(ramp(4, 6), queue=queue)
    second = first.T.copy("C", queue=queue)
    third = dv.zeros((6, 5), "i4", queue=queue)
    dv.copy(third[:, 1:], second, queue=queue)
    buffer = dv.Buffer.to_device(bytes(120), queue=queue)
    buffer.copy_from_device(third, queue=queue)
    buffer.copy_from_host(np.array([-1], "i4"), queue=queue)
    out = buffer.copy(queue=queue).copy_to_host(queue=queue)
    queue.synchronize()
    expected = np.zeros((6, 5), "i4")
    expected[0, 0], expected[:, 1:] = -1, ramp(4, 6).T
    assert_same(out.view("i4").reshape(6, 5), expected)


def test_event_covers_the_work_before_it(device, queue):
    array = dv.to_device(ramp(100), device=device)
    stall(queue)
    out = array.get(np.zeros(100, "i4"), queue=queue)
    event = queue.record()
    event.synchronize()
    assert event.done
    assert_same(out, ramp(100))


def test_polling_an_event_is_enough(device, queue):
    array = dv.to_device(ramp(100), device=device)
    stall(queue)
    out = array.get(np.zeros(100, "i4"), queue=queue)
    event, pause = queue.record(), threading.Event()
    assert any(event.done or pause.wait(0.001) for _ in range(60_000))
    assert_same(out, ramp(100))


def test_wait_crosses_devices(device, other, queue):
    array = dv.to_device(ramp(100), device=device)
    stall(queue)
    out = array.get(np.zeros(100, "i4"), queue=queue)
    event, second = queue.record(), dv.Queue(other)
    second.wait(event)
    second.synchronize()
    assert event.done
    assert_same(out, ramp(100))


def test_read_waits_for_another_queues_write(device, other, queue):
    array, second = dv.zeros(100, "i4", device=device), dv.Queue(other)
    stall(queue)
    array[40:60].set(ramp(20), queue=queue)
    out = array[50:70].copy(queue=second).get(queue=second)
    second.synchronize()
    assert out.tolist() == [*range(10, 20), *[0] * 10]


def test_write_waits_for_another_queues_read(device, other, queue):
    array, second = dv.to_device(ramp(100), device=device), dv.Queue(other)
    zeros = dv.zeros(100, "i4", device=other)
    stall(queue)
    out = array.get(queue=queue)
    dv.copy(array, zeros, queue=second)
    second.synchronize()
    queue.synchronize()
    assert_same(out, ramp(100))
    assert not array.get().any()


def test_write_waits_for_another_queues_write(device, other, queue):
    array, second = dv.zeros(100, "i4", device=device), dv.Queue(other)
    values = dv.to_device(ramp(100), device=other)
    stall(queue)
    array.set(-1, queue=queue)
    dv.copy(array, values, queue=second)
    second.synchronize()
    queue.synchronize()
    assert_same(array, ramp(100))


def test_ordering_follows_host_memory_across_imports(device, other, queue):
    relay, second = np.zeros(100, "i4"), dv.Queue(other)
    source = dv.to_device(ramp(100), device=device)
    stall(queue)
    source.get(relay, queue=queue)
    assert_same(dv.to_device(relay[10:], queue=second), ramp(100)[10:])


READERS = {
    "get": lambda a: a.get().tobytes(),
    "tobytes": lambda a: a.tobytes(),
    "item": lambda a: bytes(a[i].item() for i in range(4)),
    "copy": lambda a: a.copy().tobytes(),
    "bytes": lambda a: bytes(a.buffer),
    "second-buffer": lambda a: dv.Buffer(a).tobytes(),
    "pickle": lambda a: pickle.loads(pickle.dumps(a, 5)).tobytes(),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_blocking_read_waits_for_a_pending_write(place, read):
    array, queue = dv.zeros(4, "u1", **place), dv.Queue(place["device"])
    stall(queue)
    array.set([1, 2, 3, 4], queue=queue)
    assert read(array) == b"\1\2\3\4"


def test_blocking_write_waits_for_a_pending_read(place):
    array, queue = dv.to_device(ramp(100), **place), dv.Queue(place["device"])
    stall(queue)
    out = array.get(queue=queue)
    array.buffer.fill(0)
    queue.synchronize()
    assert_same(out, ramp(100))


def test_blocking_upload_has_finished_with_its_source(place):
    host = ramp(100_000)
    array = dv.to_device(host, **place)
    host[:] = 0
    assert_same(array, ramp(100_000))


def test_random_work_on_many_queues_acts_as_if_in_program_order(targets):
    rng = np.random.default_rng(0)
    hosts = [noise(256, seed=seed) for seed in range(len(targets))]
    arrays = [dv.to_device(host, device=each) for host, each in zip(hosts, targets, strict=True)]
    queues = [[dv.Queue(each), dv.Queue(each), None] for each in targets]
    for _ in range(400):
        dst, src = rng.integers(len(targets), size=2)
        to, start = (slice(at, at + 32) for at in rng.integers(224, size=2))
        queue = queues[rng.choice([dst, src])][rng.choice(3, p=[0.48, 0.48, 0.04])]
        dv.copy(arrays[dst][to], arrays[src][start], queue=queue)
        hosts[dst][to] = hosts[src][start].copy()
    for array, host in zip(arrays, hosts, strict=True):
        assert_same(array, host)


@pytest.mark.parametrize("shared_queue", [False, True])
def test_threads_write_interleaved_columns(device, queue, shared_queue):
    array = dv.zeros((64, 4), "i4", device=device)

    def write(column):
        for step in range(10):
            array[:, column].set(
                ramp(64, 4)[:, column] + step, queue=queue if shared_queue else None
            )

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(4)))
    assert_same(array, ramp(64, 4) + 9)


def test_threads_copy_between_two_arrays_in_opposite_directions(device):
    """Each thread needs both arrays, and the spans of all their views overlap."""
    arrays = [dv.to_device(ramp(64, 4) * sign, device=device) for sign in (1, -1)]

    def copy_column(column):
        for _ in range(20):
            dv.copy(arrays[column % 2][::-1, column], arrays[1 - column % 2][:, column])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(copy_column, range(4)))
    assert_same(arrays[0][:, ::2], -ramp(64, 4)[::-1, ::2])
    assert_same(arrays[1][:, 1::2], ramp(64, 4)[::-1, 1::2])


def lets_other_threads_run(call):
    """Timed thread switches are off, so a second thread runs only if `call` releases the GIL."""
    gate, ran = threading.Lock(), []
    gate.acquire()
    thread = threading.Thread(target=lambda: ran.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread.start()
        gate.release()
        for _ in range(500):
            call()
            if ran:
                return True
        return False
    finally:
        sys.setswitchinterval(interval)
        thread.join()


BLOCKING = {
    "copy": lambda array, host: dv.copy(array, host),
    "get": lambda array, host: array.get(host),
    "set": lambda array, host: array.set(host),
    "to_device": lambda array, host: dv.to_device(host, device=array.device),
    "Array.copy": lambda array, _: array.copy(),
    "Buffer.fill": lambda array, _: array.buffer.fill(1),
    "Buffer.tobytes": lambda array, _: array.buffer.tobytes(),
    "Buffer.copy_to_host": lambda array, host: array.buffer.copy_to_host(host),
    "Buffer.copy_from_host": lambda array, host: array.buffer.copy_from_host(host),
}


@pytest.mark.parametrize("call", BLOCKING.values(), ids=BLOCKING)
def test_blocking_calls_release_the_gil(device, call):
    host = np.ones(1 << 22, "u1")
    array = dv.to_device(host, device=device)
    assert lets_other_threads_run(lambda: call(array, host))


@pytest.mark.parametrize("waiter", [lambda queue: queue, dv.Queue.record], ids=["queue", "event"])
def test_synchronize_releases_the_gil(queue, waiter):
    def wait_releases_it():
        # Not `stall`, which takes no time on the driver double. This releases the GIL too, so it
        # stays outside the observed call.
        queue.wait(late_event())
        return lets_other_threads_run(waiter(queue).synchronize)

    # The event may be done before the wait begins.
    assert any(wait_releases_it() for _ in range(50))


def test_a_cast_waits_for_a_queued_write_of_its_source(device, queue):
    source, host = dv.to_device(ramp(9), device=device), np.zeros(9, "i4")
    target = dv.empty(9, "f8", device=device)
    stall(queue)
    source.get(host, queue=queue)
    target.set(host, queue=queue)
    assert_same(target, ramp(9, dtype="f8"))


class Lazy:
    """Exposes its array only through `__array__`."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array.copy()


class Forwarding:
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return self.array[index]


def set_from(value, queue):
    out = dv.zeros((1, 4), "f4", device=queue.device)
    out.set(value, queue=queue)
    return out


@dv.vectorize("float32(float32)")
def negate(x):
    return -x


WRAPPINGS = {
    "list": lambda host: [host],
    "tuple": lambda host: (host,),
    "deque": lambda host: [collections.deque(host[i, ...] for i in range(4))],
    "elements": lambda host: [[host[i, ...] for i in range(4)]],
    "sequence": lambda host: [Forwarding(host)],
    "memoryview": lambda host: [memoryview(host)],
    "view": lambda host: [dv.view(host)],
    "__array__": lambda host: Lazy(host[None]),
    "__array__ in a list": lambda host: [Lazy(host)],
}


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
@pytest.mark.parametrize(
    "read",
    [
        lambda value, queue: dv.to_device(value, queue=queue),
        lambda value, queue: negate(negate(value, device=queue.device), queue=queue),
        set_from,
    ],
    ids=["to_device", "ufunc", "set"],
)
def test_a_pending_download_is_waited_for_however_it_is_wrapped(device, queue, wrap, read):
    ones, host = dv.to_device(np.ones(4, "f4"), device=device), np.zeros(4, "f4")
    read(wrap(host), queue)  # Compiles first, because that takes longer than the stall.
    stall(queue)
    ones.get(host, queue=queue)
    assert_same(read(wrap(host), queue), np.ones((1, 4), "f4"))


def test_a_record_is_a_view_that_a_pending_download_changes(device, queue):
    host = np.zeros(1, "i4, f4")
    ones = dv.to_device(np.ones_like(host), device=device)
    stall(queue)
    ones.get(host, queue=queue)
    assert dv.to_device([host[0]], device=device).get().tolist() == [(1, 1.0)]


def test_pack_waits_for_a_pending_download(device, queue):
    ones, host = dv.to_device(np.ones(4, "f4"), device=device), np.zeros(4, "f4")
    stall(queue)
    ones.get(host, queue=queue)
    assert_same(dv.pack([np.zeros(3, "V0"), [host]]).unpack()[1][0], np.ones(4, "f4"))


def test_rows_and_columns_on_two_queues_keep_their_order(device, queue):
    size, second = 24, dv.Queue(device)
    source = dv.to_device(ramp(size, size), device=device)
    middle, out = (dv.zeros((size, size), "i4", device=device) for _ in range(2))
    stall(queue)
    for row in range(size):
        dv.copy(middle[row], source[row], queue=queue)
    for column in range(size):
        dv.copy(out[column], middle[:, column], queue=second)
        middle[:, column].set(-1, queue=queue)
    assert_same(out, ramp(size, size).T)
    assert_same(middle, np.full((size, size), -1, "i4"))


def test_a_queue_that_cannot_start_its_thread_loses_nothing():
    code = """
        import resource
        queue, array = dv.Queue("cpu"), dv.to_device([1, 2], device="cpu")
        pages = int(open("/proc/self/statm").read().split()[0])
        limits = resource.getrlimit(resource.RLIMIT_AS)
        # There is no room for a thread's stack.
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize(), limits[1]))
        try:
            dv.copy(array, array[::-1], queue=queue)
        except dv.DeviceError as error:
            resource.setrlimit(resource.RLIMIT_AS, limits)
            print("cannot start its thread" in str(error), array.get())
        array.set(8, queue=queue)
        queue.synchronize()
        print(array.get())
    """
    assert run_python(code) == "True [1 2]\n[8 8]"


@pytest.mark.parametrize("report", ["queue", "queue.record()"])
@pytest.mark.parametrize("dtype", ["i4", {"a": ("i4", 0), "b": ("i4", 8)}], ids=["plain", "padded"])
def test_a_queued_copy_that_gets_no_staging_loses_nothing(dtype, report):
    code = f"""
        import resource
        dtype = np.dtype({dtype!r})
        queue, source = dv.Queue("cpu"), np.ones(1 << 23, dtype)[::2]
        array = dv.zeros(source.shape, dtype, device="delayed:0")
        dv.copy(np.zeros(1), np.ones(1), queue=queue)
        queue.synchronize()
        pages = int(open("/proc/self/statm").read().split()[0])
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, ((pages + 50) * resource.getpagesize(), limits[1]))
        dv.copy(array, source, queue=queue)
        try:
            {report}.synchronize()
        except dv.OutOfMemoryError:
            resource.setrlimit(resource.RLIMIT_AS, limits)
            print(np.count_nonzero(array.get()))
    """
    # A per-thread malloc arena would have reserved address space, so allocating would succeed.
    assert run_python(code, env={"MALLOC_ARENA_MAX": "1"}) == "0"
