"""Stores pickles of PyOpenCL's types, which every later version must load.

usage: python write_pyopencl_fixtures.py ../../fixtures/pyopencl/VERSION

It refuses a folder that exists: stored pickles are never rewritten. It needs PoCL.
"""

import sys
from pathlib import Path

import ml_dtypes
import pyopencl.array as cl_array

import devferry as dv
from devferry.interop.pyopencl import enable_pickling, export
from pyopencl_samples import Field, NamedBuffer, SlottedField
from pyopencl_support import STORAGES, new_queue, upload
from support import ramp
from write_pickle_fixtures import store


def samples():
    queue = new_queue()
    wholes = {storage: upload(queue, ramp(4, 6), storage) for storage in STORAGES}
    memory = NamedBuffer("grid", queue.context, 16)
    field = Field("m", queue, 4, "i4", data=memory)
    field.set(ramp(4))
    slotted = SlottedField(queue, 2, "i4", data=memory, offset=8)
    slotted.step = 7
    return {
        "arrays": {name: (a, a[::-1, 1::2].T, a.base_data) for name, a in wholes.items()},
        "exported": export(dv.to_device(ramp(8, dtype=ml_dtypes.bfloat16), device="opencl")[2:]),
        "empty": cl_array.empty(queue, (0, 3), "f4"),
        "subclasses": [field, slotted],
    }


if __name__ == "__main__":
    enable_pickling()
    store(samples(), Path(sys.argv[1]))
