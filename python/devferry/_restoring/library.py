"""How new arrays of one library are made, either as a file has them or like a template."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from devferry import _core
from devferry._core import Buffer, Device
from devferry._shards import Dims, Window

# Each piece of memory to fill. If it is only a box of its array, it comes with its window.
Parts = Sequence[tuple[Any, Window | None]]

# From this size, devferry's memory is all on huge pages, and so fills faster than NumPy's.
_MIN_HUGE_BYTES = 4 << 20


class Blank(NamedTuple):
    """A new array like a template, before it is read."""

    parts: Parts
    finish: Callable[[], Any]


def whole(array: Any) -> Blank:
    return Blank([(array, None)], lambda: array)


class Library:
    """The steps that differ between libraries. This class has those for NumPy."""

    name = "NumPy"
    arrangement = _core.Arrangement.AS_SAVED
    # Whether mapped arrays must survive a write, because the library has no read-only flag.
    copies_on_write = False

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        return True

    def choose_device(self, wanted: Device | None, saved: str | None) -> Any:
        """The library's own device. Raises `ValueError` if it cannot use the one that is wanted."""
        if wanted is not None and wanted.backend != "cpu":
            raise ValueError(f"NumPy's arrays are on the host, so they cannot be on {wanted}")

    def allocate(self, nbytes: int, device: Any) -> Any:
        """Contiguous bytes. None leaves the allocation to the core."""
        if nbytes < _MIN_HUGE_BYTES:
            return np.empty(nbytes, np.uint8)
        return np.asarray(Buffer(nbytes, device="cpu", kind="device"))

    def adopt(self, mapped: Buffer) -> Any:
        """The pages of a file, in the form that `allocate` gives."""
        return np.asarray(mapped)

    def view(
        self, memory: Any, device: Any, dtype: Any, shape: Dims, strides: Dims, offset: int
    ) -> Any:
        """Called once the memory has been filled."""
        return np.ndarray(shape, dtype, memory, offset, strides)

    def convert(self, array: Any, origin: str) -> Any:
        """Gives one of the library's arrays what else the file noted about it."""
        return array

    def blank(self, template: Any, origin: str, device: Device | None) -> Blank:
        self.choose_device(device, None)
        return whole(np.empty_like(template, subok=not isinstance(template, np.memmap)))

    def parts_of(self, array: Any) -> Parts:
        """The memory of an existing array."""
        return [(array, None)]

    def as_destination(self, array: Any) -> Any:
        """One of the parts, in a form that the core can write."""
        return array

    def tie_of(self, template: Any) -> Hashable | None:
        """Equal for templates that are tied weights. None if the library has no such thing."""
        return None
