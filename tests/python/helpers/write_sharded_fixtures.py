"""Stores a manager's folder with one step of three ranks, which every later version must load.

usage: python write_sharded_fixtures.py ../../fixtures/sharded/VERSION

It refuses a folder that exists: stored files are never rewritten.
"""

import sys
from pathlib import Path

import numpy as np

import devferry as dv
from devferry._shards import SeveralBoxes
from support import ramp
from thread_ranks import cut, on_ranks

WHOLE = ramp(6, 2)


def state_of(rank):
    """Has a tie, an order of axes, an empty shard, several boxes in a file, and a replica."""
    rows = cut(WHOLE, rank, 3)
    stripes = [(WHOLE[row : row + 1], (WHOLE.shape, (row, 0))) for row in (rank, rank + 3)]
    model = {
        "rows": rows,
        "tied": rows,
        "columns": cut(np.asfortranarray(WHOLE), rank, 3, axis=1),
        "stripes": SeveralBoxes(tuple(stripes)),
        "records": cut(WHOLE.astype([("a", "<i2"), ("b", "<f4")]), rank, 3),
        "replica": WHOLE.copy(),
    }
    return {"model": model, "own": {rank: np.array([rank])}, "step": 7, "betas": (0.9, 0.99)}


def save(group):
    with dv.CheckpointManager(sys.argv[1], group=group) as manager:
        manager.save(7, state_of(group.rank))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    assert on_ranks(3, save) == [None] * 3
