"""Finds the `Library` for a name or a template."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from devferry import _core
from devferry._core import Array, Buffer, Device
from devferry._restoring.library import Blank, Library, Parts, whole
from devferry._shards import Dims, Shard
from devferry._trees import is_instance


class _Own(Library):
    name = "devferry"

    def choose_device(self, wanted: Device | None, saved: str | None) -> Any:
        return wanted

    def allocate(self, nbytes: int, device: Any) -> None:
        return None

    def view(
        self, memory: Any, device: Any, dtype: Any, shape: Dims, strides: Dims, offset: int
    ) -> Any:
        return _core.restore_array(None, memory, dtype, shape, strides, offset)

    def blank(self, template: Any, origin: str, device: Device | None) -> Blank:
        source = _core.view(template)
        axes = sorted(range(source.ndim), key=lambda axis: -abs(source.strides[axis]))
        shape = [source.shape[axis] for axis in axes]
        array = _core.empty_beside(source, shape, source.dtype, device=device)
        array = array.transpose(np.argsort(axes).tolist())
        return whole(array.buffer if isinstance(template, Buffer) else array)


class _Other(Library):
    """Any library that has an `empty_like`, as CuPy, PyOpenCL and dpnp do."""

    def blank(self, template: Any, origin: str, device: Device | None) -> Blank:
        if isinstance(template, bytearray):
            return whole(bytearray(len(template)))
        module = type(template).__module__
        while module and not hasattr(sys.modules.get(module), "empty_like"):
            module = module.rpartition(".")[0]
        if not module:
            raise TypeError(f"there is no way to make another {type(template).__name__}")
        if device is not None and device != _core.view(template).device:
            raise ValueError(f"a new {type(template).__name__} cannot be moved to {device}")
        return whole(sys.modules[module].empty_like(template))


class _Shards(Library):
    """A `Shard` is its local array, which any library may have made, seen through a window."""

    def blank(self, template: Any, origin: str, device: Device | None) -> Blank:
        inner = of(template.local).blank(template.local, origin, device)
        return Blank(
            self._within(template, inner.parts),
            lambda: Shard(inner.finish(), shape=template.shape, offset=template.offset),
        )

    def parts_of(self, array: Any) -> Parts:
        return self._within(array, of(array.local).parts_of(array.local))

    def as_destination(self, array: Any) -> Any:
        return of(array).as_destination(array)

    def tie_of(self, template: Any) -> Hashable | None:
        tie = of(template.local).tie_of(template.local)
        return None if tie is None else (tie, template.shape, template.offset)

    @staticmethod
    def _within(shard: Shard, parts: Parts) -> Parts:
        def moved(inner: Dims) -> Dims:
            return tuple(a + b for a, b in zip(shard.offset, inner, strict=True))

        return [
            (part, (shard.shape, shard.offset if window is None else moved(window[1])))
            for part, window in parts
        ]


NUMPY, OWN, _OTHER, _SHARDS = Library(), _Own(), _Other(), _Shards()
_MODULES = {
    "torch": "devferry.interop._restored_torch",
    "jax": "devferry.interop._restored_jax",
}
FRAMEWORKS = ("numpy", *_MODULES)


@functools.cache
def named(framework: str) -> Library:
    """Imports one of `FRAMEWORKS`."""
    if framework == "numpy":
        return NUMPY
    library: Library = importlib.import_module(_MODULES[framework]).LIBRARY
    return library


def of(template: object) -> Library:
    if isinstance(template, np.ndarray):
        return NUMPY
    if isinstance(template, Array | Buffer):
        return OWN
    if isinstance(template, Shard):
        return _SHARDS
    if is_instance(template, "torch", "Tensor"):
        return named("torch")
    is_jax = any(is_instance(template, "jax", name) for name in ("Array", "ShapeDtypeStruct"))
    return named("jax") if is_jax else _OTHER
