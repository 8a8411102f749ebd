"""A checkpoint's tree before its arrays are read, and what `save` noted about its objects."""

from __future__ import annotations

import collections
import itertools
from typing import Any, NamedTuple

import numpy as np

from devferry import _core
from devferry._trees import key_text

# The origin of an array that holds what PyTorch pickled, for want of a plainer form.
PICKLED = "pickled by torch"


class Stored(NamedTuple):
    """An array or a kernel in the file."""

    leaf: int
    name: str
    is_kernel: bool
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    device: str | None  # None in another program's file.
    twin: int  # The first leaf that is the same array as this one.


def join(name: str | None, key: Any) -> str:
    """The dotted name of a child. The root's name is None, because a key may be empty."""
    return key_text(key) if name is None else f"{name}.{key_text(key)}"


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """The items of a container in `Saved.tree`. None for a leaf."""
    if type(node) is dict:
        return list(node.items())
    return list(enumerate(node)) if type(node) in (list, tuple) else None


def _dict_in(notes: Any, field: str) -> dict[str, Any]:
    value = notes.get(field) if isinstance(notes, dict) else None
    return value if isinstance(value, dict) else {}


class Saved:
    def __init__(self, restore: _core.Restore) -> None:
        skeleton, leaves, notes = restore.contents()
        self._described = {ordinal: (leaf, rest) for leaf, (ordinal, *rest) in enumerate(leaves)}
        self._ordinals = itertools.count()
        self._origins = _dict_in(notes, "origins")
        self._metadata = _dict_in(notes, "metadata")
        self._counters = _dict_in(notes, "counters")
        self._usual_origin = notes.get("arrays", "") if isinstance(notes, dict) else ""
        # Both by dotted name. A container can have the same name as a leaf.
        self.leaves: dict[str, Any] = {}
        self.containers: dict[str | None, Any] = {}
        self.tree = self._index(skeleton, None)

    def _index(self, node: Any, name: str | None) -> Any:
        """Returns the node with a `Stored` for each array and kernel."""
        if (items := children(node)) is None:
            if described := self._described.get(next(self._ordinals)):
                node = Stored(described[0], name or "", *described[1])
            self.leaves[name or ""] = node
            return node
        items = [(key, self._index(child, join(name, key))) for key, child in items]
        node = dict(items) if type(node) is dict else type(node)(child for _, child in items)
        self.containers[name] = node
        return node

    def origin(self, name: str) -> str:
        """What the leaf was when it was saved, such as "torch" or "path". Empty if unknown."""
        usual = self._usual_origin if isinstance(self.leaves[name], Stored) else ""
        return str(self._origins.get(name, usual))

    def is_state_dict(self, name: str | None) -> bool:
        """Whether the container is that of a PyTorch module."""
        return (name or "") in self._metadata

    def with_metadata(self, container: Any, name: str | None) -> Any:
        """Gives a new dict the `_metadata` that its state dict had, if any."""
        metadata = self._metadata.get(name or "")
        if metadata is None or not isinstance(container, dict):
            return container
        if not hasattr(container, "__dict__"):
            container = collections.OrderedDict(container)
        container._metadata = collections.OrderedDict(metadata)
        return container

    def rebuild(self, node: Any, name: str | None, items: list[tuple[Any, Any]]) -> Any:
        """A container of the saved node's kind."""
        if type(node) is dict:
            is_counter = (name or "") in self._counters
            return self.with_metadata(
                collections.Counter(dict(items)) if is_counter else dict(items), name
            )
        return type(node)(value for _, value in items)
