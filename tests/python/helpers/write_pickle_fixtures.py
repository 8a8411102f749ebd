"""Stores pickles written by this version, which every later version must load.

usage: python write_pickle_fixtures.py ../../fixtures/pickles/VERSION

It refuses a folder that exists: stored pickles are never rewritten. It needs OpenCL with SVM.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import devferry as dv
from pickle_samples import SAMPLE_DTYPES, LabelledArray, SlottedArray, TaggedBuffer


def samples():
    with dv.using(device="cpu"):
        whole = dv.to_device(np.arange(24, dtype="<i4").reshape(2, 3, 4))
        aligned = dv.Buffer(5, alignment=4096)
        aligned.copy_from_host(b"ferry")
        tagged = TaggedBuffer("weights", 4)
        tagged.copy_from_host(b"\1\2\3\4")
        slotted = SlottedArray(2, "u1", buffer=tagged, offset=2)
        slotted.unit = "m"
        return {
            "buffers": [aligned, dv.Buffer(0)],
            "views": [whole, whole[::-1, 1:, ::2].T, whole[1, 2, 3], whole[:, :0]],
            "dtypes": {
                name: dv.Array(
                    2, dtype, buffer=dv.Buffer.to_device(bytes(range(2 * dtype.itemsize)))
                )
                for name, dtype in SAMPLE_DTYPES.items()
            },
            "kinds": {
                (spec, kind): dv.to_device(np.array([1, 2, 3], "u1"), device=spec, kind=kind)
                for spec in ("cpu", "opencl:0")
                for kind in ("device", "shared", "host")
            },
            "subclasses": [LabelledArray("first", (2, 2), "u1", buffer=tagged), slotted],
        }


def store(tree, folder):
    frames = []
    folder.mkdir(parents=True)
    for protocol in range(2, 6):
        (folder / f"protocol-{protocol}.pickle").write_bytes(pickle.dumps(tree, protocol))
    header = pickle.dumps(tree, 5, buffer_callback=frames.append)
    with_frames = (header, [bytes(frame.raw()) for frame in frames])
    (folder / "out-of-band.pickle").write_bytes(pickle.dumps(with_frames, 4))


if __name__ == "__main__":
    store(samples(), Path(sys.argv[1]))
