"""NumPy's dtypes in the terms that the core needs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

_FLEXIBLE = (np.dtypes.BytesDType, np.dtypes.StrDType, np.dtypes.VoidDType)

# The types that NumPy cannot find by their names, by what each is called here.
_labelled: dict[str, np.dtype[Any]] = {}


class Part(NamedTuple):
    """A stretch of an element that holds `size // word` numbers."""

    offset: int
    size: int
    word: int
    swapped: int


def describe(dtype: np.dtype[Any]) -> tuple[str, tuple[Part, ...]]:
    """A name that tells the type apart from all others, and its parts.

    Byte order and the titles of fields do not count, so types that differ only in those match.
    """
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds references to Python objects, which cannot be moved")
    if dtype.itemsize == 0:
        raise TypeError(f"dtype {dtype} has no size; give one, as in 'S8'")
    return _describe(dtype)


@functools.lru_cache(maxsize=256)
def _describe(dtype: np.dtype[Any]) -> tuple[str, tuple[Part, ...]]:
    return name_of(dtype), tuple(_parts(dtype, 0))


def _is_record(dtype: np.dtype[Any]) -> bool:
    """A number may have fields too, as in `(np.uint32, rgba)`, but is copied as the number."""
    return dtype.names is not None and isinstance(dtype, np.dtypes.VoidDType)


def _fields(dtype: np.dtype[Any]) -> list[tuple[str, np.dtype[Any], int]]:
    fields: Any = dtype.fields
    return [(name, fields[name][0], fields[name][1]) for name in dtype.names or ()]


def title_of(record: np.dtype[Any], name: str) -> object:
    """None for a field that has no title."""
    fields: Any = record.fields
    return fields[name][2] if len(fields[name]) > 2 else None


def name_of(dtype: np.dtype[Any], *, stored: bool = False) -> str:
    """The name by which types match, or the `stored` one, which has titles as in `('x', 's0')`."""
    if dtype.subdtype is not None:
        return f"{name_of(dtype.subdtype[0], stored=stored)}{list(dtype.shape)}"
    if _is_record(dtype):
        fields = []
        for name, field, offset in _fields(dtype):
            title = title_of(dtype, name) if stored else None
            key = (str(title), str(name)) if isinstance(title, str) else str(name)
            fields.append(f"{key!r}: {name_of(field, stored=stored)} at {offset}")
        return f"{{{', '.join(fields)}}} in {dtype.itemsize} bytes"
    if isinstance(dtype, _FLEXIBLE):
        return dtype.str[1:]
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    return native.name if _is_known_by_name(native) else _label(native)


def _is_known_by_name(dtype: np.dtype[Any]) -> bool:
    """Another package's type may have parameters that its name omits, or the name of another."""
    with contextlib.suppress(TypeError):
        if np.dtype(dtype.name) == dtype:
            return True
    # The core knows these names, even if some package has since taken one over in NumPy.
    return getattr(dtype.type, "__module__", None) == "ml_dtypes"


def _label(dtype: np.dtype[Any]) -> str:
    """Equal types share a label and others never do, whatever they print. It is of this process."""
    for label, known in _labelled.copy().items():
        if known == dtype:
            return label
    label, count = f"<{dtype!r}>", 1
    # By identity too, since a type with a NaN for a parameter may not equal itself.
    while (holder := _labelled.setdefault(label, dtype)) is not dtype and holder != dtype:
        count += 1
        label = f"<{dtype!r}, number {count}>"
    return label


def _word(dtype: np.dtype[Any]) -> int:
    if isinstance(dtype, _FLEXIBLE):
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
