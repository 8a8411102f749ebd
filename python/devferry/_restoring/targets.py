"""Walks a target or a template beside the saved tree.

The walk only plans: it tells the core what to fill, and returns for each node a function that
builds the result. Those are called once everything has been checked and read.
"""

from __future__ import annotations

import enum
import importlib
import numbers
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from devferry import _core, _trees
from devferry._core import Device
from devferry._kernel import Storable
from devferry._restoring import libraries
from devferry._restoring.new_arrays import NewArrays
from devferry._restoring.owners import Owner
from devferry._restoring.saved import PICKLED, Saved, Stored, children, join
from devferry._restoring.templates import Build, Templates

Rebuild = Callable[[_trees.Items], Any]

_MAX_DEPTH = 200
_ABSENT: Any = object()  # In place of a template, where an object has nothing of that name yet.
_VALUES = (type(None), numbers.Number, str, bytes, np.generic, enum.Enum, Storable)


def _is_value(node: object) -> bool:
    return node is _ABSENT or isinstance(node, _VALUES) or bool(_trees.describe_as_text(node))


def _is_common_array(node: object) -> bool:
    return isinstance(node, np.ndarray | _core.Array) or _trees.is_instance(node, "torch", "Tensor")


def _owner_of(subject: object, name: str | None, saved: Saved) -> Owner:
    if any(cls.__module__.startswith("torch.") for cls in type(subject).__mro__):
        adapter = importlib.import_module("devferry.interop._restored_torch")
        owner: Owner = adapter.owner_of(subject, name, saved)
        return owner
    return Owner()


