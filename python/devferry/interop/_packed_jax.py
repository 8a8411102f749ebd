"""JAX's arrays in a `Packed` or `Shared`. Imported only once JAX has been, or to load one.

A skeleton stores an array as the permanent call `rebuild(2, "jax array", its leaf, weak_type)`. As
from JAX's own pickles, it comes back on the default device, uncommitted and unsharded.
"""

from __future__ import annotations

import contextlib
from typing import Any

import jax
import numpy as np

from devferry import _core, _pickling
from devferry._core import Array, Buffer

ARRAY_TYPE = jax.Array

# JAX copies host memory whose alignment is below this.
_ALIGNMENT = 64


def reduce(array: jax.Array) -> tuple[Array, str, tuple[Any, ...]] | None:
    """Returns the array's leaf, device and reduced form, or None to let JAX pickle it."""
    if isinstance(array, jax.core.Tracer) or not isinstance(array.dtype, np.dtype):
        return None  # JAX pickles a random key as an array of numbers, which then arrives here.
    leaf = _core.view_values(array)
    arguments = (_pickling.FOREIGN_VERSION, "jax array", leaf, array.weak_type)
    return leaf, "cpu", (_pickling.rebuild, arguments)


def allocate(nbytes: int, padding: int, device: str) -> Buffer:
    return Buffer(nbytes, alignment=_ALIGNMENT, device=device, kind="device")


def share(buffer: Buffer, device: str) -> None:
    """Always None: JAX's arrays are immutable, but the holder of `buffer` could change it."""


def adopt(buffer: Buffer, device: str, leaf_count: int) -> Buffer:
    """For a buffer that has been opened from a `Shared`. `read` uses host memory in place."""
    return buffer


def weakened(array: Any) -> jax.Array:
    """Marks a new array as weakly typed, as one made from a Python number is."""
    array.aval = array.aval.update(weak_type=True)
    result: jax.Array = array
    return result


def read(leaf: Array, weak_type: bool, place: Any = None) -> jax.Array:
    """`place` is one of JAX's devices or shardings."""
    # Without its 64-bit mode, JAX would silently narrow the values.
    would_narrow = jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype
    with jax.enable_x64(True) if would_narrow else contextlib.nullcontext():
        array: jax.Array = jax.device_put(np.asarray(leaf), place, may_alias=True)
    return weakened(array) if weak_type else array
