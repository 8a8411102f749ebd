"""Lets the compiled functions and methods be pickled, as in `pool.map(dv.Array.get, arrays)`.

They are pickled by their public names, like Python's own functions.
"""

from __future__ import annotations

import copyreg
import functools
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from devferry import _core


def _members(package: ModuleType) -> Iterator[tuple[str, object]]:
    for name in package.__all__:
        value = getattr(package, name)
        yield name, value
        for attribute, member in vars(value).items() if isinstance(value, type) else ():
            if isinstance(member, classmethod):
                yield f"{name}.{attribute}.__func__", member.__func__
            else:
                yield f"{name}.{attribute}", member


@functools.cache
def _names(package: ModuleType) -> dict[int, str]:
    return {id(member): name for name, member in _members(package)}


def _reduce(package: ModuleType, function: object) -> Any:
    name = _names(package).get(id(function))
    if name is None:
        raise TypeError(f"cannot pickle {function!r}, which has no public name")
    return pkgutil.resolve_name, (f"devferry:{name}",)


def install_hooks(package: ModuleType) -> None:
    """Both types are devferry's own, so other extensions' functions pickle as they did before."""
    for function in (_core.to_device, _core.Array.get):
        copyreg.pickle(type(function), functools.partial(_reduce, package))
