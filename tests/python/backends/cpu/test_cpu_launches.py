"""`cpu` splits a launch among threads. The caller is one, so its stack and signals matter."""

import numpy as np
import pytest

import devferry as dv
from support import run_python


@pytest.mark.parametrize("index", ["i, j, k", "k, i, j", "j, k, i"])
def test_every_thread_runs_once_whichever_axis_is_innermost(index):
    kernel = dv.jit(f"def count(a):\n    i, j, k = cuda.grid(3)\n    a[{index}] += 1")
    random = np.random.default_rng(0)
    for _ in range(200):
        grid = random.choice([1, 2, 3, 7, 13, 40], 3).tolist()
        block = random.integers(1, 4, 3).tolist()
        extents = dict(zip("ijk", np.multiply(grid, block).tolist(), strict=True))
        counts = np.zeros([extents[name] for name in index.split(", ")], "i4")
        kernel[tuple(grid), tuple(block)](dv.view(counts))
        assert (counts == 1).all(), (grid, block)


@pytest.mark.parametrize("stack_kib", [48, 128, 272, 1024])
def test_large_local_arrays_on_a_small_stack(stack_kib):
    printed = run_python(
        """
        import threading
        kernel = dv.jit(
            "def look_up(a):\\n"
            "    table = cuda.local.array(8000, np.int64)\\n"
            "    for i in range(8000):\\n"
            "        table[i] = a[1] * i\\n"
            "    a[0] = table[a[0]]"
        )
        kernel[1, 1](dv.zeros(2, "i8", device="cpu"))
        a = dv.to_device(np.array([7999, 3]), device="cpu")
        threading.stack_size(max(int(sys.argv[1]) * 1024, os.sysconf("SC_THREAD_STACK_MIN")))
        thread = threading.Thread(target=kernel[1, 1], args=(a,))
        thread.start()
        thread.join()
        print(a[0].item())
        """,
        str(stack_kib),
    )
    assert int(printed) == 3 * 7999


def test_signals_arrive_between_barriers():
    printed = run_python(
        """
        import signal
        kernel = dv.jit(
            "def rotate(a):\\n"
            "    i = cuda.threadIdx.x\\n"
            "    for _ in range(2001):\\n"
            "        value = a[(i + 1) % len(a)]\\n"
            "        cuda.syncthreads()\\n"
            "        a[i] = value\\n"
            "        cuda.syncthreads()"
        )
        a = dv.to_device(np.arange(100), device="cpu")
        kernel[1, 100](a)
        signals = []
        signal.signal(signal.SIGALRM, lambda *_: signals.append(None))
        signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
        for _ in range(20):
            kernel[1, 100](a)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(len(signals) > 0, np.array_equal(a.get(), np.roll(np.arange(100), -21)))
        """
    )
    assert printed == "True True"
