"""`multiprocessing`, `concurrent.futures` and joblib, which need nothing but pickle.

Each runs in an interpreter of its own, so that its servers and trackers end with the test.
"""

import sys

import joblib
import pytest

import devferry as dv
from support import assert_placed, assert_same, ramp, run

PROGRAM = """
import multiprocessing, os, sys
from concurrent.futures import ProcessPoolExecutor
import joblib
import numpy as np
import devferry as dv

def task(job):
    whole, part, packed, function = job
    part[0] = -1
    left, right = packed.unpack()
    right[0] = -2
    return function(whole), left, function.cache_info().compiled

def with_multiprocessing(context, jobs):
    with context.Pool(1) as pool:
        return pool.map(task, jobs)

def with_futures(context, jobs):
    with ProcessPoolExecutor(1, context) as pool:
        return list(pool.map(task, jobs))

def with_joblib(context, jobs):
    return joblib.Parallel(2, backend=context)(map(joblib.delayed(task), jobs))

def with_loky(context, jobs):
    # Everything is large enough for joblib to consider a memory map.
    return joblib.Parallel(2, max_nbytes=1)(map(joblib.delayed(task), jobs))

if __name__ == "__main__":
    @dv.vectorize(["int64(int64)"])
    def triple(x):
        return 3 * x

    method, caches, *engines = sys.argv[1:]
    jobs = []
    for spec in ("cpu", "opencl:0"):
        array = dv.to_device(np.arange(5), device=spec)
        triple(array)
        jobs.append((array, array[3:], dv.pack((array[:3], array[2:])), triple))
    for engine in engines:
        os.environ["DEVFERRY_CACHE_DIR"] = caches
        results = globals()[f"with_{engine}"](multiprocessing.get_context(method), jobs)
        for tripled, left, compiled in results:
            print(engine, tripled.device, tripled.get().tolist(), left.get().tolist(), compiled)
"""


@pytest.mark.parametrize(
    ("method", "engines"),
    [
        ("spawn", ["multiprocessing", "futures", "joblib", "loky"]),
        ("forkserver", ["multiprocessing", "futures", "joblib"]),
    ],
    ids=["spawn", "forkserver"],
)
def test_views_packs_and_kernels_go_there_and_back(method, engines, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    printed = run(sys.executable, tmp_path / "program.py", method, tmp_path / "empty", *engines)
    assert printed.splitlines() == [
        f"{engine} {spec} [0, 3, 6, -3, 12] [0, 1, -2] 0"
        for engine in engines
        for spec in ("cpu", "opencl:0")
    ]


def test_joblib_hashes_the_whole_buffer_and_stores(device, tmp_path):
    array = dv.to_device(ramp(3, 4), device=device)
    before = joblib.hash(array), joblib.hash(array[0]), joblib.hash(array[0].copy())
    assert joblib.hash(array.copy()) == before[0]
    array[2, 3] = -1
    assert joblib.hash(array) != before[0]
    assert joblib.hash(array[0]) != before[1]
    assert joblib.hash(array[0].copy()) == before[2]

    joblib.dump([array.T, dv.pack(array[:2])], tmp_path / "stored")
    transposed, packed = joblib.load(tmp_path / "stored")
    assert_same(transposed, array.get().T)
    assert_placed(transposed, device, "device")
    assert_same(packed.unpack(), ramp(2, 4))
