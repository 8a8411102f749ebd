"""The function that all of devferry's pickles call, its registry of readers, and pickling helpers.

Stored pickles name `devferry._pickling.rebuild` and its arguments, so neither may ever change. A
change of format gets a new version, and the readers of the old ones stay.

Each module that defines a stored form registers its readers here, so this one imports none of them.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from devferry._errors import FormatError

VERSION = 1
# The version of other libraries' arrays, and of a `Packed` that holds any.
FOREIGN_VERSION = 2

Reduced = tuple[Callable[..., Any], tuple[Any, ...], Any]

_readers: dict[tuple[int, str], Callable[..., Any]] = {}


def register_reader(version: int, what: str, reader: Callable[..., Any]) -> None:
    """Make `rebuild(version, what, *fields)` return `reader(*fields)`."""
    _readers[version, what] = reader


def rebuild(version: int, what: str, *fields: Any) -> Any:
    """Recreate an object from what one of the reducers stored."""
    reader = _readers.get((version, what))
    if reader is None:
        raise FormatError(
            f"cannot load a pickled {what!r} of format version {version!r}: "
            "it is damaged or from a newer devferry, so try upgrading"
        )
    return reader(*fields)


def get_state(instance: object) -> Any:
    """The attributes that a subclass has added, in the form that `pickle` restores by itself."""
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


def unless_overridden(reducer: Callable[[Any, int], Reduced]) -> Callable[[Any, int], Any]:
    """A `__reduce_ex__` that calls `reducer`, unless a subclass has its own `__reduce__`."""

    def reduce_ex(instance: Any, protocol: int) -> Any:
        reduce: object = type(instance).__reduce__
        if reduce is reducer:
            return reducer(instance, protocol)
        return instance.__reduce__()

    return reduce_ex