class Walk:
    """Fills a target in place, or with `is_template` makes new arrays like its own."""

    def __init__(
        self, restore: _core.Restore, *, is_template: bool, device: Device | None = None
    ) -> None:
        self._restore, self._is_template, self._device = restore, is_template, device
        self._saved = Saved(restore)
        self._new = NewArrays(restore, device)
        self._made: dict[int, Any] = {}
        self._templates = Templates(restore, self._saved, self._new, device)
        self._rebuilt: dict[tuple[int, ...], tuple[Any, ...]] = {}
        self._found = 0  # How many of the file's nodes the walk has used.
        self._depth = 0

    def run(self, target: object, progress: Any) -> Any:
        build = self._visit(target, None, None)
        self._templates.report_missing()
        self._restore.check("load" if self._is_template else "load_into")
        if self._found == 0 and self._saved.leaves:
            example = next(iter(self._saved.leaves))
            text = (
                f"nothing was loaded: the target has none of the file's names, such as {example!r}"
            )
            warnings.warn(text, stacklevel=3)
        self._new.allocate()
        self._restore.run(progress)
        self._made = self._new.finish()
        self._templates.check_ranges(self._made)
        return build()

    def _mismatch(self, name: str, reason: str, *, is_of_type: bool) -> Build:
        self._restore.add_mismatch(name, reason, is_of_type)
        return lambda: None

    def _visit(self, node: Any, name: str | None, owner: Owner | None) -> Build:
        """Restores a node in the form that it has now. `owner` is the object whose state it is."""
        if owner is not None and name is not None and owner.is_free_form(name):
            return self._adopt(node, name, Owner())
        if name is not None and name in self._saved.leaves and self._saved.origin(name) == PICKLED:
            self._restore.take(name)
            reason = "was pickled by torch.distributed.checkpoint; load it through StorageReader"
            return self._mismatch(name, reason, is_of_type=True)
        if _is_common_array(node):
            return self._visit_array(node, name or "", owner)
        if name in self._saved.containers and (node is None or isinstance(node, enum.Enum)):
            return self._visit_placeholder(node, name)
        if _is_value(node):
            return self._visit_value(node, name or "", owner)
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise ValueError(f"the target is nested too deep, or contains itself, at {name!r:.300}")
        if _trees.has_state(node):
            build = self._visit_object(node, name)
        elif parts := _trees.split(node):
            items = [
                (key, self._visit(child, name if parts.is_wrapper else join(name, key), owner))
                for key, child in parts.items
            ]
            rebuild = self._sharing(node, parts.rebuild) if parts.is_fixed else parts.rebuild
            build = self._rebuilding(rebuild, name, items)
        else:
            build = self._visit_array(node, name or "", owner)
        self._depth -= 1
        return build

    def _rebuilding(self, rebuild: Rebuild, name: str | None, items: _trees.Items) -> Build:
        return lambda: self._saved.with_metadata(rebuild([(k, one()) for k, one in items]), name)

    def _sharing(self, node: object, rebuild: Rebuild) -> Rebuild:
        """A node that occurs twice, as a tied layer does, stays one if its children do."""

        def rebuild_once(items: _trees.Items) -> Any:
            key = (id(node), *(id(value) for _, value in items))
            if key not in self._rebuilt:
                self._rebuilt[key] = rebuild(items), node, items
            return self._rebuilt[key][0]

        return rebuild_once

    def _visit_placeholder(self, own: enum.Enum | None, name: str | None) -> Build:
        """Where the file has a container, None stands for all of it, and an enum for its value."""
        build = self._adopt(_ABSENT, name, Owner())
        return build if own is None else lambda: _trees.revive(build(), "", own)

    def _visit_object(self, subject: Any, name: str | None) -> Build:
        owner = _owner_of(subject, name, self._saved)
        for where, reason in owner.mismatches():
            self._mismatch(where, reason, is_of_type=False)
        found = self._found
        if owner.has_fixed_names:
            build = self._visit(subject.state_dict(), name, owner)
        else:
            build = self._adopt(subject.state_dict(), name, owner, is_top=True)
        if self._is_template:
            return build
        if self._found == found:
            return lambda: subject

        def load() -> Any:
            state = build()
            try:
                subject.load_state_dict(state)
            except Exception as error:
                note = (
                    f"This is from the load_state_dict of {name or type(subject).__name__!r}. "
                    "load_into has already changed other parts of the target."
                )
                vars(error).setdefault("__notes__", []).append(note)
                raise
            return subject

        return load

    def _adopt(self, own: Any, name: str | None, owner: Owner, *, is_top: bool = False) -> Build:
        """Restores part of an object's state in the form that was saved.

        `own` is what the object has there now, and gives the types. The keys at the top of the
        state are the object's fields, so the file must have them.
        """
        if own is not _ABSENT and _trees.has_state(own):
            return self._visit(own, name, owner)
        parts = None if _is_value(own) or _is_common_array(own) else _trees.split(own)
        if parts and parts.is_wrapper:
            return self._visit(own, name, owner)
        saved = self._saved.containers.get(name)
        if saved is None:
            if (name or "") not in self._saved.leaves:
                return self._visit(own, name, owner)
            is_array = isinstance(self._saved.leaves[name or ""], Stored)
            fits = parts is None and (_is_value(own) or is_array)
            return self._visit(own if fits else _ABSENT, name, owner)

        self._found += 1
        if isinstance(own, enum.Enum):
            return self._visit_placeholder(own, name)
        saved_items = children(saved) or []
        if parts is not None:
            is_sequence = isinstance(own, list | tuple)
            if parts.is_fixed or (is_sequence and not self._restore.includes(name or "")):
                items = [(k, self._adopt(one, join(name, k), owner)) for k, one in parts.items]
                return self._rebuilding(parts.rebuild, name, items)
            if is_sequence == isinstance(saved, dict):
                parts = None
        own_items = {join(name, key): (key, child) for key, child in parts.items} if parts else {}
        items = []
        for saved_key, _ in saved_items:
            where = join(name, saved_key)
            key, child = own_items.pop(where, (owner.key_for(where, saved_key), _ABSENT))
            items.append((key, self._adopt(child, join(name, key), owner)))
        if isinstance(saved, dict):
            items += [
                (key, self._visit(child, child_name, owner))
                for child_name, (key, child) in own_items.items()
                if is_top or not self._restore.includes(child_name)
            ]
        if parts is None:
            return lambda: self._saved.rebuild(saved, name, [(k, one()) for k, one in items])
        return self._rebuilding(parts.rebuild, name, items)

    def _visit_value(self, own: Any, name: str, owner: Owner | None) -> Build:
        if not self._restore.take(name):
            return lambda: own
        self._found += 1
        saved = self._saved.leaves[name]
        if not isinstance(saved, Stored):
            try:
                value = _trees.revive(saved, self._saved.origin(name), own)
            except (TypeError, ValueError, SyntaxError) as error:
                return self._mismatch(name, f"does not fit the target: {error}", is_of_type=False)
            return lambda: value
        if saved.is_kernel:
            kernel = self._restore.read_kernel(saved.leaf)
            return lambda: kernel
        # A counter often starts as a number, and becomes an array in the first step.
        is_counter = isinstance(own, numbers.Number) and saved.shape == ()
        if owner is not None or own is None or isinstance(own, bytes) or is_counter:
            return self._new_array(saved, owner or Owner(), as_bytes=isinstance(own, bytes))
        reason = f"is an array in the checkpoint, but a {type(own).__name__} in the target"
        return self._mismatch(name, reason, is_of_type=True)

    def _new_array(self, stored: Stored, owner: Owner, *, as_bytes: bool = False) -> Build:
        """An array that the target has no memory for, of the library that it was saved from."""
        if (blank := owner.blank_for(stored, self._device)) is not None:
            self._fill(stored.name, blank, is_fresh=True)
            return lambda: blank
        origin = "bytes" if as_bytes else owner.origin_for(self._saved.origin(stored.name))
        if origin == "bytes":
            self._new.want(stored, libraries.NUMPY)
            return lambda: self._made[stored.leaf].tobytes()
        # What a file says never makes a library be imported.
        module = origin.partition(" ")[0] or ("numpy" if stored.device in (None, "cpu") else "")
        is_usable = module in libraries.FRAMEWORKS and module in sys.modules
        library = libraries.named(module) if is_usable else libraries.OWN
        self._new.want(stored, library)
        return lambda: library.convert(self._made[stored.leaf], origin)

    def _fill(self, name: str, array: Any, *, is_fresh: bool) -> None:
        library = libraries.of(array)
        if not (parts := library.parts_of(array)):
            self._restore.take(name)
        for part, window in parts:
            self._restore.fill(name, library.as_destination(part), is_fresh, window)

    def _visit_array(self, array: Any, name: str, owner: Owner | None) -> Build:
        if not self._restore.includes(name):
            return lambda: array
        saved = self._saved.leaves.get(name, _ABSENT)
        self._found += saved is not _ABSENT
        if isinstance(saved, Stored) and owner and owner.may_replace(name, array, saved):
            self._restore.take(name)
            return self._new_array(saved, owner)
        try:
            if self._is_template or (owner is not None and not owner.fills_in_place(name)):
                return self._templates.plan(array, name, checks_range=self._is_template)
            self._fill(name, array, is_fresh=False)
        except (TypeError, ValueError, BufferError) as error:
            self._restore.take(name)
            is_of_type = not isinstance(error, ValueError)
            return self._mismatch(name, f"cannot be filled: {error}", is_of_type=is_of_type)
        return lambda: array
