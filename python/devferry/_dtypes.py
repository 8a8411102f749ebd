"""NumPy's dtypes in the terms that the core needs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np


class Part(NamedTuple):
    """A stretch of an element that holds `size // word` numbers."""

    offset: int
    size: int
    word: int
    swapped: int


def describe(dtype: np.dtype[Any]) -> tuple[str, tuple[Part, ...]]:
    """A name that tells the type apart from all others except by byte order, and its parts."""
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds references to Python objects, which cannot be moved")
    if dtype.itemsize == 0:
        raise TypeError(f"dtype {dtype} has no size; give one, as in 'S8'")
    return _describe(dtype)


@functools.lru_cache(maxsize=256)
def _describe(dtype: np.dtype[Any]) -> tuple[str, tuple[Part, ...]]:
    return _name(dtype), tuple(_parts(dtype, 0))


def _is_record(dtype: np.dtype[Any]) -> bool:
    """A number may have fields too, as in `(np.uint32, rgba)`, but is copied as the number."""
    return dtype.names is not None and issubclass(dtype.type, np.void)


def _fields(dtype: np.dtype[Any]) -> list[tuple[str, np.dtype[Any], int]]:
    fields: Any = dtype.fields
    return [(name, fields[name][0], fields[name][1]) for name in dtype.names or ()]


def _name(dtype: np.dtype[Any]) -> str:
    if dtype.subdtype is not None:
        return f"{_name(dtype.subdtype[0])}{list(dtype.shape)}"
    if _is_record(dtype):
        fields = ", ".join(
            f"{str(name)!r}: {_name(t)} at {offset}" for name, t, offset in _fields(dtype)
        )
        return f"{{{fields}}} in {dtype.itemsize} bytes"
    return dtype.str[1:] if issubclass(dtype.type, np.flexible) else dtype.name


def _word(dtype: np.dtype[Any]) -> int:
    if issubclass(dtype.type, np.flexible):
        return 4 if dtype.kind == "U" else 1
    return dtype.itemsize // 2 if "complex" in dtype.name else dtype.itemsize


def _parts(dtype: np.dtype[Any], offset: int) -> Iterator[Part]:
    base = dtype.base
    if dtype.itemsize == 0:
        return
    if not _is_record(base) and base.subdtype is None:
        yield Part(offset, dtype.itemsize, _word(base), int(not base.isnative))
    elif dtype.subdtype is not None:
        for start in range(offset, offset + dtype.itemsize, base.itemsize):
            yield from _parts(base, start)
    else:
        for _, field, field_offset in _fields(dtype):
            yield from _parts(field, offset + field_offset)
