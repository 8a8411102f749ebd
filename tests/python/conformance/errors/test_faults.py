"""Failing drivers, Ctrl-C, many threads, long runs and very large offsets."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import devferry as dv
from devferry import lang
from support import HELPERS, assert_same, ramp, run, run_python

# Calls that driver_faults.py must reach, among others, for each back end.
DRIVER_CALLS = {
    "opencl": {"clCreateBuffer", "clEnqueueNDRangeKernel", "clFinish", "clBuildProgram"},
    "cuda": {"cuMemAlloc_v2", "cuLaunchKernel", "cuMemcpyAsync", "cuModuleLoadData"},
    "sycl": {"DPCTLaligned_alloc_device", "DPCTLQueue_SubmitNDRange", "DPCTLQueue_Memcpy"},
}


def test_any_driver_call_may_fail(targets, tmp_path):
    devices = [each for each in targets if each.backend in DRIVER_CALLS]
    if not devices:
        pytest.skip("no target has a driver")
    for device in devices:
        printed = run(sys.executable, HELPERS / "driver_faults.py", device, tmp_path)
        assert set(printed.split()) >= DRIVER_CALLS[device.backend]


# Blocks `gate`, and all work on `flag`, behind a `cpu` kernel that spins until `flag` is set.
HELD_QUEUE = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be inherited as ignored.
        spin = dv.Kernel(
            "DV_KERNEL void spin(int* flag) { while (*(volatile int*)flag == 0) {} }",
            "spin", "void(int32*)", language="portable",
        )
        flag, gate, queue = np.zeros(1 << 22, "i4"), dv.Queue("cpu"), dv.Queue(sys.argv[1])
        array = dv.zeros(1, "i4", device=sys.argv[1])
        spin[1, 1, gate](dv.view(flag))
        def press_ctrl_c():
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
"""


def test_ctrl_c_interrupts_a_wait_and_loses_no_work(device, tmp_path):
    printed = run_python(
        HELD_QUEUE
        + """
        host = dv.view(flag)[:1]
        dv.save(sys.argv[2], {"flag": np.ones_like(flag)}, durable=False)
        waits = [
            gate.synchronize,
            gate.record().synchronize,
            lambda: array.set(host),
            lambda: pickle.dumps(host),
            lambda: memoryview(host),
            lambda: np.asarray(host),
            lambda: dv.save(sys.argv[2], flag),
            lambda: dv.open(sys.argv[2])["flag"].read_into(flag),
        ]
        for wait in waits:
            try:
                press_ctrl_c()
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        print(array.item())
        flag[0] = 7
        array.set(host, queue=queue)
        queue.synchronize()
        print(array.item())
        """,
        device,
        tmp_path / "state.safetensors",
    )
    assert printed.split() == ["interrupted"] * 8 + ["0", "7"]


def test_ctrl_c_ends_the_wait_at_exit():
    code = "import os, sys, numpy as np, devferry as dv\nif True:" + HELD_QUEUE
    code += """
        def insist():
            while not threading.Event().wait(0.1):
                if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
                    os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=insist, daemon=True).start()
        print("leaving")
    """
    with pytest.raises(AssertionError, match=r"exit status -2\s+leaving"):
        run(sys.executable, "-c", code, "cpu")


def add_one(values):
    i = lang.grid(1)
    if i < values.shape[0]:
        values[i] += 1


def test_threads_share_a_buffer_queues_a_pool_and_a_kernel(device):
    threads, rounds = 6, 10
    kernel, pool = dv.jit(add_one), dv.Pool(device)
    queues = [None, dv.Queue(device), dv.Queue(device)]
    rows = dv.zeros((threads, 64), "i4", device=device)

    def work(index):
        for turn in range(rounds):
            queue = queues[(index + turn) % len(queues)]
            scratch = rows[index].copy(allocator=pool, queue=queue)
            kernel[1, 64, queue](scratch)
            rows[index].set(pickle.loads(pickle.dumps(scratch)), queue=queue)

    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(work, range(threads)))
    assert_same(rows, np.full(rows.shape, rounds, "i4"))
    for queue in queues[1:]:
        queue.synchronize()
    assert pool.active_bytes == 0


@pytest.mark.slow
def test_memory_stays_flat(device):
    printed = run_python(
        """
        import ctypes, gc
        class Heap(ctypes.Structure):
            names = "a b c d mapped f g used i j".split()
            _fields_ = [(name, ctypes.c_size_t) for name in names]
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = Heap
        kernel = dv.jit("def bump(a):\\n    a[0] += 1")
        host, queue = np.zeros(64, "i4"), dv.Queue(sys.argv[1])

        def bytes_in_use_after(cycles):
            for _ in range(cycles):
                array = pickle.loads(pickle.dumps(dv.to_device(host, queue=queue)))
                kernel[1, 1, queue](array)
                assert array[0].item() == 1
            queue.synchronize()
            gc.collect()
            heap = mallinfo()
            return heap.used + heap.mapped

        before = bytes_in_use_after(100)
        print(bytes_in_use_after(100_000) - before)
        """,
        device,
        env={"PYTHONMALLOC": "malloc"},
        timeout=1200,
    )
    assert int(printed) < 200_000  # A leak of one block on each cycle would be 3.2 MB or more.


@pytest.mark.slow
def test_offsets_past_four_gibibytes(device):
    far = 2**32 + 4096
    array = dv.empty(far // 4 + 1024, "i4", device=device)
    head, tail = array[:2048].reshape(32, 64), array[-1024:].reshape(32, 32)
    head.fill(-1)
    tail.set(ramp(32, 32))
    dv.jit(add_one)[1, 32](tail[5])
    ends = array[1024 :: far // 4 - 1024]
    dv.jit(add_one)[1, 2](ends)
    expected = ramp(32, 32)
    expected[5] += 1
    expected[0, 0] += 1
    assert ends.get().tolist() == [0, 1]
    assert_same(tail.T.copy(order="C"), expected.T)
    assert_same(tail[::-1, ::3], expected[::-1, ::3])
    assert_same(dv.pack(tail).unpack(), expected)
    assert np.count_nonzero(head.get() != -1) == 1
