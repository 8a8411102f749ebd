"""Reads stored arrays into new ones that are like a template's."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from devferry import _core
from devferry._core import Device
from devferry._restoring import libraries
from devferry._restoring.new_arrays import NewArrays
from devferry._restoring.saved import Saved, Stored

Build = Callable[[], Any]


def _require_range(name: str, values: Any, dtype: np.dtype[Any]) -> None:
    """A template's narrower integer type would silently wrap larger values around."""
    limits = np.iinfo(dtype)
    for value in (int(np.min(values)), int(np.max(values))) if np.size(values) else ():
        if not limits.min <= value <= limits.max:
            raise ValueError(f"{name!r} holds {value}, which the template's {dtype} cannot")


class Templates:
    """Call `plan` for each array, then `report_missing`, and after the reads `check_ranges`."""

    def __init__(
        self, restore: _core.Restore, saved: Saved, new: NewArrays, device: Device | None
    ) -> None:
        self._restore, self._saved, self._new, self._device = restore, saved, new, device
        self._held: list[Any] = []  # So that no other object takes the `id` of a template.
        self._planned: dict[tuple[Hashable, int], Build] = {}  # By template and stored twin.
        self._ties: dict[Hashable, Build] = {}
        self._missing: list[tuple[str, Hashable | None]] = []
        self._narrowed: list[tuple[Stored, np.dtype[Any]]] = []

    def plan(self, template: Any, name: str, *, checks_range: bool) -> Build:
        """`checks_range` is whether integers must fit the template's type."""
        self._held.append(template)
        tie = libraries.of(template).tie_of(template)
        if name not in self._saved.leaves:
            self._missing.append((name, tie))
            return lambda: self._ties[tie]() if tie in self._ties else template
        self._restore.take(name)
        saved = self._saved.leaves[name]
        if not isinstance(saved, Stored):
            return self._plan_new(template, name, checks_range)
        # Ties are kept only where the file has them too. A template may well repeat one array.
        key = (id(template) if tie is None else tie, saved.twin)
        if key not in self._planned:
            self._planned[key] = self._plan_new(template, name, checks_range)
        if tie is not None:
            self._ties.setdefault(tie, self._planned[key])
        return self._planned[key]

    def _plan_new(self, template: Any, name: str, checks_range: bool) -> Build:
        saved, library = self._saved.leaves[name], libraries.of(template)
        blank = library.blank(template, self._saved.origin(name), self._device)
        for part, window in blank.parts:
            destination = _core.view(library.as_destination(part))
            dtype = destination.dtype
            # A counter may have been saved while it was still a number.
            if isinstance(saved, numbers.Number) and destination.shape == ():
                if dtype.kind in "iu" and isinstance(saved, numbers.Integral):
                    _require_range(name, saved, dtype)
                    saved = dtype.type(saved)
                _core.copy(destination, np.asarray(saved), casting="same_kind")
                continue
            self._restore.fill(name, destination, True, window)
            may_narrow = checks_range and dtype.kind in "iu" and isinstance(saved, Stored)
            if may_narrow and not np.can_cast(saved.dtype, dtype):
                self._new.want(saved, libraries.NUMPY)
                self._narrowed.append((saved, dtype))
        return functools.cache(blank.finish)

    def report_missing(self) -> None:
        """The file may lack a name whose array is tied to one that it has."""
        for name, tie in self._missing:
            if tie not in self._ties:
                self._restore.take(name)

    def check_ranges(self, made: dict[int, Any]) -> None:
        for stored, dtype in self._narrowed:
            _require_range(stored.name, made[stored.leaf], dtype)
