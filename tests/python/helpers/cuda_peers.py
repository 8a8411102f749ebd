"""Real CUDA libraries for the tests that need a GPU, and a way to hold their streams back."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import itertools
import pkgutil

import numpy as np
import pytest

from raw_cuda import RawCuda
from support import ramp

GPU = "cuda:0"
SHAPE = (1024, 1024)
# About 0.2 seconds. That is far longer than any call that is made while a stream is held.
HOLD_CYCLES = 400_000_000

_offsets = itertools.count(1000, 1000)


def fresh_values(shape=SHAPE):
    """Values that differ from every earlier call's, so that reused memory never holds them."""
    return ramp(*shape) + next(_offsets)


def _is_installed(name):
    parent = name.rpartition(".")[0]
    return (not parent or _is_installed(parent)) and importlib.util.find_spec(name) is not None


def _lacks_cuda(name):
    if name == "torch":
        return importlib.import_module("torch").version.cuda is None
    if name == "jax":
        plugins = _is_installed("jax_plugins") and importlib.import_module("jax_plugins").__path__
        return not any("cuda" in plugin.name for plugin in pkgutil.iter_modules(plugins or []))
    return name == "numba.cuda" and not _is_installed("numba_cuda")


def skip_unless_installed(name):
    """Unlike `pytest.importorskip`, this lets a library that is installed but broken fail."""
    if not _is_installed(name):
        pytest.skip(f"{name} is not installed")


def require(name):
    """Imports a library. The test is skipped if it is missing, and fails if it is broken."""
    if RawCuda().is_double:
        pytest.skip("other libraries' kernels cannot run on the driver double")
    skip_unless_installed(name)
    if _lacks_cuda(name):
        pytest.skip(f"{name} is installed without CUDA support")
    return importlib.import_module(name)


def warmed_up(test):
    """Runs a test twice, and lets `peer.hold` hold the stream only the second time.

    Loading a kernel or growing a pool may wait for the whole GPU, which would hide a missing wait.
    """

    @functools.wraps(test)
    def run_twice(peer, **arguments):
        for is_warm in (False, True):
            peer.is_warm = is_warm
            test(peer=peer, **arguments)
            peer.synchronize()
            gc.collect()

    return run_twice


class Peer:
    """What PyTorch and CuPy spell differently. Everything uses the library's current stream."""

    is_warm = True

    def hold(self):
        """Keeps the stream busy for a while, so that the work after it is still pending."""
        self.spin(HOLD_CYCLES if self.is_warm else 0)
        self._is_released = self.mark()

    def assert_held(self):
        """Checks that nothing has waited for the stream since `hold`."""
        assert not (self.is_warm and self._is_released()), "the held stream has already finished"


class Torch(Peer):
    def __init__(self):
        self.torch = require("torch")
        self.new_stream = self.torch.cuda.Stream
        self.current_stream = self.torch.cuda.current_stream
        self.use = self.torch.cuda.stream
        self.synchronize = self.torch.cuda.synchronize
        self.spin = self.torch.cuda._sleep
        self.from_dlpack = self.torch.from_dlpack

    def from_interface(self, array):
        return self.torch.as_tensor(array, device=GPU)

    def from_queue(self, queue):
        return self.torch.cuda.ExternalStream(queue.__cuda_stream__()[1])

    def upload(self, host):
        """A new array, whose values have arrived."""
        tensor = self.torch.from_numpy(host).to(GPU)
        self.synchronize()
        return tensor

    def download(self, tensor):
        return tensor.cpu().numpy()

    def address(self, tensor):
        return tensor.data_ptr()

    def full(self, value):
        return self.torch.full(SHAPE, value, dtype=self.torch.int32, device=GPU)

    def mark(self):
        """Returns a function that tells whether the work enqueued so far has finished."""
        return self.current_stream().record_event().query

    def capture(self, work):
        """Captures `work` in a graph, and returns a function that replays it."""
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            work()
        return graph.replay


SPIN = """
extern "C" __global__ void spin(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {}
}
"""


class CuPy(Peer):
    def __init__(self):
        self.cupy = require("cupy")
        self.current_stream = self.cupy.cuda.get_current_stream
        self.synchronize = self.cupy.cuda.runtime.deviceSynchronize
        self.from_dlpack = self.cupy.from_dlpack
        self.from_interface = self.cupy.asarray
        self._spin = self.cupy.RawKernel(SPIN, "spin")

    def from_queue(self, queue):
        return self.cupy.cuda.Stream.from_external(queue)

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def use(self, stream):
        return stream

    def spin(self, cycles):
        self._spin((1,), (1,), (np.int64(cycles),))

    def upload(self, host):
        array = self.cupy.asarray(host)
        self.synchronize()
        return array

    def download(self, array):
        return array.get()

    def address(self, array):
        return array.data.ptr

    def full(self, value):
        return self.cupy.full(SHAPE, value, "i4")

    def mark(self):
        event = self.current_stream().record()
        return lambda: event.done

    def capture(self, work):
        with self.new_stream() as stream:
            # CuPy's default mode would permit calls that spoil a capture of PyTorch's.
            stream.begin_capture(self.cupy.cuda.runtime.streamCaptureModeGlobal)
            try:
                work()
            finally:
                graph = stream.end_capture()
        return graph.launch


@contextlib.contextmanager
def cupy_with(pool):
    """CuPy with its own pool ("default_pool") or the driver's stream-ordered one ("async_pool")."""
    peer = CuPy()
    cuda = peer.cupy.cuda
    chosen = cuda.MemoryAsyncPool() if pool == "async_pool" else peer.cupy.get_default_memory_pool()
    with cuda.using_allocator(chosen.malloc):
        yield peer
