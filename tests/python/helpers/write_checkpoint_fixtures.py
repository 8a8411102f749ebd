"""Stores a checkpoint and `Packed` pickles of this version, which every later version must load.

usage: python write_checkpoint_fixtures.py ../../fixtures/checkpoints/VERSION

It refuses a folder that exists: stored files are never rewritten. It needs OpenCL with SVM.
"""

import sys
from pathlib import Path

import numpy as np

import devferry as dv
import write_pickle_fixtures


def kernel():
    return dv.jit("void(intp[:])")("def store(a): a[0] = 7")


def checkpoint_tree(samples):
    line = np.arange(10, dtype="<f8")
    return {
        **{name: samples[name] for name in ("views", "dtypes")},
        "kinds": {f"{spec} {kind}": array for (spec, kind), array in samples["kinds"].items()},
        "span": [line.view("u1")[3:48], line[4:]],
        "blocks": np.arange(17_000, dtype="<i4"),
        "values": [None, True, -5, -(2**70), -0.0, float("nan"), 1 - 2j, "é\n", (), {}],
        "keys": {"a.b": 1, "重み": 2, 3: (np.float16(1.5),), 2**64: []},
        "kernel": kernel(),
    }


def store(folder):
    samples = write_pickle_fixtures.samples()
    folder.mkdir(parents=True)
    dv.save(folder / "state.safetensors", checkpoint_tree(samples), metadata={"run": "first"})
    packed = dv.pack(samples | {"host": np.arange(6, dtype="<i4"), "kernel": kernel()})
    write_pickle_fixtures.store(packed, folder / "packed")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
