"""`save`, `save_async` and `CheckpointManager`."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from devferry import _core
from devferry._futures import SaveFuture, start_watched
from devferry._groups import Alone, Link, link_to
from devferry._stores import locate, parse_size, path_below

if TYPE_CHECKING:
    from typing_extensions import Self

    from devferry._core import _Path, _Progress


class _Ranks:
    """Keeps this rank in step with the others, whatever goes wrong on it. `link` may be None.

    A Ctrl-C between two messages would leave the others waiting. So within the context the first
    one is put off, until a report of progress or the end. A second one takes effect at once.
    """

    def __init__(self, link: Link | None, *, in_background: bool) -> None:
        self._link, self._in_background = link, in_background
        self._is_interrupted = False
        self._defers = (
            link is not None
            and link.size > 1
            and threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )

    def __enter__(self) -> Self:
        if self._defers:
            _core.set_interrupt_handler(self._note_interruption)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._defers:
            _core.set_interrupt_handler(signal.default_int_handler)
        if kind is not KeyboardInterrupt:
            self._check_interruption()

    def _note_interruption(self, *details: object) -> None:
        self._check_interruption()
        self._is_interrupted = True

    def _check_interruption(self) -> None:
        if self._is_interrupted:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def telling_of_failure(self) -> Iterator[None]:
        """For what comes before the core has begun, and would tell the others itself."""
        try:
            yield
        except BaseException as error:
            if self._link is not None:
                _core.abandon_save(self._link, error, self._in_background)
            raise

    def prepare(
        self,
        path: Any,
        tree: object,
        metadata: Mapping[str, str] | None = None,
        durable: bool = True,
        progress: _Progress | None = None,
        max_shard_size: int | str | None = None,
    ) -> _core.PreparedSave:
        def report(done: int, total: int) -> None:
            self._check_interruption()
            if progress is not None:
                progress(done, total)

        checks = self._defers and not self._in_background
        with self.telling_of_failure():
            return _core.PreparedSave(
                locate(path),
                tree,
                metadata,
                bool(durable),
                report if checks and (progress is None or callable(progress)) else progress,
                parse_size(max_shard_size),
                self._link,
            )


def _ranks_of(group: object, *, in_background: bool) -> _Ranks:
    link = None if group is None else link_to(group, in_background=in_background)
    return _Ranks(link, in_background=in_background)


def save(
    path: _Path,
    tree: object,
    *,
    metadata: Mapping[str, str] | None = None,
    durable: bool = True,
    progress: _Progress | None = None,
    max_shard_size: int | str | None = None,
    group: object = None,
) -> None:
    """Write a tree as a safetensors file with checksums.

    A tree is made of mappings, lists, tuples, dataclasses, JAX's nodes, and objects that have
    `state_dict()` and `load_state_dict()`. Leaves are arrays, kernels, None, bools, numbers,
    strings, paths, enums and dtypes.

    `path` may also be a URL or a binary file. A path or URL is replaced atomically. With
    `max_shard_size`, such as "5GB", it is a folder in Hugging Face's layout. `durable=False` does
    not wait for the data to reach the disk. `progress(done, total)` is called with byte counts.

    `group` is an mpi4py communicator or a PyTorch process group, all of whose ranks make this call.
    `path` is then a folder with a file for each. It holds the union of their trees, in which a
    `Shard`, a `DTensor` or a sharded JAX array is this rank's part of one array. What several ranks
    have is written once. An error on one rank raises on all.
    """
    with _ranks_of(group, in_background=False) as ranks:
        ranks.prepare(path, tree, metadata, durable, progress, max_shard_size).run()


def save_async(
    path: _Path,
    tree: object,
    *,
    metadata: Mapping[str, str] | None = None,
    durable: bool = True,
    progress: _Progress | None = None,
    max_shard_size: int | str | None = None,
    group: object = None,
) -> Future[None]:
    """Like `save`, but returns once the arrays have been copied, so that they are free to change.

    With two saves in flight, it first waits for one. Saves to one path commit in the order of their
    calls, and exit waits for them. A failure that nobody takes from the future is printed.
    `progress` is called on another thread.
    """
    with _ranks_of(group, in_background=True) as ranks:
        prepared = ranks.prepare(path, tree, metadata, durable, progress, max_shard_size)
        return start_watched(prepared.start)


class CheckpointManager:
    """Keeps numbered checkpoints in a folder or below a URL, and saves them in the background.

    `keep` is how many of the highest steps stay. `group` is that of `save`, and makes the
    constructor and `save` collective. If a save has failed and nobody has asked its future, the
    next call other than `path` raises its error. Leaving a `with` block waits.
    """

    __module__ = "devferry"

    def __init__(self, folder: _Path, *, keep: int | None = None, group: object = None) -> None:
        self._link = Alone() if group is None else link_to(group, in_background=True)
        self._below = path_below(folder)
        self._steps = _core.StepFolder(locate(folder), keep, self._link)
        self._newest: SaveFuture | None = None

    def save(self, step: int, tree: object) -> Future[None]:
        """Wait for the save before, then take a snapshot and save it in the background.

        Once the step is durable, lower ones beyond `keep` are deleted.
        """
        with _Ranks(self._link, in_background=True) as ranks:
            with ranks.telling_of_failure():
                path = self.path(step)
            prepared = ranks.prepare(path, tree)
            self._newest = start_watched(lambda: self._steps.save(step, prepared))
            return self._newest

    def wait(self) -> None:
        """Return once the last save has been committed, or raise its error."""
        if self._newest is not None:
            self._newest._settle()
        self._steps.wait()

    def steps(self) -> list[int]:
        """The committed steps, in ascending order."""
        return self._steps.steps()

    def latest(self) -> int | None:
        """The highest committed step, or None."""
        return self._steps.latest()

    def path(self, step: int) -> Any:
        """What to pass to `load`, `load_into` or `open`. The step need not exist."""
        return self._below(_core.StepFolder.name_of(step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.wait()
        elif self._newest is not None:
            # A failure of the save is reported later, and does not hide the block's own.
            self._newest._settle()
