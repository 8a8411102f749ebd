"""Runs a callback after another package's module is imported, without triggering that import."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[], None]


class _Loader:
    """Wraps a module's loader, to run `action` after the module has been executed."""

    def __init__(self, spec: ModuleSpec, action: Action) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._action()


class _Finder:
    """Wraps the loader of each module that has an action.

    The finder is never removed from `sys.meta_path`, because an import in another thread may be
    iterating over that list.
    """

    def __init__(self) -> None:
        self.actions: dict[str, Action] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                stand_in: Any = _Loader(spec, self.actions[name])
                spec.loader = spec.loader and stand_in
                return spec
        return None


_finder = _Finder()


def after_import(actions: Mapping[str, Action]) -> None:
    """Run each action when the module of that name is imported, or now if it has been."""
    _finder.actions.update(actions)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    for name, action in actions.items():
        if sys.modules.get(name) is not None:
            importlib.import_module(name)  # Waits if another thread is still importing it.
            action()
