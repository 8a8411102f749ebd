"""A `Link` for a PyTorch process group of any back end, over gloo connections of its own."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from devferry._errors import Error


class _Link:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._fault = ""
        # `new_group` would need the ranks outside the group too, and `destroy_process_group` would
        # end its result under a save in flight.
        store = dist.PrefixStore("devferry", group.get_group_store())  # type: ignore[attr-defined]
        self._gloo: Any = dist.ProcessGroupGloo(
            store, self.rank, self.size, dist.constants.default_pg_timeout
        )

    def _sum(self, tensor: torch.Tensor) -> None:
        if self._gloo is not None:
            try:
                self._gloo.allreduce([tensor]).wait()
                return
            except RuntimeError as error:
                self._fault = str(error)
        # Only its neighbours notice a lost rank. Closing their connections passes the news on.
        self._gloo = None
        raise Error(f"the save has lost its connection to another rank: {self._fault}")

    def all_gather(self, message: bytes) -> list[bytes]:
        # Gloo gathers only equal lengths. Each rank fills its own part of zeros that are summed.
        sizes = np.zeros(self.size, np.int64)
        sizes[self.rank] = len(message)
        self._sum(torch.from_numpy(sizes))
        joined = np.zeros(sizes.sum(), np.uint8)
        parts = np.split(joined, sizes.cumsum()[:-1])
        parts[self.rank][:] = np.frombuffer(message, np.uint8)
        self._sum(torch.from_numpy(joined))
        return [part.tobytes() for part in parts]


_links: weakref.WeakKeyDictionary[dist.ProcessGroup, _Link] = weakref.WeakKeyDictionary()


def link_to(group: dist.ProcessGroup) -> _Link:
    if group not in _links:
        _links[group] = _Link(group)
    return _links[group]
