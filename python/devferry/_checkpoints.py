"""`load`, `load_into` and `open`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from devferry import _core, _stored_kernels, _trees
from devferry._kernel import Kernel, Storable
from devferry._placement import using
from devferry._restoring import libraries, new_arrays, targets
from devferry._saving import save as save  # Stored pickles know it by this module.
from devferry._stores import locate

if TYPE_CHECKING:
    from typing_extensions import Self

    from devferry._core import _Casting, _DeviceLike, _Path, _Progress, _QueueLike


def _require_bools(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")


def load(
    path: _Path,
    *,
    framework: Literal["numpy", "torch", "jax"] | None = None,
    like: object = None,
    select: str | Iterable[str] | None = None,
    dtype: Any = None,
    mmap: bool = False,
    verify: bool = True,
    trust_code: bool = False,
    progress: _Progress | None = None,
    device: _DeviceLike | None = None,
    queue: _QueueLike | None = None,
    allocator: Callable[[int], object] | None = None,
    kind: str | None = None,
) -> Any:
    """Read what `save` wrote. Other safetensors files and sharded models load as a dict by name.

    What ranks saved as shards comes back as whole arrays, unless `like` has shards.

    `framework` gives that library's arrays. `like` gives new arrays in a template's containers,
    with its array types, dtypes and devices. `select` reads only the given dotted names and what
    lies below them. `dtype` converts floating-point arrays. `mmap` gives arrays over the file's
    pages. `verify=False` skips the checksums.

    With neither `framework` nor `like`, arrays come back in C order and state dicts lose their
    `_metadata`, so use one of them for training state, also when you only edit and save it again.

    Nothing is unpickled. A file that contains kernels needs `trust_code=True`, because kernels run
    as native code.
    """
    _require_bools(mmap=mmap, verify=verify, trust_code=trust_code)
    dtype = _trees.as_numpy_dtype(dtype)
    if like is not None and (framework is not None or dtype is not None or mmap):
        raise ValueError("like decides each array's form, so it takes no framework, dtype or mmap")
    if framework is not None and framework not in libraries.FRAMEWORKS:
        raise ValueError(f"framework must be 'numpy', 'torch' or 'jax', not {framework!r}")
    library = libraries.named(framework) if framework else None
    if library is not None and (allocator is not None or kind is not None):
        raise ValueError(
            f"{library.name} allocates its own arrays, so it takes no allocator or kind"
        )

    restore = _core.Restore(locate(path), select, verify, trust_code, "same_kind", True)
    if library is None and like is None:
        return restore.load(
            dtype, mmap, progress, device=device, queue=queue, allocator=allocator, kind=kind
        )
    # Other libraries know nothing of `using`, so only the keywords choose their device.
    device = str(device) if _trees.is_instance(device, "torch", "device") else device
    is_placed = device is not None or queue is not None
    wanted = _core.named_device(device=device, queue=queue) if is_placed else None
    if library is None:
        with using(allocator=allocator, kind=kind):
            return targets.Walk(restore, is_template=True, device=wanted).run(like, progress)
    if mmap and wanted is not None and wanted.backend != "cpu":
        raise ValueError(f"mmap=True gives cpu arrays over the file, so they cannot be on {wanted}")
    library.choose_device(wanted, None)
    return new_arrays.load_as(restore, library, wanted, dtype, mmap, progress)


def load_into(
    path: _Path,
    target: object,
    *,
    casting: _Casting = "equiv",
    strict: bool = True,
    select: str | Iterable[str] | None = None,
    verify: bool = True,
    trust_code: bool = False,
    progress: _Progress | None = None,
) -> Any:
    """Fill the target's arrays and objects in place, by dotted name.

    Returns a tree of the target's structure, with its own arrays and objects and the file's other
    leaves. Take those, such as a step count, from the result: the target's containers do not
    change. An object's `load_state_dict` gets all that was saved for it, so a fresh optimizer
    works. So does a None in the target. A `Shard` or a `DTensor` reads only its own box.

    Names, shapes and dtypes are checked before anything is written, and one error lists every
    mismatch. `strict=False` skips the names that only one side has. `casting` is that of `copy`,
    and the other arguments are those of `load`.
    """
    _require_bools(strict=strict, verify=verify, trust_code=trust_code)
    restore = _core.Restore(locate(path), select, verify, trust_code, casting, strict)
    return targets.Walk(restore, is_template=False).run(target, progress)


class Checkpoint(Mapping[str, _core.Entry]):
    """Maps each array's dotted name in an open file to an entry, which reads only on request."""

    def __init__(self, path: _Path, verify: bool = True) -> None:
        self._file = _core.OpenFile(locate(path), verify)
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


def open(path: _Path, *, verify: bool = True) -> Checkpoint:
    """Open anything that `load` accepts, in order to read single arrays or slices of them."""
    _require_bools(verify=verify)
    return Checkpoint(path, verify)


def read_code(data: bytes) -> Storable:
    """Loads a kernel that was stored by either the Python or the C++ API."""
    if not data.startswith(b"DVKERNEL"):
        return _stored_kernels.from_bytes(data)
    kernel = Kernel.__new__(Kernel)
    kernel._state = _core.KernelState.deserialize(data)
    return kernel
