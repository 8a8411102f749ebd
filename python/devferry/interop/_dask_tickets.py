"""Keeps the pickles that Dask throws away from holding shared memory.

Each pickle of a `Shared` has a ticket, which holds the memory until that pickle is loaded. Dask
pickles objects only to name them, and tries up to three picklers on each message. It has no hook
for either, so its calls are recognised on the stack.
"""

from __future__ import annotations

import sys
from types import FrameType

from devferry._core import SharedArrays


def token_for_pickle(arrays: SharedArrays) -> bytes:
    frame: FrameType | None = sys._getframe() if "dask" in sys.modules else None
    while frame is not None:
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == ("dask.tokenize", "tokenize"):
            return arrays.serialize(False)
        if place == ("distributed.protocol.pickle", "dumps"):
            # All attempts get one ticket. The call's own variables are what lasts just that long.
            tokens: dict[SharedArrays, bytes] = frame.f_locals.setdefault(__name__, {})
            if arrays not in tokens:
                tokens[arrays] = arrays.serialize(True)
            return tokens[arrays]
        frame = frame.f_back
    return arrays.serialize(True)
