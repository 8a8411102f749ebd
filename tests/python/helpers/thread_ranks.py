"""Ranks that are threads of this process, over a test double of a communicator.

They run all of devferry's own part in a collective save, and start in no time. The tests in
`multiprocess` use real ranks.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

import devferry as dv
from devferry import _saving


class ThreadGroup:
    def __init__(self, rank, board, barrier):
        self.rank, self.size = rank, len(board)
        self._board, self._barrier = board, barrier

    def all_gather(self, message):
        self._board[self.rank] = message
        self._barrier.wait()
        gathered = list(self._board)
        self._barrier.wait()
        return gathered


def on_ranks(size, work):
    """Calls `work(group)` on each rank. Returns what each returned or raised."""
    board, barrier = [None] * size, threading.Barrier(size, timeout=60)
    # No rank ends before all have started, so each has a thread of its own.
    start = threading.Barrier(size)

    def run(rank):
        start.wait()
        return work(ThreadGroup(rank, board, barrier))

    with (
        mock.patch.object(_saving, "link_to", lambda group, **_: group),
        ThreadPoolExecutor(size) as pool,
    ):
        futures = [pool.submit(run, rank) for rank in range(size)]
        return [future.exception() or future.result() for future in futures]


def try_save(folder, trees, **options):
    return on_ranks(
        len(trees), lambda group: dv.save(folder, trees[group.rank], group=group, **options)
    )


def save_trees(folder, trees, **options):
    """Saves one tree from each rank."""
    for error in try_save(folder, trees, **options):
        if error is not None:
            raise error


def shard_of(whole, *box):
    """`box` has a slice for each leading axis."""
    offset = [part.start or 0 for part in box] + [0] * (whole.ndim - len(box))
    return dv.Shard(whole[(*box, ...)], shape=whole.shape, offset=offset)


def cut(whole, rank, size, axis=0):
    """A rank's shard when `whole` is cut as evenly as possible."""
    start, stop = np.array([rank, rank + 1]) * whole.shape[axis] // size
    return shard_of(whole, *[slice(None)] * axis, slice(start, stop))


def save_cut(folder, size, axis=0, **arrays):
    trees = [{name: cut(a, rank, size, axis) for name, a in arrays.items()} for rank in range(size)]
    save_trees(folder, trees)


def rank_files(folder):
    return sorted(folder.glob("rank-*"))
