"""What is known about an object's state before its `load_state_dict` has seen it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from devferry._core import Device
from devferry._restoring.saved import Stored


class Owner:
    """The rules for any object: it gets whatever was saved for it, in new arrays."""

    # Whether it has only the names that its `state_dict` has now.
    has_fixed_names = False

    def origin_for(self, saved_origin: str) -> str:
        """The library of an array that the object does not have yet."""
        return saved_origin

    def key_for(self, name: str, saved_key: Any) -> Any:
        """The key of an item that the object does not have yet."""
        return saved_key

    def fills_in_place(self, name: str) -> bool:
        """Whether the object's own array can be read into.

        That is not safe in general. The array may be another object's too, and `load_state_dict`
        may compare it with what it is given, or clear it first.
        """
        return False

    def mismatches(self) -> Iterator[tuple[str, str]]:
        """The names, with reasons, for which its `load_state_dict` would refuse the saved state."""
        return iter(())

    def is_free_form(self, name: str) -> bool:
        """Whether one of its fixed names may hold any tree."""
        return False

    def may_replace(self, name: str, array: Any, stored: Stored) -> bool:
        """Whether the object gets a new array in place of its own, which need not fit the file."""
        shape = getattr(array, "shape", None)
        return shape is not None and 0 in (*shape, *stored.shape) and tuple(shape) != stored.shape

    def blank_for(self, stored: Stored, device: Device | None) -> Any:
        """New memory for an array that the object does not have yet, or None if any will do."""
        return None
