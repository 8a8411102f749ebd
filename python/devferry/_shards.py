"""`Shard`, and the boxes of the arrays that are sharded by nature."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

from devferry import _core

Dims = tuple[int, ...]
# The shape of a whole array, and the offset of a box in it.
Window = tuple[Dims, Dims]
# The memory of each box that this process has of one array.
Boxes = tuple[tuple[Any, Window], ...]


def _to_dims(value: Any, what: str) -> Dims:
    try:
        return tuple(map(operator.index, value if isinstance(value, Iterable) else [value]))
    except TypeError:
        raise TypeError(f"{what} must be integers, not {value!r}") from None


class Shard:
    """This process's box of a larger array, as a leaf to save or to load into.

    `local` holds the elements from index `offset` on, in an array of `shape`. It may be any array,
    in any layout, and may be empty. It is not copied.
    """

    __module__ = "devferry"

    def __init__(
        self,
        local: Any,
        *,
        shape: Iterable[SupportsIndex] | SupportsIndex,
        offset: Iterable[SupportsIndex] | SupportsIndex,
    ) -> None:
        if not hasattr(local, "shape"):
            raise TypeError(f"a shard's local part must be an array, not {type(local).__name__}")
        self._local = local
        self._shape, self._offset = _to_dims(shape, "shape"), _to_dims(offset, "offset")
        _core.check_box(self._shape, self._offset, tuple(local.shape))

    @property
    def local(self) -> Any:
        """The array that was given."""
        return self._local

    @property
    def shape(self) -> Dims:
        """The shape of the whole array."""
        return self._shape

    @property
    def offset(self) -> Dims:
        """The index in the whole array of the first element of `local`."""
        return self._offset

    def __repr__(self) -> str:
        local = f"<{type(self._local).__name__} {tuple(self._local.shape)}>"
        return f"Shard({local}, shape={self._shape}, offset={self._offset})"


class SeveralBoxes:
    """A leaf like `Shard`, for devferry's own adapters."""

    def __init__(self, boxes: Boxes) -> None:
        self.boxes = boxes


def boxes_of_jax_array(array: Any) -> Boxes:
    """Each distinct box that this process's devices hold."""
    boxes = {
        tuple(part.start or 0 for part in shard.index): shard.data
        for shard in array.addressable_shards
    }
    return tuple((data, (tuple(array.shape), offset)) for offset, data in boxes.items())
