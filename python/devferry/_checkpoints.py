"""`save`, `load` and `open`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from devferry import _core, _stored_kernels
from devferry._kernel import Kernel, Storable

if TYPE_CHECKING:
    from typing_extensions import Self

    from devferry._core import _DeviceLike, _Path, _Progress, _QueueLike


def save(
    path: _Path,
    tree: object,
    *,
    metadata: Mapping[str, str] | None = None,
    durable: bool = True,
    progress: _Progress | None = None,
) -> None:
    """Write nested dicts, lists and tuples as a safetensors file with checksums.

    Leaves are arrays, kernels, None, bools, numbers and strings. `path` is replaced atomically.
    `durable=False` does not wait for the data to reach the disk. `progress(done, total)` is called
    with byte counts.
    """
    _core.save(path, tree, metadata, bool(durable), progress)


def load(
    path: _Path,
    *,
    trust_code: bool = False,
    progress: _Progress | None = None,
    device: _DeviceLike | None = None,
    queue: _QueueLike | None = None,
    allocator: Callable[[int], object] | None = None,
    kind: str | None = None,
) -> Any:
    """Read what `save` wrote. Other safetensors files and sharded models load as a dict by name.

    Nothing is unpickled. A file that contains kernels needs `trust_code=True`, because kernels run
    as native code.
    """
    if not isinstance(trust_code, bool):
        raise TypeError(f"trust_code must be True or False, not {trust_code!r}")
    return _core.load(
        path, trust_code, progress, device=device, queue=queue, allocator=allocator, kind=kind
    )


class Checkpoint(Mapping[str, _core.Entry]):
    """Maps each array's dotted name in an open file to an entry, which reads only on request."""

    def __init__(self, path: _Path) -> None:
        self._file = _core.OpenFile(path)
        self._names = dict.fromkeys(self._file.names())
        self.metadata = self._file.metadata()

    def __getitem__(self, name: str) -> _core.Entry:
        if name not in self._names:
            raise KeyError(name)
        return self._file.entry(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<checkpoint of {len(self)} {'array' if len(self) == 1 else 'arrays'}>"

    def close(self) -> None:
        self._file.close()


def open(path: _Path) -> Checkpoint:
    """Open anything that `load` accepts, in order to read single arrays or slices of them."""
    return Checkpoint(path)


def read_code(data: bytes) -> Storable:
    """Loads a kernel that was stored by either the Python or the C++ API."""
    if not data.startswith(b"DVKERNEL"):
        return _stored_kernels.from_bytes(data)
    kernel = Kernel.__new__(Kernel)
    kernel._state = _core.KernelState.deserialize(data)
    return kernel
