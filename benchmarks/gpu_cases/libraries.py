"""devferry, its peers and the raw driver, behind the operations that are timed."""

import ctypes
import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness import import_torch
from numpy.typing import NDArray

import devferry as dv

DEVICE = "cuda:0"


@dataclass(frozen=True)
class Library:
    """One library's functions. `copy`, `fill` and `clone` only enqueue their work."""

    to_device: Callable[[NDArray[Any]], Any]
    permute: Callable[[Any, Sequence[int]], Any]
    copy: Callable[[Any, Any], object]
    fill: Callable[[Any, int], object]
    clone: Callable[[Any], Any]
    allocate: Callable[[int], Any]
    allocate_pinned: Callable[[int], Any]
    synchronize: Callable[[], object]
    upload: Callable[[Any, NDArray[Any]], object]
    download: Callable[[Any, NDArray[Any]], object]
    has_negative_strides: bool = True


def _devferry(queue: dv.Queue) -> Library:
    device = queue.device
    return Library(
        to_device=functools.partial(dv.to_device, device=device),
        permute=lambda array, axes: array.transpose(*axes),
        copy=functools.partial(dv.copy, queue=queue),
        fill=lambda array, value: array.set(value, queue=queue),
        clone=lambda array: array.copy(queue=queue),
        allocate=lambda nbytes: dv.empty(nbytes, "u1", device=device),
        allocate_pinned=lambda nbytes: dv.empty(nbytes, "u1", device=device, kind="host"),
        synchronize=queue.synchronize,
        upload=lambda array, host: array.set(host),
        download=lambda array, host: array.get(host),
    )


def _cupy(cupy: Any, cupyx: Any) -> Library:
    return Library(
        to_device=cupy.array,
        permute=cupy.transpose,
        copy=cupy.copyto,
        fill=lambda array, value: array.fill(value),
        clone=lambda array: array.copy(),
        allocate=lambda nbytes: cupy.empty(nbytes, "u1"),
        allocate_pinned=lambda nbytes: cupyx.empty_pinned(nbytes, "u1"),
        synchronize=cupy.cuda.runtime.deviceSynchronize,
        upload=lambda array, host: array.set(host),
        download=lambda array, host: array.get(out=host),
    )


def _torch(torch: Any) -> Library:
    device = torch.device(DEVICE)
    return Library(
        to_device=lambda host: torch.from_numpy(host).to(device, copy=True),
        permute=torch.permute,
        copy=lambda dst, src: dst.copy_(src),
        fill=lambda tensor, value: tensor.fill_(value),
        clone=torch.clone,
        allocate=lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=device),
        allocate_pinned=lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, pin_memory=True),
        synchronize=torch.cuda.synchronize,
        upload=lambda tensor, host: tensor.copy_(torch.from_numpy(host)),
        download=lambda tensor, host: torch.from_numpy(host).copy_(tensor),
        has_negative_strides=False,
    )


def find_libraries(queue: dv.Queue, *, peers: bool) -> dict[str, Library]:
    """Return devferry, and the peers that are installed with CUDA support."""
    found = {"devferry": _devferry(queue)}
    if peers and importlib.util.find_spec("torch") and import_torch().version.cuda:
        found["PyTorch"] = _torch(import_torch())
    if peers and importlib.util.find_spec("cupy"):
        found["CuPy"] = _cupy(*map(importlib.import_module, ("cupy", "cupyx")))
    return found


class RawDriver:
    """Linear copies and fills made directly through the CUDA driver, on a queue's stream."""

    def __init__(self, queue: dv.Queue) -> None:
        """Make the first GPU's primary context current."""
        self.library = ctypes.CDLL("libcuda.so.1")
        self.is_double = hasattr(self.library, "cudaDoubleCount")
        self.stream = ctypes.c_void_p(queue.__cuda_stream__()[1])
        context = ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxPushCurrent_v2", context)

    def call(self, name: str, *arguments: object) -> None:
        """Call a driver function, and raise if it fails."""
        if (code := getattr(self.library, name)(*arguments)) != 0:
            raise RuntimeError(f"{name} returned {code}")

    def _repeat(self, name: str, numbers: Sequence[int], times: int) -> None:
        arguments = [ctypes.c_uint64(number) for number in numbers]
        for _ in range(times):
            self.call(name, *arguments, self.stream)
        self.call("cuStreamSynchronize", self.stream)

    def copy(self, dst: dv.Array, src: dv.Array, times: int = 1) -> None:
        """Copy one whole buffer to another, and wait."""
        self._repeat("cuMemcpyAsync", [dst.buffer.ptr, src.buffer.ptr, src.nbytes], times)

    def fill(self, dst: dv.Array, byte: int, times: int = 1) -> None:
        """Set every byte of a buffer, and wait."""
        self._repeat("cuMemsetD8Async", [dst.buffer.ptr, byte, dst.nbytes], times)
