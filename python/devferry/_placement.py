"""`using`, which sets a thread's or task's placement, and the wait for queues at fork and exit."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from threading import current_thread, main_thread
from typing import NamedTuple

from devferry import _core


class Level(NamedTuple):
    """The arguments of one `using` block, as they were given."""

    device: _core.Device | str | None
    queue: _core._QueueLike | None
    allocator: Callable[[int], object] | None


# The enclosing `using` blocks, innermost first. Adapters read this to give another library back its
# own queue and allocator objects.
levels: ContextVar[tuple[Level, ...]] = ContextVar("devferry.levels", default=())


@contextmanager
def using(
    *,
    device: _core.Device | str | None = None,
    queue: _core._QueueLike | None = None,
    allocator: Callable[[int], object] | None = None,
    kind: str | None = None,
) -> Iterator[None]:
    """Set the placement of new and loaded memory, in this thread or task, until the block ends.

    device     A `Device`, or a spec such as "cuda:0".
    queue      A `Queue`, or another library's queue. It chooses the device. Calls still block.
    allocator  A `Pool`, or any callable from a byte count to memory that `view` accepts.
    kind       "device", "shared" or "host".

    An omitted argument is taken from an enclosing block, then from `set_default`. Every function
    that allocates takes the same keywords, which override the ones given here.
    """
    token = _core.ambient.set(_core.Placement(device, queue, allocator, kind))
    levels_token = levels.set((Level(device, queue, allocator), *levels.get()))
    try:
        yield
    finally:
        levels.reset(levels_token)
        _core.ambient.reset(token)


# Finish all queued work before a fork, because the child cannot ask a driver whether downloads into
# host memory have completed.
os.register_at_fork(before=_core.finish_all_queues)


@contextmanager
def _fatal_interrupts() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if handler is not signal.default_int_handler or current_thread() is not main_thread():
        yield
        return
    with suppress(AttributeError, OSError, ValueError):  # stdout may be None, broken or closed.
        sys.stdout.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGINT, handler)


@atexit.register
def _finish_work() -> None:
    # Pending work may use memory that the interpreter is about to free, so it is not safe to
    # abandon this wait and continue shutting down. Ctrl-C kills the process instead.
    with _fatal_interrupts():
        _core.finish_all_queues()
    _core.set_default()
