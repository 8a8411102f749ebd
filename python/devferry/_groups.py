"""The `group` of a collective save, as the rank, size and all-gather that the core needs."""

from __future__ import annotations

import importlib
from typing import Protocol

from devferry._trees import is_instance


class Link(Protocol):
    """It talks over a communicator of its own, so it never meets the program's messages."""

    rank: int
    size: int

    def all_gather(self, message: bytes) -> list[bytes]:
        """Every rank's message, in order. Their lengths differ."""


class Alone:
    rank, size = 0, 1

    def all_gather(self, message: bytes) -> list[bytes]:
        return [message]


def link_to(group: object, *, in_background: bool) -> Link:
    """The first call for a group is collective."""
    if is_instance(group, "mpi4py.MPI", "Intracomm") and group:
        link: Link = importlib.import_module("devferry.interop._mpi_link").link_to(
            group, in_background
        )
    elif is_instance(group, "torch.distributed", "ProcessGroup"):
        link = importlib.import_module("devferry.interop._gloo_link").link_to(group)
    else:
        raise TypeError(
            "group must be an mpi4py communicator or a PyTorch process group that includes this "
            "process, such as MPI.COMM_WORLD or torch.distributed.group.WORLD, "
            f"not {type(group).__name__}"
        )
    return link
