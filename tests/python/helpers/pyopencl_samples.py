"""The types that the stored PyOpenCL pickles refer to. Do not rename them or this module."""

import pyopencl as cl
import pyopencl.array as cl_array


class Field(cl_array.Array):
    """Its constructor differs from the base's, so loading must not call it."""

    def __init__(self, unit, queue, shape, dtype, **options):
        super().__init__(queue, shape, dtype, **options)
        self.unit = unit


class SlottedField(cl_array.Array):
    __slots__ = ("step",)


class NamedBuffer(cl.Buffer):
    def __init__(self, name, context, nbytes):
        super().__init__(context, cl.mem_flags.READ_WRITE, nbytes)
        self.name = name
