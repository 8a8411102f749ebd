"""Converts signatures, which the C++ core parses, to the compiler's types, and back."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from devferry import _core

from .types import SCALAR_CODES, ArrayType, Element, Named, Type, element_type, tuple_like

# The type of an argument or a result. `None` stands for Python's `None`.
Tree = Type | None | tuple["Tree", ...]


@dataclass(frozen=True)
class Signature:
    """A parsed signature. `result` is "void", or `None` if the text omits it.

    `modes` has one item for each number and array in `parameters`, in order.
    """

    result: Tree | str
    parameters: tuple[Tree, ...]
    modes: tuple[str, ...]


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Signature:
    declared, (nesting, parameters) = _core.parse_signature(text)
    result: Tree | str = None
    if declared is not None:
        result = _nested(*declared)[0] if declared[0] else "void"
    return Signature(result, _nested(nesting, parameters), tuple(each[4] for each in parameters))


def element_named(name: str) -> Element | None:
    """The number or record type that a signature would mean by `name`, if any."""
    try:
        ((dtype, *_),) = _core.parse_signature(f"({name}*)")[1][1]
    except (TypeError, ValueError):
        return None
    return element_type(dtype)


def map_types(tree: Tree, function: Callable[[Type], Any], none: Any = None) -> Any:
    if isinstance(tree, tuple):
        return tuple_like(tree, [map_types(item, function, none) for item in tree])
    return none if tree is None else function(tree)


def spell(tree: object) -> str:
    """Writes a tree, whose leaves are types or their text, as a signature does."""
    if isinstance(tree, Named):
        items = (f"{name}={spell(item)}" for name, item in zip(tree.names, tree, strict=True))
        return f"{tree.head}({', '.join(items)})"
    if isinstance(tree, tuple):
        return f"tuple({', '.join(map(spell, tree))})"
    return "none" if tree is None else str(tree)


def _type_of(parameter: _core._Parameter) -> Type:
    dtype, form, rank, order, _ = parameter
    element = element_type(dtype)
    if element is None or form == "pointer":
        raise TypeError(
            f"a compiled Python function cannot take {'a pointer' if element else dtype}: it takes "
            f"numbers and arrays of records, {', '.join(SCALAR_CODES)}"
        )
    return element if form == "number" else ArrayType(element, rank, order)  # type: ignore[return-value]


def _nested(nesting: str, parameters: list[_core._Parameter]) -> tuple[Tree, ...]:
    types = map(_type_of, parameters)
    if not nesting:
        return tuple(types)
    return tuple(item for _, item in _items(iter(re.findall(r"[^,()=]+[(=]?|\)", nesting)), types))


def _items(tokens: Iterator[str], types: Iterator[Type]) -> Iterator[tuple[str, Tree]]:
    """Yields the name and the type of each item, up to the parenthesis that closes a tuple."""
    name = ""
    while (token := next(tokens, ")").strip()) != ")":
        if token.endswith("="):
            name = token[:-1]
        elif token.endswith("("):
            fields = list(_items(tokens, types))
            names, items = (each[0] for each in fields), tuple(each[1] for each in fields)
            yield name, items if token == "tuple(" else Named(token[:-1], names, items)
        else:
            yield name, None if token == "none" else next(types)
