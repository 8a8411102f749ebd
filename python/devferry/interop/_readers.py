"""The readers of pickles that need another library. Only such a pickle imports that library."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from devferry._pickling import FOREIGN_VERSION, VERSION, register_reader


def _importing(module: str, function: str) -> Callable[..., Any]:
    find = functools.cache(lambda: getattr(importlib.import_module(module), function))
    return lambda *fields: find()(*fields)


def install() -> None:
    for what in ("storage", "bytes", "buffer", "array"):
        reader = _importing("devferry.interop._pyopencl_loading", f"read_{what}")
        register_reader(VERSION, f"pyopencl {what}", reader)
    for what, module in (
        ("torch tensor", "devferry.interop._packed_torch"),
        ("jax array", "devferry.interop._packed_jax"),
    ):
        register_reader(FOREIGN_VERSION, what, _importing(module, "read"))
