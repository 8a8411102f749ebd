"""What is known about an object's state before its `load_state_dict` has seen it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from devferry._restoring.saved import Stored


class Owner:
    """The rules for any object: it gets whatever was saved for it."""

    # The library of arrays that the object does not have yet, if the file does not say.
    usual_origin = ""
    # Whether it has only the names that its `state_dict` has now.
    has_fixed_names = False

    def mismatches(self) -> Iterator[tuple[str, str]]:
        """The names, with reasons, for which its `load_state_dict` would refuse the saved state."""
        return iter(())

    def is_free_form(self, name: str) -> bool:
        """Whether one of its fixed names may hold any tree."""
        return False

    def may_replace(self, name: str, array: Any, stored: Stored) -> bool:
        """Whether the object gets a new array in place of its own, which need not fit the file."""
        shape = getattr(array, "shape", None)
        return shape is not None and 0 in shape and tuple(shape) != stored.shape

    def blank_for(self, name: str, stored: Stored) -> Any:
        """New memory for an array that the object does not have yet, or None if any will do."""
        return None
