"""Stores training state, as one file and as shards, which every later version must restore.

usage: python write_restoring_fixtures.py ../../fixtures/restoring/VERSION

It refuses a folder that exists: stored files are never rewritten.
"""

import collections
import sys
from pathlib import Path

import jax
import numpy as np
import torch

import devferry as dv


def training_state():
    """Has an order of axes, a tie, `_metadata`, a counter, and a leaf of each origin."""
    weight = torch.arange(24.0).reshape(2, 3, 2, 2).to(memory_format=torch.channels_last)
    model = collections.OrderedDict(weight=weight, tied=weight)
    model._metadata = collections.OrderedDict({"": {"version": 3}})
    return {
        "model": model,
        "milestones": collections.Counter({5: 2}),
        "arrays": [np.arange(6).reshape(2, 3).T, jax.numpy.ones(2), jax.numpy.asarray(7), b"ab"],
        "key": jax.random.key(3, impl="rbg"),
        "texts": (Path("runs/a"), np.dtype(">f4"), torch.bfloat16, "plain"),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    dv.save(folder / "state.safetensors", training_state())
    dv.save(folder / "shards", training_state(), max_shard_size=100)
