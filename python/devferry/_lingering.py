"""Makes a worker of `multiprocessing` wait, as it ends, for its last handles to be loaded.

A pickle of a `Shared` can be loaded only while its sender runs. A worker that puts one on a queue
and returns would otherwise race its receiver.
"""

from __future__ import annotations

import functools
import math
import sys
import time

from devferry import _core

# How long a worker waits for the next of its pickles to be loaded.
_LINGER_SECONDS = 1.0


def _linger() -> None:
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        return  # A DataLoader ends its workers only when it wants no more batches.
    fewest, since = math.inf, time.monotonic()
    while (count := _core.count_tickets()) and time.monotonic() - since < _LINGER_SECONDS:
        if count < fewest:
            fewest, since = count, time.monotonic()
        time.sleep(0.002)


@functools.cache
def _linger_at_exit(process: object) -> None:
    """`process` makes this happen once in each worker, since a forked one inherits the cache."""
    from multiprocessing.util import Finalize

    Finalize(None, _linger, exitpriority=-10)  # After the queues have sent what they hold.


def linger_if_worker() -> None:
    processes = sys.modules.get("multiprocessing.process")
    if processes is not None and (parent := processes.parent_process()) is not None:
        _linger_at_exit(parent)
