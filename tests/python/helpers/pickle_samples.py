"""The types that the stored pickles refer to. Do not rename this module or anything in it."""

import ml_dtypes
import numpy as np

import devferry as dv

SAMPLE_DTYPES = {
    **{code: np.dtype(code) for code in ["?", "i1", "<u2", "<i8", "<f2", "<f4", ">f8", "<c16"]},
    **{code: np.dtype(code) for code in ["S3", "<U2", "V5", "<M8[ms]"]},
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float8_e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "padded": np.dtype([("a", "u1"), ("b", "<f4")], align=True),
    "nested": np.dtype([("point", [("x", ">i2"), ("y", "<f8")]), ("rgb", "u1", (3,))]),
}


class TaggedBuffer(dv.Buffer):
    """Its constructor differs from the base's, so loading must not call it."""

    def __init__(self, tag, nbytes, **placement):
        super().__init__(nbytes, **placement)
        self.tag = tag


class LabelledArray(dv.Array):
    def __init__(self, label, shape, dtype, **options):
        super().__init__(shape, dtype, **options)
        self.label = label


class SlottedArray(dv.Array):
    __slots__ = ("unit",)
