"""Lets the compiled functions and methods be pickled, as in `pool.map(dv.Array.get, arrays)`.

They are pickled by their public names, like Python's own functions.
"""

from __future__ import annotations

import copyreg
import functools
import pkgutil
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from devferry import _core

_Reducer = Callable[[Any], Any]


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


def _reduce_function(package: ModuleType, function: object) -> object:
    name = _names(package).get(id(function))
    return name and (pkgutil.resolve_name, (f"devferry:{name}",))


def _reduce_method(package: ModuleType, method: Any) -> object:
    is_ours = id(method.__func__) in _names(package)
    return is_ours and (getattr, (method.__self__, method.__name__))


def _register(cls: type, reduce_ours: _Reducer) -> None:
    """Other nanobind extensions may share `cls`. Their functions pickle as they did before."""
    earlier = copyreg.dispatch_table.get(cls)

    def reduce(subject: object) -> Any:
        return reduce_ours(subject) or (earlier(subject) if earlier else subject.__reduce_ex__(2))

    copyreg.pickle(cls, reduce)


def install_hooks(package: ModuleType) -> None:
    method: Any = vars(_core.Array)["get"]
    _register(type(_core.to_device), functools.partial(_reduce_function, package))
    _register(type(method), functools.partial(_reduce_function, package))
    _register(type(method.__get__(object())), functools.partial(_reduce_method, package))
