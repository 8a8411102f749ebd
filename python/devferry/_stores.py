"""Where a checkpoint is: a path, a file object or a URL.

The core does all the reading and writing, and calls these classes only to move bytes. They mirror
`include/devferry/store.hpp`.
"""

from __future__ import annotations

import contextlib
import errno
import importlib
import io
import os
import re
import stat
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from devferry._errors import FormatError

_URL = re.compile(r"(?:[A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]*://", re.ASCII)
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?)B|B)?\s*", re.ASCII)


class Source(Protocol):
    size: int
    request_bytes: int
    depth: int

    def read(self, offset: int, nbytes: int) -> bytes:
        """Returns exactly `nbytes`, or raises."""

    def change(self) -> str | None:
        """Called after each series of reads. Gives a message if the file has been replaced."""


class Sink(Protocol):
    request_bytes: int
    depth: int
    is_sequential: bool

    def write(self, offset: int, data: bytes) -> None: ...

    def commit(self) -> None: ...

    def discard(self) -> None:
        """Called unless `commit` has succeeded."""


class Store(Protocol):
    def open(self, path: str) -> Source: ...

    def create(self, path: str, nbytes: int, durable: bool) -> Sink: ...

    def names_in(self, path: str) -> list[str] | None: ...

    def make_folder(self, path: str) -> None: ...

    def remove(self, path: str) -> bool: ...

    def remove_folder(self, path: str) -> None: ...


class _FileSource:
    """Reads from the file's position to its end, and leaves the position as it was."""

    request_bytes = 4 << 20
    depth = 1

    def __init__(self, file: Any, name: str) -> None:
        if not hasattr(file, "seek") or not getattr(file, "seekable", lambda: True)():
            raise ValueError(
                f"cannot read {name!r}: it is not seekable; read it into an io.BytesIO"
            )
        self._file, self._name = file, name
        self._lock = threading.Lock()
        self._position = file.tell()
        file.seek(0, os.SEEK_END)
        end = file.tell()
        # At the end is where `save` leaves a file, and no checkpoint can start there.
        self._start = self._position if self._position < end else 0
        self.size = end - self._start

    def read(self, offset: int, nbytes: int) -> bytes:
        parts = []
        with self._lock:
            self._file.seek(self._start + offset)
            while nbytes > 0:
                if not (part := self._file.read(nbytes)):
                    raise FormatError(
                        f"cannot read {self._name!r}: it was truncated while open, "
                        f"before byte {offset}"
                    )
                parts.append(part)
                offset, nbytes = offset + len(part), nbytes - len(part)
        return b"".join(parts)

    def change(self) -> None:
        with self._lock:
            self._file.seek(self._position)


class _FileSink:
    request_bytes = 4 << 20
    depth = 1
    is_sequential = True

    def __init__(self, file: Any, durable: bool) -> None:
        self._file, self._durable = file, durable

    def write(self, offset: int, data: bytes) -> None:
        while data:
            count = self._file.write(data)
            # Only a raw file means by None that it took nothing. Many others return no count.
            if count == 0 or (count is None and isinstance(self._file, io.RawIOBase)):
                raise BlockingIOError(errno.EAGAIN, "the file object takes no more bytes")
            data = data[count:] if isinstance(count, int) else b""

    def commit(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()
        descriptor = None
        with contextlib.suppress(AttributeError, OSError):
            descriptor = self._file.fileno() if self._durable else None
        if descriptor is not None and stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.fsync(descriptor)

    def discard(self) -> None:
        """What has been written stays. It is cut short, so it cannot be loaded."""


class _FileStore:
    """Has one file, the caller's."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name = file, name

    def _require(self, ability: str, method: str) -> None:
        if not hasattr(self._file, method) or not getattr(self._file, ability, lambda: True)():
            raise ValueError(f"the file object {self._name!r} is not {ability}")

    def open(self, path: str) -> Source:
        if path != self._name:
            raise FormatError(
                f"cannot read {self._name!r}: it is a shard index, whose shards a file object "
                "cannot reach; pass its path or URL"
            )
        self._require("readable", "read")
        return _FileSource(self._file, self._name)

    def create(self, path: str, nbytes: int, durable: bool) -> Sink:
        self._require("writable", "write")
        return _FileSink(self._file, durable)

    def names_in(self, path: str) -> None:
        return None

    def make_folder(self, path: str) -> None:
        raise ValueError(
            "shards go into a folder, so with a group or max_shard_size, save needs a path or a URL"
        )

    def remove(self, path: str) -> bool:
        return False

    def remove_folder(self, path: str) -> None:
        return None


def _remote(where: Any) -> tuple[Store | None, str]:
    try:
        remote = importlib.import_module("devferry.interop._fsspec_store")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"a URL needs fsspec, which devferry's extra 'remote' installs: {error}",
            name=error.name,
        ) from None
    located: tuple[Store | None, str] = remote.locate(where)
    return located


def locate(where: Any) -> tuple[Store | None, Any]:
    """The store, or None for local files, and the path in it."""
    if isinstance(where, str):
        return _remote(where) if _URL.match(where) else (None, where)
    if "fsspec" in sys.modules and hasattr(where, "fs") and not hasattr(where, "read"):
        return _remote(where)  # What `fsspec.open` returns, or a universal path.
    if isinstance(where, bytes | os.PathLike):
        return None, where
    if isinstance(where, io.TextIOBase):
        raise TypeError("a checkpoint needs a binary file; open it with 'rb' or 'wb'")
    if hasattr(where, "read") or hasattr(where, "write"):
        name = getattr(where, "name", None)
        name = name if isinstance(name, str) and name else f"<{type(where).__name__}>"
        return _FileStore(where, name), name
    raise TypeError(
        "a checkpoint's path comes first, and must be a str, an os.PathLike or a binary file, "
        f"not {type(where).__name__}"
    )


def path_below(folder: Any) -> Callable[[str], Any]:
    """Gives the places in a folder, in a form that `locate` takes and that keeps its options."""
    if isinstance(folder, str) and _URL.match(folder):
        return lambda name: f"{folder.removesuffix('/')}/{name}"
    if not hasattr(folder, "fs") and isinstance(folder, str | bytes | os.PathLike):
        return Path(os.fsdecode(folder)).absolute().joinpath
    if hasattr(folder, "joinpath"):
        return lambda name: folder / name
    if not hasattr(folder, "fs") or hasattr(folder, "read"):
        raise TypeError(f"a folder must be a path or a URL, not {type(folder).__name__}")
    return lambda name: type(folder)(folder.fs, f"{folder.path.removesuffix('/')}/{name}")


def parse_size(size: Any) -> Any:
    """Turns a size such as "5GB" or "512MiB" into bytes, and leaves any other value as it is."""
    if not isinstance(size, str):
        return size
    if not (match := _SIZE.fullmatch(size.upper())):
        raise ValueError(f"{size!r} is not a size such as 5GB or 512MiB")
    number, prefix, binary = match.groups()
    power = "KMGT".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
