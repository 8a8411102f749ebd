"""Arrays and buffers in `pickle` and `copy`. The fields that they store are permanent."""

from __future__ import annotations

import copy
import pickle
import warnings
from typing import Any

import numpy as np

from devferry import _core, _pickling
from devferry._core import Array, Buffer
from devferry._errors import PlacementWarning
from devferry._pickling import (
    VERSION,
    Reduced,
    get_state,
    rebuild,
    register_reader,
    set_state,
    unless_overridden,
)

_OUT_OF_BAND_PROTOCOL = 5

# `dtype.str` formats the name anew each time, which shows in a small array's pickle.
_BUILTIN_NAMES = {code: np.dtype(code).str for code in np.typecodes["All"]}


def _read_buffer(
    subclass: type[Buffer] | None, data: object, nbytes: int, device: str, kind: str, alignment: int
) -> Buffer:
    buffer, warning = _core.restore_buffer(subclass, data, nbytes, device, kind, alignment)
    if warning:
        warnings.warn(warning, PlacementWarning, stacklevel=3)
    return buffer


def snapshot(buffer: Buffer, protocol: int) -> object:
    """The bytes to pickle. Even host memory is copied, since its frame may be sent much later."""
    data = Buffer.tobytes(buffer)
    return pickle.PickleBuffer(data) if protocol >= _OUT_OF_BAND_PROTOCOL else data


def _reduce_buffer(buffer: Buffer, protocol: int = 2) -> Reduced:
    data = snapshot(buffer, protocol)
    subclass = None if type(buffer) is Buffer else type(buffer)
    device, kind = _core.saved_placement(buffer)
    fields = (VERSION, "buffer", subclass, data, buffer.nbytes, device, kind, buffer.alignment)
    return rebuild, fields, get_state(buffer) if subclass else None


def _reduce_array(array: Array, protocol: int = 2) -> Reduced:
    subclass = None if type(array) is Array else type(array)
    dtype = stored_dtype(array.dtype)
    fields = (
        VERSION,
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
    """The dtype's name if that identifies it, else the dtype itself.

    A name is smaller, and does not depend on how another package pickles its types.
    """
    if dtype.isbuiltin == 1:
        return _BUILTIN_NAMES[dtype.char]
    if dtype.metadata is not None or dtype.names is not None:
        return dtype
    package = getattr(dtype.type, "__module__", None)
    if package == "numpy":
        return dtype.str
    return dtype.name if package == "ml_dtypes" and dtype.isnative else dtype


def _copy_buffer(buffer: Buffer, memo: dict[int, Any] | None = None) -> Buffer:
    """Serves as `__copy__` and `__deepcopy__`. The data never leaves the device."""
    twin = _core.duplicate_buffer(buffer)
    state = None if type(buffer) is Buffer else get_state(buffer)
    if memo is not None:
        memo[id(buffer)] = twin
        state = copy.deepcopy(state, memo)
    if state is not None:
        set_state(twin, state)
    return twin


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
    register_reader(VERSION, "buffer", _read_buffer)
    register_reader(VERSION, "array", _core.restore_array)
    # The pickle of a subclass that reuses one of these may name it as a member of `_pickling`.
    for hook in (_reduce_array, _reduce_buffer, _copy_buffer):
        setattr(_pickling, hook.__name__, hook)
