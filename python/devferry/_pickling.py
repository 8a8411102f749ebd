"""The pickle format, and the hooks of `pickle` and `copy`.

Stored pickles name `devferry._pickling.rebuild` and its arguments, so neither may ever change. A
change of format gets a new version, and the readers of the old ones stay.
"""

from __future__ import annotations

import copy
import functools
import importlib
import pickle
import types
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from devferry import _core, _stored_kernels
from devferry._core import Array, Buffer
from devferry._errors import FormatError, PlacementWarning
from devferry._kernel import Travelling

_VERSION = 1
# A `Packed` that holds other libraries' arrays, and those arrays.
FOREIGN_VERSION = 2
_OUT_OF_BAND_PROTOCOL = 5

# `dtype.str` formats the name anew each time, which shows in a small array's pickle.
_BUILTIN_NAMES = {code: np.dtype(code).str for code in np.typecodes["All"]}

_Reduced = tuple[Callable[..., Any], tuple[Any, ...], Any]


def rebuild(version: int, what: str, *fields: Any) -> Any:
    """Recreate an object from what one of the reducers stored."""
    reader = _READERS.get((version, what))
    if reader is None:
        raise FormatError(
            f"cannot load a pickled {what!r} of format version {version!r}: "
            "it is damaged or from a newer devferry, so try upgrading"
        )
    return reader(*fields)


def _read_buffer(
    subclass: type[Buffer] | None, data: object, nbytes: int, device: str, kind: str, alignment: int
) -> Buffer:
    buffer, warning = _core.restore_buffer(subclass, data, nbytes, device, kind, alignment)
    if warning:
        warnings.warn(warning, PlacementWarning, stacklevel=3)
    return buffer


def _late_reader(module: str, name: str) -> Callable[..., Any]:
    """Another library is imported only by a pickle that needs it."""

    def read(*fields: Any) -> Any:
        return getattr(importlib.import_module(f"devferry.{module}"), name)(*fields)

    return read


_READERS: dict[tuple[int, str], Callable[..., Any]] = {
    (1, "buffer"): _read_buffer,
    (1, "array"): _core.restore_array,
    (1, "pyopencl storage"): _late_reader("interop._pyopencl_loading", "read_storage"),
    (1, "pyopencl bytes"): _late_reader("interop._pyopencl_loading", "read_bytes"),
    (1, "pyopencl buffer"): _late_reader("interop._pyopencl_loading", "read_buffer"),
    (1, "pyopencl array"): _late_reader("interop._pyopencl_loading", "read_array"),
    (1, "kernel"): _stored_kernels.from_bytes,
    (1, "packed"): functools.partial(_late_reader("_packing", "read"), 1),
    (2, "packed"): functools.partial(_late_reader("_packing", "read"), 2),
    (2, "torch tensor"): _late_reader("interop._packed_torch", "read"),
    (2, "jax array"): _late_reader("interop._packed_jax", "read"),
}


def reduce_kernel(subject: Travelling) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    return rebuild, (_VERSION, "kernel", _stored_kernels.to_bytes(subject))


def snapshot(buffer: Buffer, protocol: int) -> object:
    """A copy even of host memory, since an out-of-band frame may be sent much later."""
    data = Buffer.tobytes(buffer)
    return pickle.PickleBuffer(data) if protocol >= _OUT_OF_BAND_PROTOCOL else data


def _reduce_buffer(buffer: Buffer, protocol: int = 2) -> _Reduced:
    data = snapshot(buffer, protocol)
    subclass = None if type(buffer) is Buffer else type(buffer)
    device, kind = _core.saved_placement(buffer)
    fields = (_VERSION, "buffer", subclass, data, buffer.nbytes, device, kind, buffer.alignment)
    return rebuild, fields, get_state(buffer) if subclass else None


def _reduce_array(array: Array, protocol: int = 2) -> _Reduced:
    subclass = None if type(array) is Array else type(array)
    dtype = stored_dtype(array.dtype)
    fields = (
        _VERSION,
        "array",
        subclass,
        array.buffer,
        dtype,
        array.shape,
        array.strides,
        array.offset,
    )
    return rebuild, fields, get_state(array) if subclass else None


def stored_dtype(dtype: np.dtype[Any]) -> object:
    """A name where one says everything, which is small and needs no other package's pickle."""
    if dtype.isbuiltin == 1:
        return _BUILTIN_NAMES[dtype.char]
    if dtype.metadata is not None or dtype.names is not None:
        return dtype
    package = getattr(dtype.type, "__module__", None)
    if package == "numpy":
        return dtype.str
    return dtype.name if package == "ml_dtypes" and dtype.isnative else dtype


def get_state(instance: object) -> Any:
    """What a subclass has added, in the form that `pickle` restores by itself."""
    if hasattr(instance, "__getstate__"):
        return instance.__getstate__()
    # Python 3.10 has no default `__getstate__`.
    slots = {
        name: getattr(instance, name)
        for cls in type(instance).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(instance, name)
    }
    attributes = getattr(instance, "__dict__", None) or None
    return (attributes, slots) if slots else attributes


def set_state(instance: object, state: Any) -> None:
    if hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(instance).update(attributes)
    for name, value in slots.items():
        setattr(instance, name, value)


def _copy_buffer(buffer: Buffer, memo: dict[int, Any] | None = None) -> Buffer:
    """`__copy__` and `__deepcopy__`, which stay on the device."""
    twin = _core.duplicate_buffer(buffer)
    state = None if type(buffer) is Buffer else get_state(buffer)
    if memo is not None:
        memo[id(buffer)] = twin
        state = copy.deepcopy(state, memo)
    if state is not None:
        set_state(twin, state)
    return twin


def unless_overridden(reducer: Callable[[Any, int], _Reduced]) -> Callable[[Any, int], Any]:
    """`__reduce_ex__`, which defers to a subclass's `__reduce__` as `object`'s does."""

    def reduce_ex(instance: Any, protocol: int) -> Any:
        reduce: object = type(instance).__reduce__
        if reduce is reducer:
            return reducer(instance, protocol)
        return instance.__reduce__()

    return reduce_ex


def install_hooks() -> None:
    hooks: dict[type, dict[str, object]] = {
        Array: {"__reduce__": _reduce_array, "__reduce_ex__": unless_overridden(_reduce_array)},
        Buffer: {
            "__reduce__": _reduce_buffer,
            "__reduce_ex__": unless_overridden(_reduce_buffer),
            "__copy__": _copy_buffer,
            "__deepcopy__": _copy_buffer,
        },
    }
    for cls, methods in hooks.items():
        for name, method in methods.items():
            setattr(cls, name, method)
