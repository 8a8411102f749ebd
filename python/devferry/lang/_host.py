"""The host functions of `numba.cuda` that nearly every program calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike

from devferry import _core
from devferry._kernel import queue_or_stream


class Stream(_core.Queue):
    """A queue that is done with a launch's NumPy arrays when the launch returns, as Numba's is."""

    _waits_for_host_arrays = True

    @contextlib.contextmanager
    def auto_synchronize(self) -> Iterator[Stream]:
        """Wait for the stream at the end of a `with` block."""
        yield self
        self.synchronize()


def _placement(stream: object) -> dict[str, Any]:
    """A stream only chooses the device. Numba reads a host array before its call returns."""
    queue: Any = queue_or_stream(None, stream)
    return {} if queue is None else {"device": _core.named_device(queue=queue)}


def to_device(
    obj: object, stream: object = 0, copy: bool = True, to: _core.Array | None = None
) -> _core.Array:
    """Copy `obj` to the default device, or into `to`. With `copy=False`, only allocate.

    As in Numba, an array that is on a device already is returned as it is.
    """
    if to is None:
        if isinstance(obj, _core.Array):
            return obj
        if hasattr(obj, "__cuda_array_interface__"):
            return _core.view(obj)
        make = _core.to_device if copy else _core.empty_like
        return make(obj, **_placement(stream))
    if copy:
        to.copy_to_device(obj)
    return to


def device_array(
    shape: int | Sequence[int],
    dtype: DTypeLike = "float64",
    strides: Sequence[int] | None = None,
    order: Literal["C", "F"] = "C",
    stream: object = 0,
) -> _core.Array:
    """An uninitialized array on the default device. `strides` must be those of a compact array."""
    array = _core.empty(shape, dtype, order=order, **_placement(stream))
    if strides is None:
        return array
    return _core.Array(array.shape, array.dtype, buffer=array.buffer, strides=strides)


def device_array_like(ary: object, stream: object = 0) -> _core.Array:
    """An uninitialized array on the default device, with the shape, type and order of `ary`."""
    return _core.empty_like(ary, **_placement(stream))


def stream() -> Stream:
    """A new queue on the default device."""
    return Stream()


def synchronize() -> None:
    """Wait for the work in every queue."""
    _core.finish_all_queues()
