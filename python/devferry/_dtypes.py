"""Names for NumPy's simple dtypes: those that are neither records nor subarrays.

The core puts the names of records and subarrays together from these. Checkpoints store them.
"""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

import numpy as np

from devferry import _core

_FLEXIBLE = (np.dtypes.BytesDType, np.dtypes.StrDType, np.dtypes.VoidDType)
# A name from a file must look like this before NumPy's own parser sees it.
_STORED_NAME = re.compile(r"(?:[a-z]{3}[a-z0-9_]*|[SUV]\d+)(?:\[\d*[A-Za-z]+\])?", re.ASCII)

# The types that NumPy cannot find by name, keyed by the label that each was given.
_labelled: dict[str, np.dtype[Any]] = {}


@functools.lru_cache(maxsize=256)
def describe(dtype: np.dtype[Any]) -> tuple[str, int, bool]:
    """The type's name, the size of the words that byte order applies to, and if they are swapped.

    Two types have the same name only if they are equal apart from byte order.
    """
    if isinstance(dtype, _FLEXIBLE):
        return dtype.str[1:], 4 if dtype.kind == "U" else 1, not dtype.isnative
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    name = native.name if _is_known_by_name(native) else _label(native)
    word = dtype.itemsize // 2 if "complex" in dtype.name else dtype.itemsize
    return name, word, not dtype.isnative


@functools.lru_cache(maxsize=256)
def named(name: str) -> np.dtype[Any]:
    """The native type that `describe` calls `name`.

    Aliases raise `ValueError`, because the meaning of one such as `int` depends on the machine.
    """
    if not _STORED_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a simple dtype")
    dtype = _core.parse_dtype(name)
    if describe(dtype)[0] != name:
        raise ValueError(f"{name} is an alias of {dtype}")
    return dtype


def _is_known_by_name(dtype: np.dtype[Any]) -> bool:
    """Whether the type's name identifies it.

    Another package's type may have parameters that its name omits, or share its name with another.
    """
    with contextlib.suppress(TypeError):
        if np.dtype(dtype.name) == dtype:
            return True
    # The core knows these names, even if some package has since taken one over in NumPy.
    return getattr(dtype.type, "__module__", None) == "ml_dtypes"


def _label(dtype: np.dtype[Any]) -> str:
    """A name that is valid in this process only. Unequal types never share one."""
    for label, known in _labelled.copy().items():
        if known == dtype:
            return label
    label, count = f"<{dtype!r}>", 1
    # Compare by identity too, since a type with a NaN for a parameter may not equal itself.
    while (holder := _labelled.setdefault(label, dtype)) is not dtype and holder != dtype:
        count += 1
        label = f"<{dtype!r}, number {count}>"
    return label
