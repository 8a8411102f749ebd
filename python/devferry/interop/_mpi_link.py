"""A `Link` over a duplicate of an mpi4py communicator."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from mpi4py import MPI

from devferry import _core

_LONGEST_NAP = 2e-3


def _wait(request: MPI.Request) -> None:
    """MPI's own wait would keep a core busy for as long as the slowest rank writes."""
    start = time.monotonic()
    while not request.Test():
        time.sleep(min((time.monotonic() - start) / 16, _LONGEST_NAP))


class _Link:
    def __init__(self, communicator: MPI.Intracomm) -> None:
        self.communicator = communicator.Dup()
        self.rank, self.size = communicator.rank, communicator.size

    def all_gather(self, message: bytes) -> list[bytes]:
        own, sizes = np.array([len(message)], np.int64), np.empty(self.size, np.int64)
        _wait(self.communicator.Iallgather(own, sizes))
        joined = np.empty(sizes.sum(), np.uint8)
        _wait(
            self.communicator.Iallgatherv([message, MPI.BYTE], [joined, sizes.tolist(), MPI.BYTE])
        )
        return [part.tobytes() for part in np.split(joined, sizes.cumsum()[:-1])]


def _release(_communicator: MPI.Comm, _key: int, link: Any) -> None:
    _core.wait_for_saves()
    if link is not None and not MPI.Is_finalized():
        link.communicator.Free()


# MPI deletes an attribute when its communicator is freed, and those of `COMM_SELF` as the first
# step of `MPI_Finalize`. Both then wait for the saves in flight.
_LINK, _FINALIZER = (MPI.Comm.Create_keyval(delete_fn=_release) for _ in range(2))
MPI.COMM_SELF.Set_attr(_FINALIZER, None)


def link_to(communicator: MPI.Intracomm, in_background: bool) -> _Link:
    if in_background and MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise ValueError(
            "a background save calls MPI from its own thread, so it needs MPI_THREAD_MULTIPLE, "
            "which is mpi4py's default"
        )
    if not isinstance(link := communicator.Get_attr(_LINK), _Link):
        communicator.Set_attr(_LINK, link := _Link(communicator))
    return link
