"""Identifies a kernel by what it computes.

The identity is a byte string that is the same in every process, and that launches do not change.
The kernel's stored form cannot serve, because it gains binaries and specializations with use.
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
        # Only error messages use these, and a notebook cell's file name differs in each process.
        del function["filename"], function["line"]
    header["boundscheck"] = [state.boundscheck for state in states]
    # Skip the other kinds, whose specializations are derived from their functions.
    if header["kind"] == "kernel":
        header["sources"] = [state.serialize_sources().hex() for state in states]
    return json.dumps(header, sort_keys=True).encode()


def identify_within(pickled: bytes) -> bytes:
    """Replaces each kernel in a pickle with its identity. The result is not a valid pickle."""
    if _stored_kernels.MAGIC not in pickled:
        return pickled
    import pickletools

    pieces = []
    for (opcode, value, start), (_, _, end) in itertools.pairwise(pickletools.genops(pickled)):
        piece = pickled[start:end]
        if isinstance(value, bytes) and value.startswith(_stored_kernels.MAGIC):
            with contextlib.suppress(FormatError):
                piece = identify(_stored_kernels.from_bytes(value))
        # Drop FRAME opcodes: they hold a length, which depends on the size of the stored kernels.
        if opcode.name != "FRAME":
            pieces.append(piece)
    return b"".join(pieces)
