"""Kernels and their launches."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, SupportsIndex

from devferry import _core

Extents = SupportsIndex | Sequence[SupportsIndex]
# Grid and block, then a queue, then the bytes of dynamic shared memory.
Configuration = (
    tuple[Extents, Extents] | tuple[Extents, Extents, object] | tuple[Extents, Extents, object, int]
)


def queue_or_stream(queue: object, stream: object) -> object:
    """`stream` is Numba's name for a queue, and its 0 means none."""
    if stream is None or (type(stream) is int and stream == 0):
        return queue
    if queue is not None:
        raise TypeError("pass stream= or queue=, not both")
    return stream


class CacheInfo(NamedTuple):
    """How many programs this process has built from source, and loaded from a binary."""

    compiled: int
    loaded: int


class Storable:
    """The base of kernels, device functions and ufuncs.

    `_stored_kernels` pickles them as plain data that holds source, constants and binaries.
    """


# The name under which the first release's pickles refer to `Kernel.__reduce__` itself.
Travelling = Storable


class Kernel(Storable):
    """Hand-written source in the `language` "cuda", "opencl" or "portable".

    `name` is its entry point, `signature` its parameters, and `options` go to the compiler. It is
    compiled on first use. Launch it with `kernel[grid, block](*arguments)`.
    """

    __module__ = "devferry"

    # If set, a launch with types that no specialization has calls `_specialize(signature)`.
    _infers_types = False

    def __init__(
        self, source: str, name: str, signature: str, *, language: str, options: Iterable[str] = ()
    ) -> None:
        flags = options.split() if isinstance(options, str) else list(options)
        texts = {"source": source, "name": name, "signature": signature, "language": language}
        for role, text in (*texts.items(), *(("option", flag) for flag in flags)):
            if not isinstance(text, str):
                raise TypeError(f"a kernel's {role} must be a string, not {type(text).__name__}")
        self._state = _core.KernelState(name, language, flags, False)
        self._state.add(source, name, signature)

    def __getitem__(self, configuration: Configuration) -> ConfiguredKernel:
        """`kernel[grid, block]` runs `grid` blocks of `block` threads when it is called.

        Each has one to three extents. With a queue as a third item, the launch goes in it. A
        fourth item is the size in bytes of each block's dynamic shared memory.
        """
        return ConfiguredKernel(self, configuration)

    def forall(
        self,
        n: SupportsIndex,
        tpb: SupportsIndex = 0,
        stream: object = 0,
        sharedmem: SupportsIndex = 0,
        *,
        queue: object = None,
    ) -> ConfiguredKernel:
        """A launch of at least `n` threads along one axis. The kernel must ignore the surplus.

        `tpb` is the number of threads in a block, or 0 to let the device choose. `stream` is
        Numba's name for `queue`, and `sharedmem` the bytes of dynamic shared memory.
        """
        queue = queue_or_stream(queue, stream)
        if tpb and (threads := operator.index(n)) > 0:
            return ConfiguredKernel(
                self, (-(-threads // operator.index(tpb)), tpb, queue, sharedmem)
            )
        return ConfiguredKernel(self, n, queue, sharedmem)

    def cache_info(self) -> CacheInfo:
        """The programs that this process has `compiled`, and `loaded` from a binary."""
        return CacheInfo(*self._state.cache_info())

    def __call__(self, *arguments: object) -> None:
        raise ValueError(
            f"kernel {self._state.name!r} needs a launch size: call kernel[grid, block](...) or "
            "kernel.forall(n)(...)"
        )

    def __repr__(self) -> str:
        return f"<devferry kernel {self._state.name}>"


class ConfiguredKernel(_core.Launch, Storable):
    """A kernel with its launch size. Its queue is not pickled."""

    _kernel: Kernel
    __signature__ = inspect.signature(lambda *arguments: None)

    @property
    def griddim(self) -> tuple[int, int, int]:
        """Blocks along each axis. After `forall`, a device with smaller blocks launches more."""
        return self._config.grid

    @property
    def blockdim(self) -> tuple[int, int, int]:
        """Threads of each block along each axis."""
        return self._config.block

    def cache_info(self) -> CacheInfo:
        """The `cache_info()` of its kernel."""
        return self._kernel.cache_info()

    def __repr__(self) -> str:
        return f"{self._kernel!r}[{self.griddim}, {self.blockdim}]"
