"""Gives each Dask worker a device and a pool."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import itertools
import operator
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from distributed import Worker, WorkerPlugin
from tornado.ioloop import PeriodicCallback

from devferry import _core
from devferry._core import Device, Pool

_TURNS_FILE = "devferry-turns"
_TURN_BITS = 20
_TRIM_INTERVAL_MS = 100

# The cleanup actions for each worker, keyed by worker ID. They are not kept in the plugin, which
# holds only its arguments because it is pickled and may serve several workers.
_undo: dict[str, ExitStack] = {}


class DevicePlugin(WorkerPlugin):
    """Sets each worker's default placement: `client.register_plugin(DevicePlugin())`.

    `device` is a spec or a list of specs, which are assigned round-robin to the workers on each
    machine. By default a worker uses its `DEVFERRY_DEVICE` if that is set, else one of the
    machine's GPUs, else `cpu`. Each worker allocates from a `Pool` of at most `limit` bytes, unless
    `pool` is false.
    """

    name = "devferry-device"

    def __init__(
        self,
        device: Device | str | Sequence[Device | str] | None = None,
        *,
        pool: bool = True,
        limit: int | None = None,
    ) -> None:
        if not isinstance(pool, bool):
            raise TypeError(f"pool must be True or False, not {pool!r}; give its size as limit=")
        if limit is not None and (not pool or operator.index(limit) < 0):
            raise ValueError(f"limit={limit!r} must be a number of bytes, and needs pool=True")
        # Store specs, not devices: the client and the scheduler may lack the workers' devices.
        self._specs = None if device is None else _to_specs(device)
        self._pool = pool
        self._limit = limit

    def setup(self, worker: Worker) -> None:
        specs = self._specs or _default_specs()
        with ExitStack() as undo:
            turn = _take_turn(worker, undo) if len(specs) > 1 else 0
            device = Device(specs[turn % len(specs)])
            pool = Pool(device, limit=self._limit) if self._pool else None
            # `using` would affect only this thread, but a worker deserializes and runs tasks on
            # several threads.
            _core.set_default(device=device, allocator=pool)
            undo.callback(_core.set_default)
            if pool is not None:
                _trim_under_pressure(pool, worker, undo)
            _undo[worker.id] = undo.pop_all()

    def teardown(self, worker: Worker) -> None:
        if (undo := _undo.pop(worker.id, None)) is not None:
            undo.close()


def _to_specs(device: object) -> list[str]:
    given = list(device) if isinstance(device, list | tuple) else [device]
    if not all(isinstance(each, Device | str) for each in given):
        raise TypeError(f"device must be a spec such as 'cuda:0' or a list of them, not {device!r}")
    if not given:
        raise ValueError("the list of devices is empty; leave it out to use each worker's GPUs")
    return [str(each) for each in given]


def _default_specs() -> list[str]:
    """Returns `DEVFERRY_DEVICE` if it is set, else the machine's GPUs, else `cpu`.

    The GPUs come from one back end only, because several back ends may list the same card.
    """
    if named := os.environ.get("DEVFERRY_DEVICE"):
        return [named]
    gpus = [device for device in _core.devices() if _core.is_gpu(device)]
    return [str(gpu) for gpu in gpus if gpu.backend == gpus[0].backend] or ["cpu"]


def _take_turn(worker: Worker, undo: ExitStack) -> int:
    """Claims the lowest number that no other worker of this cluster on this machine holds.

    A worker holds its number by locking one byte of an empty file in Dask's scratch folder. The
    operating system releases the lock when the worker dies, so its replacement gets the idle
    device, whatever the workers are named.
    """
    group = f"{socket.gethostname()} {worker.scheduler.address}"
    first = int.from_bytes(hashlib.sha256(group.encode()).digest()[:5], "little") << _TURN_BITS
    file = undo.enter_context(Path(worker.local_directory).with_name(_TURNS_FILE).open("ab"))
    turns = itertools.count()
    while True:
        turn = next(turns)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first + turn)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise OSError(
                    error.errno,
                    f"workers take turns over devices by locking {file.name}, which failed "
                    f"({error.strerror}); put Dask's local directory on a local disk",
                ) from error
        else:
            return turn


def _trim_under_pressure(pool: Pool, worker: Worker, undo: ExitStack) -> None:
    """Trims the pool whenever the worker's memory use is high enough for Dask to spill.

    Spilling an array only returns its block to the pool's cache. If the cached blocks are host
    memory, they still count towards the worker's usage, and Dask would go on to pause or kill it.
    """
    manager = worker.memory_manager
    fraction = manager.memory_target_fraction or manager.memory_spill_fraction or 0.6
    if not manager.memory_limit:
        return
    threshold = manager.memory_limit * fraction

    def trim() -> None:
        if pool.held_bytes and worker.monitor.get_process_memory() > threshold:
            pool.trim()

    timer = PeriodicCallback(trim, _TRIM_INTERVAL_MS)
    timer.start()
    undo.callback(timer.stop)
