"""Checkpoints at fsspec's URLs. Imported only for one of those."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import secrets
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from devferry._errors import FormatError

# Object stores are fastest with several large requests at once. A client copies each a few times,
# so the memory in use is about five times the bytes in flight.
_REQUEST_BYTES = 6 << 20
_BYTES_IN_FLIGHT = 36 << 20
_MAX_S3_PARTS = 10_000
# The fields of `info` that tell one version of a file from another, in the common file systems.
_VERSION_FIELDS = (
    "size",
    "ETag",
    "etag",
    "generation",
    "mtime",
    "LastModified",
    "last_modified",
    "created",
)


@contextlib.contextmanager
def _naming(action: str, url: str) -> Iterator[None]:
    """Turns the many errors of storage clients into an `OSError` that names the file."""
    try:
        yield
    except MemoryError:
        raise
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from error
    except Exception as error:
        cls = PermissionError if isinstance(error, PermissionError) else OSError
        raise cls(f"cannot {action} {url!r}: {type(error).__name__}: {error}") from error


def _current_info(fs: Any, path: str) -> dict[str, Any]:
    fs.invalidate_cache(path)
    info: dict[str, Any] = fs.info(path)
    return info


class _Source:
    request_bytes = _REQUEST_BYTES

    def __init__(self, fs: Any, path: str, url: str) -> None:
        self._fs, self._path, self._url = fs, path, url
        # Only the asynchronous file systems are made for concurrent calls.
        self.depth = _BYTES_IN_FLIGHT // _REQUEST_BYTES if fs.async_impl else 1
        self._lock: Any = contextlib.nullcontext() if fs.async_impl else threading.Lock()
        self._version = self._current_version()
        if self._version["size"] is None:
            raise OSError(f"cannot read {url!r}: its server does not give its size")
        self.size = int(self._version["size"])

    def _current_version(self) -> dict[str, Any]:
        with _naming("read", self._url), self._lock:
            info = _current_info(self._fs, self._path)
        return {field: info.get(field) for field in _VERSION_FIELDS}

    def read(self, offset: int, nbytes: int) -> bytes:
        with _naming("read", self._url), self._lock:
            data = self._fs.cat_file(self._path, start=offset, end=offset + nbytes)
        if len(data) != nbytes:
            if change := self.change():
                raise FormatError(change)
            raise OSError(
                f"cannot read {self._url!r}: the server gave {len(data)} bytes "
                f"when asked for the {nbytes} from byte {offset}"
            )
        return bytes(data)

    def change(self) -> str | None:
        if self._current_version() == self._version:
            return None
        return f"cannot read {self._url!r}: it has been replaced since it was opened; open it again"


class _S3Sink:
    """A multipart upload through s3fs, whose own files send one part at a time, in order."""

    is_sequential = False

    def __init__(self, fs: Any, path: str, url: str, nbytes: int) -> None:
        self._fs, self._path, self._url = fs, path, url
        bucket, key, _ = fs.split_path(path)
        self._names = {"Bucket": bucket, "Key": key}
        self.request_bytes = max(_REQUEST_BYTES, -(-nbytes // _MAX_S3_PARTS >> 20) << 20)
        self.depth = max(1, _BYTES_IN_FLIGHT // self.request_bytes)
        self._only_part = b""
        self._parts: dict[int, dict[str, Any]] = {}
        self._upload = None
        if nbytes > self.request_bytes:
            self._upload = self._call("create_multipart_upload")["UploadId"]

    def _call(self, method: str, **arguments: Any) -> Any:
        with _naming("save", self._url):
            return self._fs.call_s3(method, **self._names, **arguments)

    def write(self, offset: int, data: bytes) -> None:
        if self._upload is None:
            self._only_part = data
            return
        number = offset // self.request_bytes + 1
        reply = self._call("upload_part", UploadId=self._upload, PartNumber=number, Body=data)
        self._parts[number] = {"PartNumber": number, "ETag": reply["ETag"]}

    def commit(self) -> None:
        try:
            if self._upload is None:
                self._call("put_object", Body=self._only_part)
                return
            parts = {"Parts": [self._parts[number] for number in sorted(self._parts)]}
            self._call("complete_multipart_upload", UploadId=self._upload, MultipartUpload=parts)
        finally:
            self._fs.invalidate_cache(self._path)

    def discard(self) -> None:
        if self._upload is None:
            return
        try:
            self._call("abort_multipart_upload", UploadId=self._upload)
        except FileNotFoundError:
            pass
        except OSError as error:
            warnings.warn(f"the upload {self._upload} may still be open: {error}", stacklevel=1)


class _RenamingSink:
    """Writes under a temporary name, because many file systems show a file as it is written."""

    request_bytes = _REQUEST_BYTES
    depth = 1
    is_sequential = True

    def __init__(self, fs: Any, path: str, url: str) -> None:
        self._fs, self._path, self._url = fs, path, url
        # By this form, a collective save knows the files that a killed one left.
        name = f".devferry-{secrets.token_hex(8)}-{posixpath.basename(path)[:40]}.tmp"
        self._temporary = posixpath.join(posixpath.dirname(path), name)
        with _naming("save", url):
            if fs.isdir(path):
                raise IsADirectoryError("it is a folder")
            self._file = fs.open(self._temporary, "wb")

    def write(self, offset: int, data: bytes) -> None:
        with _naming("save", self._url):
            self._file.write(data)

    def commit(self) -> None:
        with _naming("save", self._url):
            self._file.close()
            self._fs.mv(self._temporary, self._path)

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self._file.close()
        with contextlib.suppress(Exception):
            self._fs.rm_file(self._temporary)


class _Store:
    """The core knows each file by its URL, which is `prefix` and the file system's own path."""

    def __init__(self, fs: Any, prefix: str) -> None:
        self._fs, self._prefix = fs, prefix

    def _path(self, url: str) -> str:
        return url.removeprefix(self._prefix)

    def open(self, url: str) -> _Source:
        return _Source(self._fs, self._path(url), url)

    def create(self, url: str, nbytes: int, durable: bool) -> _S3Sink | _RenamingSink:
        if hasattr(type(self._fs), "call_s3"):
            return _S3Sink(self._fs, self._path(url), url, nbytes)
        return _RenamingSink(self._fs, self._path(url), url)

    def names_in(self, url: str) -> list[str] | None:
        path = self._path(url)
        with contextlib.suppress(FileNotFoundError), _naming("read", url):
            if _current_info(self._fs, path)["type"] == "directory":
                names = self._fs.ls(path, detail=False)
                return [posixpath.basename(name.rstrip("/")) for name in names]
        return None

    def make_folder(self, url: str) -> None:
        # S3 has no folders, and s3fs would create a missing bucket.
        if not hasattr(type(self._fs), "call_s3"):
            with _naming("save", url):
                self._fs.makedirs(self._path(url), exist_ok=True)

    def remove(self, url: str) -> bool:
        try:
            self._fs.rm_file(self._path(url))
        except Exception as error:
            return isinstance(error, FileNotFoundError)
        return True

    def remove_folder(self, url: str) -> None:
        # Some file systems would remove what is in it too. In S3, an empty folder is already gone.
        with contextlib.suppress(Exception):
            if self.names_in(url) == []:
                self._fs.rmdir(self._path(url))


def locate(where: Any) -> tuple[_Store | None, str]:
    """`where` is a URL, or has a file system and a path as its `fs` and `path`."""
    if getattr(where, "compression", None):
        raise ValueError("a compressed file must be open; pass the file of `with fsspec.open(...)`")
    fs, path = fsspec.core.url_to_fs(where) if isinstance(where, str) else (where.fs, where.path)
    if type(fs) is LocalFileSystem:
        return None, path
    url = fs.unstrip_protocol(path)
    if not url.endswith(path):
        url = path
    return _Store(fs, url.removesuffix(path)), url
