"""Kernels and their launches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, SupportsIndex

from devferry import _core

Extents = SupportsIndex | Sequence[SupportsIndex]
# Grid and block, then a queue, then Numba's size of dynamic shared memory.
Configuration = (
    tuple[Extents, Extents] | tuple[Extents, Extents, object] | tuple[Extents, Extents, object, int]
)


class CacheInfo(NamedTuple):
    """Programs built from source, and taken from a binary, in this process."""

    compiled: int
    loaded: int


class Travelling:
    """Pickles as plain data that holds source, constants and binaries."""

    def __reduce__(self) -> tuple[Callable[..., object], tuple[Any, ...]]:
        from devferry._pickling import reduce_kernel

        return reduce_kernel(self)


class Kernel(Travelling):
    """Hand-written source in the `language` "cuda", "opencl" or "portable".

    `name` is its entry point, `signature` its parameters, and `options` go to the compiler. It is
    compiled on first use. Launch it with `kernel[grid, block](*arguments)`.
    """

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
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise ValueError(
                f"launch with kernel[grid, block] or kernel[grid, block, queue], not with "
                f"{configuration!r}"
            )
        if len(configuration) == 4 and configuration[3] != 0:
            raise ValueError(
                f"a launch cannot ask for {configuration[3]!r} bytes of dynamic shared memory, "
                "only for 0; give `shared.array` a constant shape"
            )
        queue = configuration[2] if len(configuration) > 2 else None
        config = _core.LaunchConfig(configuration[0], configuration[1], queue)
        return ConfiguredKernel(self, config, queue)

    def forall(self, n: SupportsIndex, *, queue: object = None) -> ConfiguredKernel:
        """A launch of at least `n` threads along one axis. The kernel must ignore the surplus."""
        return ConfiguredKernel(self, _core.LaunchConfig.of_threads(n, queue), queue)

    def cache_info(self) -> CacheInfo:
        return CacheInfo(*self._state.cache_info())

    def __call__(self, *arguments: object) -> None:
        raise ValueError(
            f"kernel {self._state.name!r} needs a launch size: call kernel[grid, block](...) or "
            "kernel.forall(n)(...)"
        )

    def __repr__(self) -> str:
        return f"<devferry kernel {self._state.name}>"

    def _launch(self, config: _core.LaunchConfig, arguments: tuple[object, ...]) -> None:
        self._state.launch(config, arguments)


class ConfiguredKernel(Travelling):
    """A kernel with its launch size. Its queue is not pickled."""

    def __init__(self, kernel: Kernel, config: _core.LaunchConfig, queue: object) -> None:
        self._kernel = kernel
        self._config = config
        self._foreign_queue = None
        if type(queue) is not _core.Queue and not isinstance(queue, int | None):
            # The core's hold on another library's queue would hide a cycle from the collector.
            self._config, self._foreign_queue = config.through(None), queue

    @property
    def griddim(self) -> tuple[int, int, int]:
        """After `forall`, a device with a smaller limit on blocks takes more of them."""
        return self._config.grid

    @property
    def blockdim(self) -> tuple[int, int, int]:
        return self._config.block

    def cache_info(self) -> CacheInfo:
        return self._kernel.cache_info()

    def __call__(self, *arguments: object) -> None:
        queue = self._foreign_queue
        config = self._config if queue is None else self._config.through(queue)
        self._kernel._launch(config, arguments)

    def __repr__(self) -> str:
        return f"{self._kernel!r}[{self.griddim}, {self.blockdim}]"
