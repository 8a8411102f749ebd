"""What a kernel computes, as bytes that are the same in any process and after any launches.

Its stored form will not do, since that gains binaries and specializations as it is used.
"""

from __future__ import annotations

import contextlib
import itertools
import json

from devferry import _stored_kernels
from devferry._errors import FormatError
from devferry._kernel import Storable


def identify(subject: Storable) -> bytes:
    header, states = _stored_kernels.take_apart(subject)
    for function in header.get("functions", ()):
        # Only messages use these, and a notebook's cell has a new file name in each process.
        del function["filename"], function["line"]
    header["boundscheck"] = [state.boundscheck for state in states]
    if header["kind"] == "kernel":  # The others' specializations follow from their functions.
        header["sources"] = [state.serialize_sources().hex() for state in states]
    return json.dumps(header, sort_keys=True).encode()


def identify_within(pickled: bytes) -> bytes:
    """Stands for a pickle, with each kernel in it identified. The result is not a pickle."""
    if _stored_kernels.MAGIC not in pickled:
        return pickled
    import pickletools

    pieces = []
    for (opcode, value, start), (_, _, end) in itertools.pairwise(pickletools.genops(pickled)):
        piece = pickled[start:end]
        if isinstance(value, bytes) and value.startswith(_stored_kernels.MAGIC):
            with contextlib.suppress(FormatError):
                piece = identify(_stored_kernels.from_bytes(value))
        if opcode.name != "FRAME":  # It holds a length.
            pieces.append(piece)
    return b"".join(pieces)
