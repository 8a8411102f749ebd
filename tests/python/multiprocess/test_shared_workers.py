"""`Shared` with the ways in which programs start their workers."""

import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import devferry as dv
from other_process import MIB, eventually
from support import run


def negate(handle):
    array = handle.open()
    array *= -1
    return dv.share(array[::2] * 2)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_take_handles_and_return_ones_that_they_drop(method):
    handles = [dv.share(np.arange(4) + i) for i in range(6)]
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        results = list(pool.map(negate, handles))
    for i, (handle, result) in enumerate(zip(handles, results, strict=True)):
        assert handle.open().tolist() == [-i, -i - 1, -i - 2, -i - 3]
        assert result.open().tolist() == [-2 * i, -2 * i - 4]


def put_and_end(results, value):
    results.put(dv.share(np.full(3, value)))


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_worker_may_end_right_after_it_has_sent_a_handle(method):
    context = multiprocessing.get_context(method)
    results = context.Queue()
    worker = context.Process(target=put_and_end, args=(results, 7))
    worker.start()
    assert eventually(lambda: not results.empty(), 120)
    worker.join(0.2)
    assert results.get().open().tolist() == [7, 7, 7]
    worker.join()


def read_all(handle, barrier, results):
    weights = handle.open(readonly=True)
    total = sum(int(array.sum()) for array in weights.values())
    barrier.wait()
    maps = Path("/proc/self/smaps").read_text()
    shares = re.findall(r"/memfd:devferry.*?\nPss: +(\d+)", maps, re.DOTALL)
    results.put((total, sum(map(int, shares)) * 1024))
    barrier.wait()


def test_four_workers_use_one_copy():
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(4, timeout=120), context.Queue()
    with dv.share({str(i): np.ones(8 * MIB, "u1") for i in range(4)}) as handle:
        arguments = (handle, barrier, results)
        workers = [context.Process(target=read_all, args=arguments) for _ in range(4)]
        for worker in workers:
            worker.start()
        totals, shares = zip(*(results.get(timeout=120) for _ in workers), strict=True)
    for worker in workers:
        worker.join()
    assert totals == (32 * MIB,) * 4
    # The kernel divides each page among those that map it: the workers, and this process.
    assert sum(shares) == pytest.approx(32 * MIB * 4 / 5, rel=0.02)


DATA_LOADER = """
import itertools, sys
import torch
import devferry as dv

class Rows(torch.utils.data.IterableDataset):
    def __init__(self, table):
        self.table = table

    def __iter__(self):
        table, worker = self.table.open(), torch.utils.data.get_worker_info()
        return iter(table[worker.id :: worker.num_workers])

def collate(rows):
    return dv.share(torch.stack(rows) * 2)

if __name__ == "__main__":
    table = torch.arange(4000.0).reshape(40, 100)
    loader = torch.utils.data.DataLoader(
        Rows(dv.share(table)), 4, num_workers=2, collate_fn=collate,
        multiprocessing_context=sys.argv[1],
    )
    batches = [handle.open() for handle in list(loader)]  # The workers have ended.
    print(torch.equal(torch.cat(batches).sort(0).values, table * 2))
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader(tmp_path, method):
    (tmp_path / "load.py").write_text(DATA_LOADER)
    assert run(sys.executable, tmp_path / "load.py", method).strip() == "True"
