"""The future of a background save, and the wait for all of them at exit."""

from __future__ import annotations

import concurrent.futures
import importlib
import os
import queue
import sys
import threading
from collections.abc import Callable

from devferry import _core
from devferry._errors import Error

_watchers: set[threading.Thread] = set()
_is_exiting = False


class SaveFuture(concurrent.futures.Future[None]):
    """Tells the core when its failure has been asked for, so that exit need not report it."""

    def __init__(self, job: _core.SaveJob) -> None:
        super().__init__()
        self._job = job
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._job.is_ours() and not self.done():
            raise Error("this save goes on in the process that this one was forked from")
        failure = super().exception(timeout)
        self._job.mark_seen()
        return failure

    def _settle(self) -> None:
        """Waits until the future is done, without asking for its failure."""
        if self._job.is_ours():
            super().exception()

    def _follow(self) -> None:
        try:
            self._job.wait()
        except BaseException as error:
            # Without this frame, nothing keeps a dropped future, and its failure shows at once.
            self.set_exception(error.with_traceback(getattr(error.__traceback__, "tb_next", None)))
        else:
            self.set_result(None)


def _watch(handed_over: queue.SimpleQueue[SaveFuture | None]) -> None:
    if (future := handed_over.get()) is not None:
        future._follow()
    _watchers.discard(threading.current_thread())


def start_watched(start: Callable[[], _core.SaveJob]) -> SaveFuture:
    """The job runs without Python. A thread only waits for it, to complete the future."""
    future = None
    if _is_exiting:
        future = SaveFuture(start())
        future._follow()
        return future
    # The thread starts first, since it would later have to wait for a core beside the job's.
    handed_over: queue.SimpleQueue[SaveFuture | None] = queue.SimpleQueue()
    watcher = threading.Thread(
        target=_watch, args=[handed_over], name="devferry-future", daemon=True
    )
    try:
        _watchers.add(watcher)
        watcher.start()
        future = SaveFuture(start())
    finally:
        handed_over.put(future)
    return future


def _finish_at_exit() -> None:
    global _is_exiting
    _is_exiting = True
    try:
        for watcher in _watchers.copy():
            if watcher.is_alive():
                watcher.join()
        _core.finish_saves()
    except KeyboardInterrupt:
        print("devferry: interrupted at exit, so saves in flight may be lost", file=sys.stderr)
        raise


os.register_at_fork(after_in_child=_watchers.clear)
try:
    # Unlike `atexit`, this also runs in a worker of `multiprocessing`. It runs before the hook of
    # `concurrent.futures.thread`, whose pools a storage client may still need.
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
except RuntimeError:
    _is_exiting = True
