"""Reads stored arrays into new ones of some library, in their saved order of axes and with ties."""

from __future__ import annotations

import collections
from typing import Any

from devferry import _core
from devferry._core import Device
from devferry._restoring.library import Library
from devferry._restoring.saved import Saved, Stored, children, join
from devferry._trees import revive


class NewArrays:
    """Call `want` for each array, then `allocate`, then `Restore.run`, then `finish`."""

    def __init__(self, restore: _core.Restore, device: Device | None = None) -> None:
        self._restore, self._device = restore, device
        self._wanted: dict[Library, dict[int, Stored]] = collections.defaultdict(dict)
        self._allocated: list[tuple[Library, Any, Any, list[Any]]] = []

    def want(self, stored: Stored, library: Library) -> None:
        self._wanted[library][stored.leaf] = stored

    def allocate(self, dtype: Any = None, mmap: bool = False) -> None:
        restore = self._restore
        for library, wanted in self._wanted.items():
            planned = restore.plan(wanted, library.arrangement, dtype, mmap)
            lacking = [
                f"{wanted[leaf].name!r} ({new_dtype})"
                for *_, arrays in planned
                for leaf, new_dtype, *_ in arrays
                if not library.has_dtype(new_dtype)
            ]
            if lacking:
                raise TypeError(
                    f"{library.name} has no dtype for {', '.join(lacking)}; select the other arrays"
                )
            devices: dict[str | None, Any] = {}
            for number, nbytes, is_mapped, arrays in planned:
                saved_on = "cpu" if mmap else wanted[arrays[0][0]].device
                if saved_on not in devices:
                    devices[saved_on] = library.choose_device(self._device, saved_on)
                if is_mapped:
                    memory = library.adopt(restore.map(number, library.copies_on_write))
                else:
                    memory = library.allocate(nbytes, devices[saved_on])
                    memory = restore.allocate(number) if memory is None else memory
                    restore.fill_allocation(number, memory)
                self._allocated.append((library, memory, devices[saved_on], arrays))

    def finish(self) -> dict[int, Any]:
        """The arrays, by leaf."""
        made = {}
        # Each piece of memory is let go in turn, since a library may copy it to a device.
        while self._allocated:
            library, memory, device, arrays = self._allocated.pop()
            views: dict[tuple[Any, ...], Any] = {}
            for leaf, *form in arrays:
                if (key := tuple(form)) not in views:
                    views[key] = library.view(memory, device, *form)
                made[leaf] = views[key]
        return made


def _build(
    saved: Saved, made: dict[int, Any], node: Any, name: str | None, in_state_dict: bool
) -> Any:
    if (items := children(node)) is not None:
        in_state_dict = in_state_dict or saved.is_state_dict(name)
        items = [(k, _build(saved, made, one, join(name, k), in_state_dict)) for k, one in items]
        return saved.rebuild(node, name, items)
    # A module's extra state must get back the types that it gave.
    origin = saved.origin(name or "") if in_state_dict else ""
    if not isinstance(node, Stored):
        return revive(node, origin, None) if origin else node
    return _core.view(made[node.leaf]).tobytes() if origin == "bytes" else made[node.leaf]


def load_as(
    restore: _core.Restore,
    library: Library,
    device: Device | None,
    dtype: Any,
    mmap: bool,
    progress: Any,
) -> Any:
    """The saved tree, with the library's arrays."""
    saved = Saved(restore)
    arrays = NewArrays(restore, device)
    made = {}
    for stored in saved.leaves.values():
        if isinstance(stored, Stored) and stored.is_kernel:
            made[stored.leaf] = restore.read_kernel(stored.leaf)
        elif isinstance(stored, Stored):
            arrays.want(stored, library)
    arrays.allocate(dtype, mmap)
    restore.run(progress)
    return _build(saved, made | arrays.finish(), saved.tree, None, False)
