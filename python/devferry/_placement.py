"""Placement that follows the thread or task, and the ends of queued work at fork and exit."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from devferry import _core


class Level(NamedTuple):
    """The arguments of one `using` block, as they were given."""

    device: _core.Device | str | None
    queue: _core._QueueLike | None
    allocator: Callable[[int], object] | None


# Innermost first. For adapters that hand another library's own objects back to it.
levels: ContextVar[tuple[Level, ...]] = ContextVar("devferry.levels", default=())


@contextmanager
def using(
    *,
    device: _core.Device | str | None = None,
    queue: _core._QueueLike | None = None,
    allocator: Callable[[int], object] | None = None,
    kind: str | None = None,
) -> Iterator[None]:
    """Place new and loaded memory, in this thread or task, until the block ends.

    What is left out is taken from an enclosing block. A `queue` only places: calls still block.
    """
    token = _core.ambient.set(_core.Placement(device, queue, allocator, kind))
    levels_token = levels.set((Level(device, queue, allocator), *levels.get()))
    try:
        yield
    finally:
        levels.reset(levels_token)
        _core.ambient.reset(token)


# A child cannot ask a driver whether its downloads into host memory have ended.
os.register_at_fork(before=_core.finish_all_queues)


@atexit.register
def _finish_work() -> None:
    # Pending work may use memory that the interpreter is about to free.
    _core.finish_all_queues()
    _core.set_default()
