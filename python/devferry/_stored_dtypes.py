"""NumPy's dtypes from what a checkpoint stores: the name, with titles, and parts of `_dtypes`."""

from __future__ import annotations

import ast
import functools
import re
from typing import Any

import numpy as np

from devferry import _core, _dtypes
from devferry._errors import FormatError

_SIMPLE = re.compile(r"(?:[a-z]{3}[a-z0-9_]*|[SUV]\d+)(?:\[\d*[A-Za-z]+\])?", re.ASCII)
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_FIELD = re.compile(rf"({_STRING}|\({_STRING}, {_STRING}\)): ")
_OFFSET = re.compile(r" at (\d+)(?:, )?")
_SIZE = re.compile(r"\} in (\d+) bytes")
_AXES = re.compile(r"\[(\d+(?:, \d+)*)\]")

_SPARE_STEPS = 10_000

_Parts = tuple[tuple[int, int, int, int], ...]


@functools.lru_cache(maxsize=256)
def _simple_type(name: str) -> np.dtype[Any]:
    """Only by its own name, since what an alias such as `int` means depends on the machine."""
    dtype: np.dtype[Any] = _core.parse_dtype(name)
    if _dtypes.describe(dtype)[0] != name:
        raise ValueError(f"{name} is an alias of {dtype}")
    return dtype


class _NameReader:
    """Reads a name such as `{'id': int16 at 0, 'rgb': uint8[3] at 2} in 5 bytes`.

    A field's name is any string literal: which letters `repr` escapes depends on Python's version.
    One with a title is a pair of them, the title first.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.position = 0

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self.name, self.position)
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = self.take(pattern)
        if not match:
            raise ValueError(f"the name is malformed at letter {self.position}")
        return match

    def read_type(self) -> np.dtype[Any]:
        simple = self.take(_SIMPLE)
        dtype = _simple_type(simple[0]) if simple else self.read_record()
        while axes := self.take(_AXES):
            dtype = np.dtype((dtype, tuple(map(int, axes[1].split(",")))))
        return dtype

    def read_record(self) -> np.dtype[Any]:
        self.expect(re.compile(r"\{"))
        fields: Any = {"names": [], "titles": [], "formats": [], "offsets": []}
        while field := self.take(_FIELD):
            key = ast.literal_eval(field[1])
            title, name = key if isinstance(key, tuple) else (None, key)
            fields["names"].append(name)
            fields["titles"].append(title)
            fields["formats"].append(self.read_type())
            fields["offsets"].append(int(self.expect(_OFFSET)[1]))
        dtype: np.dtype[Any] = np.dtype(fields | {"itemsize": int(self.expect(_SIZE)[1])})
        return dtype


def _with_swaps(dtype: np.dtype[Any], offset: int, swapped: set[tuple[int, int]]) -> np.dtype[Any]:
    """`swapped` has the offset and size of each part that is not in native byte order."""
    base = dtype.base
    if base.names is None and base.subdtype is None:
        return dtype.newbyteorder() if (offset, dtype.itemsize) in swapped else dtype
    if dtype.subdtype is not None:
        return np.dtype((_with_swaps(base, offset, swapped), dtype.shape))
    names = dtype.names or ()
    members: Any = dtype.fields
    offsets = [members[name][1] for name in names]
    formats = [_with_swaps(members[n][0], offset + members[n][1], swapped) for n in names]
    titles = [_dtypes.title_of(dtype, name) for name in names]
    fields: Any = {"names": names, "titles": titles, "formats": formats, "offsets": offsets}
    record: np.dtype[Any] = np.dtype(fields | {"itemsize": dtype.itemsize})
    return record


def _count_parts(dtype: np.dtype[Any]) -> int:
    """How many steps `_dtypes.describe` would take. A short name can stand for billions."""
    if dtype.itemsize == 0:
        return 0
    if dtype.names is not None:
        return sum(_count_parts(dtype[name]) for name in dtype.names) or 1
    if dtype.base.names is None and dtype.base.subdtype is None:
        return 1
    return dtype.itemsize // dtype.base.itemsize * _count_parts(dtype.base)


def restore(name: str, itemsize: int, parts: _Parts) -> np.dtype[Any]:
    """A type that NumPy has no name for, such as one that C++ made up, becomes raw bytes.

    It is not cached, because whoever gets a record type can rename its fields in place.
    """
    try:
        reader = _NameReader(name)
        dtype = reader.read_type()
        dtype = _with_swaps(dtype, 0, {(start, size) for start, size, _, swap in parts if swap})
        if (
            reader.position == len(name)
            and dtype.itemsize == itemsize
            and not dtype.shape
            and _count_parts(dtype) <= len(parts) + _SPARE_STEPS
            and sorted(_dtypes.describe(dtype)[1]) == sorted(parts)
        ):
            return dtype
    except (TypeError, ValueError, SyntaxError, OverflowError, RecursionError):
        pass
    try:
        return np.dtype((np.void, itemsize))
    except (TypeError, ValueError, OverflowError):
        raise FormatError(f"a stored dtype of {itemsize} bytes is too large for NumPy") from None


@functools.lru_cache(maxsize=256)
def stored_name(dtype: np.dtype[Any]) -> str:
    """The name from which `restore` gives this very type. Raises `TypeError` if there is none."""
    name, parts = _dtypes.name_of(dtype, stored=True), _dtypes.describe(dtype)[1]
    if (restored := restore(name, dtype.itemsize, parts)) != dtype:
        raise TypeError(f"dtype {dtype} would come back as {restored}; view the array as that")
    return name
