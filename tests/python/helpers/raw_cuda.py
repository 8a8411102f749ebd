"""The CUDA driver through ctypes: what another library in the process would do."""

import contextlib
import ctypes
import re
from pathlib import Path

import numpy as np

DOUBLE_FOLDER = Path(__file__).parents[3] / "build" / "cuda-double"
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
GLOBAL_CAPTURE, THREAD_LOCAL_CAPTURE, RELAXED_CAPTURE = 0, 1, 2


class CudaError(Exception):
    def __init__(self, name, code):
        super().__init__(f"{name} returned {code}")
        self.code = code


def call(function, *arguments):
    """Passes arrays by address, and integers as 64 bits, which suits narrower parameters too."""
    plain = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
    code = function(*[ctypes.c_int64(each) if isinstance(each, int) else each for each in plain])
    if code != 0:
        raise CudaError(function.__name__, code)


@contextlib.contextmanager
def refused(cuda, code, rule=""):
    """Expects error `code`, and a violation that mentions `rule`, or none if `rule` is empty."""
    before, returned = cuda.count("violations"), 0
    try:
        yield
    except CudaError as error:
        returned = error.code
    assert returned == code, f"the result was {returned}, not {code}"
    assert (cuda.count("violations") > before) == bool(rule), cuda.last_violation()
    assert rule in cuda.last_violation(), cuda.last_violation()


def compile_with(library, source, options, form="CUBIN"):
    """Compiles `source` to a cubin or PTX with the given NVRTC library."""
    nvrtc, program = ctypes.CDLL(str(library)), ctypes.c_void_p()

    def fetch(what):
        size = ctypes.c_size_t()
        call(getattr(nvrtc, f"nvrtcGet{what}Size"), program, ctypes.byref(size))
        output = ctypes.create_string_buffer(size.value)
        call(getattr(nvrtc, f"nvrtcGet{what}"), program, output)
        return output.raw

    call(nvrtc.nvrtcCreateProgram, ctypes.byref(program), source.encode(), None, 0, None, None)
    flags = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    try:
        if code := nvrtc.nvrtcCompileProgram(program, len(options), flags):
            raise CudaError(f"{fetch('ProgramLog').decode()}\nnvrtcCompileProgram", code)
        return fetch(form)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


class RawCuda:
    """``cuda.cuInit(0)`` calls the driver and raises ``CudaError`` unless it succeeds."""

    def __init__(self, path="libcuda.so.1"):
        self.library = ctypes.CDLL(str(path))
        self.is_double = hasattr(self.library, "cudaDoubleCount")

    def __getattr__(self, name):
        function = getattr(self.library, name)
        return lambda *arguments: call(function, *arguments)

    def get(self, name, *arguments):
        """The result of a function whose first parameter is its output."""
        output = ctypes.c_uint64()
        getattr(self, name)(ctypes.byref(output), *arguments)
        return output.value

    @contextlib.contextmanager
    def context(self, ordinal=0):
        self.cuInit(0)
        handle = self.get("cuDevicePrimaryCtxRetain", ordinal)
        self.cuCtxPushCurrent_v2(handle)
        try:
            yield handle
        finally:
            self.get("cuCtxPopCurrent_v2")

    def new_stream(self, *, blocking=False):
        return self.get("cuStreamCreate", 0 if blocking else 1)

    def allocate(self, nbytes):
        return self.get("cuMemAlloc_v2", nbytes)

    def read(self, address, nbytes, stream=LEGACY_STREAM):
        out = np.empty(nbytes, np.uint8)
        self.cuMemcpyAsync(out, address, nbytes, stream)
        self.cuStreamSynchronize(stream)
        return out

    def write(self, address, values, stream=LEGACY_STREAM):
        self.cuMemcpyAsync(address, values, values.nbytes, stream)
        self.cuStreamSynchronize(stream)

    @contextlib.contextmanager
    def capturing(self, stream, mode=GLOBAL_CAPTURE):
        """Captures `stream`, and raises ``CudaError`` at the end unless that gave a graph."""
        self.cuStreamBeginCapture_v2(stream, mode)
        try:
            yield
        finally:
            self.cuGraphDestroy(self.end_capture(stream))

    def end_capture(self, stream):
        graph = ctypes.c_uint64()
        self.cuStreamEndCapture(stream, ctypes.byref(graph))
        return graph.value

    # Only the double has these.

    def _known(self, name):
        if re.match("cu[A-Z]", name):  # The double accepts a name that it does not know.
            assert hasattr(self.library, name), f"there is no entry point {name}"
        return name.encode()

    def count(self, name):
        """The calls of an entry point so far, or a statistic such as ``host_waits``."""
        self.library.cudaDoubleCount.restype = ctypes.c_longlong
        return self.library.cudaDoubleCount(self._known(name))

    def count_here(self, name):
        """Like `count`, for the calling thread alone."""
        self.library.cudaDoubleCountHere.restype = ctypes.c_longlong
        return self.library.cudaDoubleCountHere(self._known(name))

    def reset_transfers(self):
        """Restarts ``most_transfers_in_flight``, which then counts only later transfers."""
        self.library.cudaDoubleResetTransfers()

    @contextlib.contextmanager
    def blocked(self, name):
        """Calls of `name` sleep until the block ends. Each adds 1 to ``blocked_calls`` first.

        After 10 seconds a call goes on anyway, and counts as a violation.
        """
        self.library.cudaDoubleBlock(self._known(name), 1)
        try:
            yield
        finally:
            self.library.cudaDoubleBlock(name.encode(), 0)

    def last_violation(self):
        self.library.cudaDoubleLastViolation.restype = ctypes.c_char_p
        return self.library.cudaDoubleLastViolation().decode()

    @contextlib.contextmanager
    def failing(self, name, code, *, spare=0, count=-1):
        self.library.cudaDoubleFail(name.encode(), code, spare, count)
        try:
            yield
        finally:
            self.library.cudaDoubleFail(name.encode(), 0, 0, 0)
