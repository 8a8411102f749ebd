"""What stays alive, for how long, and what happens at fork and exit."""

import gc
import weakref

import numpy as np
import pytest

import devferry as dv
from support import assert_same, is_freed, ramp, run_python, stall, without_drivers

HOLDERS = {
    "view": dv.view,
    "slice": lambda x: dv.view(x)[1:].T,
    "Buffer": dv.Buffer,
    "from_dlpack": dv.from_dlpack,
    "from_pointer": lambda x: dv.Buffer.from_pointer(x.ctypes.data, 4, device="cpu", owner=x),
    "allocator": lambda x: dv.empty(4, "u1", allocator=lambda _: x),
    "memoryview": lambda x: memoryview(dv.view(x)),
    "asarray": lambda x: np.asarray(dv.view(x)),
    "capsule": lambda x: dv.view(x).__dlpack__(max_version=(1, 0)),
    "legacy-capsule": lambda x: dv.view(x).__dlpack__(),
    "consumed-capsule": lambda x: np.from_dlpack(dv.view(x)),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_exporter_lives_exactly_as_long_as_its_users(hold):
    exporter = np.zeros(100, "u1")
    reference, holder = weakref.ref(exporter), hold(exporter)
    del exporter
    assert not is_freed(reference)
    del holder
    assert is_freed(reference)


def test_borrowed_bytearray_cannot_be_resized():
    data = bytearray(8)
    array = dv.view(data)
    with pytest.raises(BufferError):
        data.clear()
    del array
    data.clear()
    assert not data


def test_view_outlives_its_parent(place):
    tail = dv.to_device(ramp(100_000), **place)[-3:]
    dv.zeros(100_000, "i4", **place)
    assert_same(tail, ramp(100_000)[-3:])


def test_cycle_through_a_subclass_is_collected(device):
    class Node(dv.Buffer):
        pass

    pool = dv.Pool(device)
    buffer = Node(64, allocator=pool)
    buffer.array = dv.Array(16, "i4", buffer=buffer)[1:]
    assert pool.active_bytes >= 64
    del buffer
    gc.collect()
    assert pool.active_bytes == 0


@pytest.mark.parametrize("direction", ["set", "get"])
def test_queue_keeps_host_operands_until_their_work_ends(device, queue, direction):
    array, host = dv.zeros(100_000, "i4", device=device), np.ones(100_000, "i4")
    reference = weakref.ref(host)
    stall(queue)
    getattr(array, direction)(host, queue=queue)
    del host
    bystander = np.full(100_000, 7, "i4")
    queue.synchronize()
    assert is_freed(reference)
    assert (bystander == 7).all()
    assert (array.get() == (direction == "set")).all()


def test_queue_keeps_device_operands(place):
    queue = dv.Queue(place["device"])
    source = dv.to_device(ramp(100_000), **place)
    stall(queue)
    out = source.get(queue=queue)
    del source
    dv.zeros(100_000, "i4", **place)
    queue.synchronize()
    assert_same(out, ramp(100_000))


def test_work_and_events_outlive_their_queue(device):
    array, queue = dv.zeros(100, "i4", device=device), dv.Queue(device)
    stall(queue)
    array.set(ramp(100), queue=queue)
    event = queue.record()
    del queue
    event.synchronize()
    assert_same(array, ramp(100))


def test_operands_finalizer_may_call_devferry(device, queue):
    array, host, seen = dv.zeros(4, "i4", device=device), np.ones(4, "i4"), []
    weakref.finalize(host, lambda: seen.append(array.get(queue=queue)))
    stall(queue)
    array.set(host, queue=queue)
    del host
    queue.synchronize()
    queue.synchronize()
    assert_same(np.array(seen), np.ones((1, 4), "i4"))


def test_exit_with_pending_work_and_live_defaults_is_clean(device):
    printed = run_python(
        """
        os.dup2(1, 2)
        queue, pool = dv.Queue(sys.argv[1]), dv.Pool(sys.argv[1])
        dv.set_default(queue=queue, allocator=lambda nbytes: pool(nbytes))
        array, exported = dv.zeros(1 << 20, "i4"), np.from_dlpack(dv.view(np.ones(3)))
        for _ in range(20):
            array.set(np.ones(1 << 20, "i4"), queue=queue)
            array.get(queue=queue)
        print("done")
        """,
        device,
    )
    assert printed == "done"


def test_import_and_cpu_work_open_no_driver():
    printed = run_python(
        """
        pickle.loads(pickle.dumps(dv.to_device(np.ones((3, 4)), device="cpu").T.copy())).get()
        with open("/proc/self/maps") as maps:
            print([line for line in maps if "libOpenCL" in line or "libcuda" in line])
        """
    )
    assert printed == "[]"


def test_cpu_works_where_there_is_no_driver(tmp_path):
    printed = run_python(
        """
        print(dv.to_device([1, 2], device="cpu").get().tolist())
        try:
            dv.Device("opencl")
        except dv.DeviceError as error:
            print(error)
        """,
        env=without_drivers(tmp_path),
    )
    values, message = printed.split("\n", 1)
    assert values == "[1, 2]"
    assert all(word in message for word in ("opencl", "cpu"))


# Runs `child` in a fork, where an alarm turns a hang into a failure.
FORK = """
        import signal, traceback
        if (pid := os.fork()) == 0:
            signal.alarm(30)
            try:
                child()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            sys.exit(0)
        assert os.waitpid(pid, 0)[1] == 0
"""


def test_cpu_keeps_working_after_fork(device):
    printed = run_python(
        """
        host = np.arange(1 << 22, dtype="i4").reshape(2048, 2048)
        foreign = dv.to_device(host, device=sys.argv[1])
        dv.devices()  # Opens every driver, or the child could open a GPU as its default device.
        pool, queue = dv.Pool("cpu"), dv.Queue("cpu")
        array = dv.to_device(host, allocator=pool)
        array.T.copy("C", queue=queue)
        queue.synchronize()

        def child():
            for each in (None, queue, dv.Queue("cpu")):
                turned = array.T.copy("C", queue=each, allocator=pool)
                assert np.array_equal(turned.get(), host.T)
            print("child", dv.zeros(1, "u1").device)
        """
        + FORK
        + "        print('parent', np.array_equal(foreign.get(), host))",
        device,
    )
    assert printed.split() == ["child", "cpu", "parent", "True"]


def test_fork_with_work_pending_neither_hangs_nor_gives_stale_values():
    printed = run_python(
        """
        queue, array = dv.Queue("cpu"), dv.zeros(1 << 24, "u1", device="cpu")
        for value in range(1, 21):
            array.set(value, queue=queue)

        def child():
            # `fork` waits for the queued work, because the child has no threads to run it.
            assert (array.get() == 20).all()
        """
        + FORK
        + "        print((array.get() == 20).all())"
    )
    assert printed == "True"


def test_an_opened_driver_refuses_every_use_after_fork(device):
    printed = run_python(
        """
        spec = sys.argv[1]
        array, queue, pool = dv.to_device([1, 2, 3], device=spec), dv.Queue(spec), dv.Pool(spec)
        queue.synchronize()
        uses = [
            array.get,
            array.copy,
            queue.record,
            lambda: array.fill(0),
            lambda: pickle.dumps(array),
            lambda: pool(8),
            lambda: dv.Buffer(8, device=spec),
            lambda: dv.Queue(spec),
        ]

        def child():
            for use in uses:
                try:
                    use()
                    print("works")
                except dv.DeviceError as error:
                    print("refuses" if "fork" in str(error) else error)
        """
        + FORK
        + "        assert array.get().tolist() == [1, 2, 3]",
        device,
    )
    assert printed.split() == ["works" if device.backend == "cpu" else "refuses"] * 8


def test_child_may_open_a_driver_that_the_parent_had_not(device):
    printed = run_python(
        """
        dv.zeros(3, "i4", device="cpu")

        def child():
            print(dv.to_device([1, 2, 3], device=sys.argv[1]).get().tolist())
        """
        + FORK,
        device,
    )
    assert printed == "[1, 2, 3]"


def test_daemon_threads_may_be_inside_a_call_at_exit(device):
    printed = run_python(
        """
        import itertools, threading
        host, started = np.zeros(1 << 16), threading.Barrier(3)
        # By default, an exception in a thread does not change the exit status.
        threading.excepthook = lambda failure: (threading.__excepthook__(failure), os._exit(1))

        def upload(queue):
            array = dv.to_device(host, device=sys.argv[1])
            for turn in itertools.count():
                array.set(host.copy(), queue=queue)
                array.get()
                if turn == 0:
                    started.wait()

        for queue in (None, dv.Queue(sys.argv[1])):
            threading.Thread(target=upload, args=(queue,), daemon=True).start()
        started.wait()
        print("leaving")
        """,
        device,
    )
    assert printed == "leaving"


@pytest.mark.parametrize("link", ["dv.Buffer(x)", "dv.view(np.asarray(x))"])
def test_a_long_chain_of_owners_is_freed(link):
    printed = run_python(
        f"""
        import weakref
        x = np.zeros(4, "u1")
        root = weakref.ref(x)
        for _ in range(100_000):
            x = {link}
        del x
        print(root())
        """
    )
    assert printed == "None"


def test_a_queued_download_reaches_a_forked_child(device):
    printed = run_python(
        """
        source = dv.to_device([1, 2, 3], device=sys.argv[1])
        target, queue = dv.zeros(3, source.dtype, device="cpu"), dv.Queue(sys.argv[1])
        dv.copy(target, source, queue=queue)
        if os.fork() == 0:
            print(target.get().tolist(), flush=True)
            os._exit(0)
        os.wait()
        """,
        device,
    )
    assert printed == "[1, 2, 3]"


def test_a_cycle_through_a_buffer_exporter_is_collected():
    class Exporter(bytearray):
        pass

    exporter = Exporter(8)
    exporter.view = dv.view(exporter)[2:]
    reference = weakref.ref(exporter)
    del exporter
    assert is_freed(reference)


@pytest.mark.parametrize(
    "share",
    [
        dv.view,
        dv.from_dlpack,
        lambda x: dv.view(x[2:]),
        lambda x: dv.view(dv.Buffer(x)),
        lambda x: dv.empty(4, "u1", allocator=lambda _: x),
    ],
)
def test_a_view_of_a_numpy_array_that_was_resized_by_force_raises(share):
    host = np.arange(4)
    array = share(host)
    host.resize(1 << 20, refcheck=False)
    for use in (array.get, lambda: array.fill(0), lambda: np.asarray(array)):
        with pytest.raises((ValueError, BufferError), match="view it again"):
            use()
