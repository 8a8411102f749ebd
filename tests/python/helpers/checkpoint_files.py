"""Splits and builds safetensors files without devferry, following docs/checkpoint-format.md."""

import json
import os
import struct


def split(path):
    """The header as a dict, and the data."""
    raw = path.read_bytes()
    (length,) = struct.unpack_from("<Q", raw)
    return json.loads(raw[8 : 8 + length]), raw[8 + length :]


def join(header, data=b""):
    """`header` is a dict, or its text."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def flip(path, position, mask=0xFF):
    """Changes one byte. A negative position counts from the end."""
    with path.open("r+b") as file:
        file.seek(position, 0 if position >= 0 else 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ mask]))


def evict(path):
    """Drops a file from the page cache, so that a large load of it uses direct I/O."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
