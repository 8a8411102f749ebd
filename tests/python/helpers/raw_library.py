"""Another library on CUDA, made of driver calls. Its work is held up, so a missing wait shows."""

import ctypes

import numpy as np

import devferry as dv
from raw_cuda import LEGACY_STREAM
from support import stall

GPU = "cuda:0"
SIZE = 64


class Stream:
    """A stream that devferry takes as `queue=`."""

    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle


class StandInStream(Stream):
    """What devferry reads of PyTorch's and CuPy's streams."""

    def __init__(self, handle):
        super().__init__(handle)
        self.ptr = self.cuda_stream = handle
        self.stream_id = 35


def filled(value):
    return np.full(SIZE, value, np.uint8)


def write_late(cuda, address, value, stream):
    stall(Stream(stream))
    cuda.cuMemsetD8Async(address, value, SIZE, stream)


def borrow(array, stream):
    """Takes `array` through DLPack. Returns the capsule, which ends the loan, and the address."""
    capsule = array.__dlpack__(stream=stream)
    return capsule, tensor_in(capsule)[0]


def tensor_in(capsule):
    """The first six words of a legacy capsule's `DLTensor`. Its strides are at the fifth."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return (ctypes.c_uint64 * 6).from_address(pointer_of(capsule, b"dltensor"))


class Tensor:
    """Memory that its library uses on `stream`, and offers only through DLPack."""

    def __init__(self, cuda, stream, value=0):
        self.cuda, self.stream, self.asked = cuda, stream, []
        self.address = cuda.allocate(SIZE)
        self.array = dv.view(dv.Buffer.from_pointer(self.address, SIZE, device=GPU))
        cuda.write(self.address, filled(value), stream)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, **options):
        self.asked.append(stream)
        if stream != self.stream:
            event = self.cuda.get("cuEventCreate", 2)
            self.cuda.cuEventRecord(event, self.stream)
            self.cuda.cuStreamWaitEvent(stream or LEGACY_STREAM, event, 0)
        return self.array.__dlpack__(stream=-1, **options)

    def write_late(self, value):
        write_late(self.cuda, self.address, value, self.stream)

    def read(self):
        return self.cuda.read(self.address, SIZE, self.stream)


class TensorWithInterface(Tensor):
    """Names its stream in the array interface too."""

    @property
    def __cuda_array_interface__(self):
        fields = {"shape": (SIZE,), "typestr": "|u1", "data": (self.address, False)}
        return fields | {"version": 3, "stream": self.stream}


class InterfaceOnly:
    def __init__(self, *arguments):
        self.tensor = TensorWithInterface(*arguments)
        self.__cuda_array_interface__ = self.tensor.__cuda_array_interface__
        self.write_late, self.read = self.tensor.write_late, self.tensor.read
