"""Decides whether `a[...] = x` may leave the cast of a NumPy array to the copy.

Assignment promises NumPy's values, warnings and errors. A converting copy reports nothing, and has
its own values where NumPy's are undefined, so it stands in only where neither can be told.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Each piece is read several times, so it should fit in the cache.
_PIECE_ELEMENTS = 1 << 16


def casts_quietly(values: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Whether NumPy would cast `values` to `dtype` with defined results, and report nothing.

    Both types are ones that copies convert between. It reads the values if it has to.
    """
    source = values.dtype
    if _rounds_otherwise(dtype):
        return False
    if source.kind not in "biu" and np.geterr()["invalid"] not in ("ignore", "warn"):
        return False  # NumPy would report a signalling NaN, which takes a pass of its own to find.
    if dtype.kind == "b" or np.can_cast(source, dtype, "safe"):
        return True
    if source.kind == "c" and dtype.kind != "c":
        return False  # NumPy warns that the imaginary part is lost.
    if dtype.kind in "iu":
        return source.kind in "iu" or _all_truncate_into(values, np.iinfo(dtype))
    if np.geterr()["under"] != "ignore":
        return False
    # ml_dtypes reports an overflow only for a value beyond the range of `float32`.
    limits = np.finfo(dtype if issubclass(dtype.type, np.inexact) else np.dtype(np.float32))
    largest = float(limits.max)
    if np.can_cast(source, limits.dtype, "safe"):
        return True
    if source.kind in "iu" and np.iinfo(source).max <= largest:
        return True
    parts = (values.real, values.imag) if source.kind == "c" else (values,)
    part_type = limits.dtype if dtype.kind == "c" else dtype
    return all(
        _lies_between(piece, -largest, largest) or _raises_no_flag(piece, part_type)
        for part in parts
        for piece in _pieces(part)
    )


def _rounds_otherwise(dtype: np.dtype[Any]) -> bool:
    """Before 0.7, ml_dtypes rounded to its types by way of `float32`, and copies do not."""
    if dtype.type.__module__ != "ml_dtypes":
        return False
    return np.lib.NumpyVersion(sys.modules["ml_dtypes"].__version__) < "0.7.0"


def _all_truncate_into(values: NDArray[Any], limits: np.iinfo[Any]) -> bool:
    return all(_lies_between(piece, limits.min - 1, limits.max + 1) for piece in _pieces(values))


def _pieces(values: NDArray[Any]) -> Iterable[Any]:
    # NumPy finds the extremes of `float32` many times faster than those of smaller floats.
    is_small_float = values.dtype.kind not in "iu" and values.itemsize < 4
    return np.nditer(
        np.asarray(values),
        flags=["external_loop", "buffered", "zerosize_ok"],
        op_dtypes=[np.dtype(np.float32) if is_small_float else values.dtype.newbyteorder("=")],
        buffersize=_PIECE_ELEMENTS,
    )


def _lies_between(piece: NDArray[Any], low: float, high: float) -> bool:
    """The limits are excluded, and so is NaN."""
    return bool(low < piece.min().item() and piece.max().item() < high)


def _raises_no_flag(piece: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    try:
        with np.errstate(over="raise", invalid="raise"):
            piece.astype(dtype)
    except FloatingPointError:
        return False
    return True
