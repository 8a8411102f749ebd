"""`pack` and `Packed`. The form of a pickled `Packed` is permanent.

It has a skeleton, a table and frames. The skeleton is a pickle of the object in which the n-th
array or buffer is the call `leaf(n)`. The table is a pickle of two lists:

    buffers  (nbytes, padding, alignment, device, kind), whose bytes lie side by side in frame 0
    leaves   (subclass or None, dtype or None for a Buffer, buffer, shape, strides, offset)

The other frames are the skeleton's out-of-band buffers, such as those of NumPy's arrays.

Version 2 is written only where there are arrays of PyTorch or JAX. In place of a subclass, the leaf
of such an array has its home: the library's name, and the device in that library's spelling.
"""

from __future__ import annotations

import array
import functools
import importlib
import io
import itertools
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from devferry import _core, _pickling
from devferry._core import Array, Buffer
from devferry._errors import FormatError
from devferry._placement import using
from devferry._stored_arrays import stored_dtype

if TYPE_CHECKING:
    from devferry._core import _DeviceLike, _QueueLike

_PROTOCOL = 5
# For each library, the name of its array class, and the module that packs those arrays.
_LIBRARIES = {
    "torch": ("Tensor", "devferry.interop._packed_torch"),
    "jax": ("Array", "devferry.interop._packed_jax"),
}

Home = tuple[str, str]
# A subclass or home or None, a dtype or None, a buffer's index, shape, strides and offset.
Leaf = tuple[Any, Any, int, tuple[int, ...], tuple[int, ...], int]


def _is_imported(library: str) -> bool:
    """False if the module is only a mock, as in documentation builds."""
    return isinstance(getattr(sys.modules.get(library), _LIBRARIES[library][0], None), type)


@functools.cache
def adapter_of(library: str) -> Any:
    return importlib.import_module(_LIBRARIES[library][1])


def leaf(index: int) -> NoReturn:
    """A placeholder that skeletons refer to by name. `_Unpickler` substitutes the real leaves."""
    raise FormatError("this is only part of a Packed; load all of it, and call its unpack")


class SkeletonPickler(pickle.Pickler):
    """Writes the skeleton, and collects the arrays and buffers in `leaves`.

    Without a list for `frames`, other objects' buffers stay in the skeleton.
    """

    def __init__(self, file: io.BytesIO, frames: list[memoryview] | None = None) -> None:
        keep = None if frames is None else lambda frame: frames.append(_frozen(frame.raw()))
        super().__init__(file, _PROTOCOL, buffer_callback=keep)
        self.leaves: list[Array | Buffer] = []
        self.homes: dict[int, Home] = {}  # Keyed by a leaf's `id`.
        self._adapters = {name: adapter_of(name) for name in _LIBRARIES if _is_imported(name)}

    def reduce_foreign(self, subject: object) -> Any:
        for library, adapter in self._adapters.items():
            if isinstance(subject, adapter.ARRAY_TYPE) and (parts := adapter.reduce(subject)):
                view, device, reduced = parts
                self.homes[id(view)] = (library, device)
                return reduced
        return NotImplemented

    def reducer_override(self, subject: Any) -> Any:
        cls = type(subject)
        if not issubclass(cls, (Array, Buffer)):
            return self.reduce_foreign(subject)
        base: Any = Array if issubclass(cls, Array) else Buffer
        if cls.__reduce__ is not base.__reduce__ or cls.__reduce_ex__ is not base.__reduce_ex__:
            return NotImplemented
        self.leaves.append(subject)
        return leaf, (len(self.leaves) - 1,), None if cls is base else _pickling.get_state(subject)

    def leaf_types(self) -> list[tuple[Any, Any]]:
        """The first two fields of each `Leaf`."""
        types = []
        for subject in self.leaves:
            cls = None if type(subject) in (Array, Buffer) else type(subject)
            dtype = stored_dtype(subject.dtype) if isinstance(subject, Array) else None
            types.append((self.homes.get(id(subject), cls), dtype))
        return types


class WaitingPickler(SkeletonPickler):
    """Also waits for queued writes to the host memory that `pickle` reads by itself."""

    def persistent_id(self, subject: object) -> None:
        if isinstance(subject, np.ndarray) and not subject.dtype.hasobject:
            _core.ready_for_numpy(subject.view(np.ndarray))
        elif isinstance(subject, bytearray | array.array):
            _core.ready_for_numpy(np.frombuffer(subject, np.uint8))


class _Unpickler(pickle.Unpickler):
    leaves: list[Array | Buffer]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "leaf"):
            return self.leaves.__getitem__
        return super().find_class(module, name)


def _private_copy(data: memoryview) -> memoryview:
    copied = np.empty(data.nbytes, np.uint8)
    _core.copy(copied, np.frombuffer(data, np.uint8))
    return copied.data


def _frozen(data: memoryview) -> memoryview:
    """Returns bytes that nobody else can change, copying them if need be."""
    return data if type(data.obj) is bytes else _private_copy(data).toreadonly()


def _part_of(whole: Buffer, cls: type[Buffer], offset: int, nbytes: int) -> Buffer:
    part = Buffer.__new__(cls)
    Buffer.__init__(part, _core.restore_array(Array, whole, np.uint8, (nbytes,), (1,), offset))
    return part


class Leaves:
    """Makes the arrays and buffers of a table, and the object around them."""

    def __init__(self, table: list[Leaf], buffer_sizes: Sequence[int]) -> None:
        self._table = table
        # The class that each buffer needs. None if only other libraries' arrays lie in it.
        self.classes: list[type[Buffer] | None] = [None] * len(buffer_sizes)
        # A `Buffer` leaf that covers a whole buffer is restored as that buffer itself, so that it
        # is again the `.buffer` of its views.
        self._wholes: dict[int, int] = {}
        for index, (subclass, dtype, buffer, shape, _, _) in enumerate(table):
            if dtype is None and shape == (buffer_sizes[buffer],) and buffer not in self._wholes:
                self._wholes[buffer] = index
                self.classes[buffer] = subclass or Buffer
            elif self.classes[buffer] is None and not isinstance(subclass, tuple):
                self.classes[buffer] = Buffer

    def unpickler(
        self,
        skeleton: bytes,
        buffers: Sequence[Buffer],
        foreign: Mapping[tuple[Home, int], Buffer],
        frames: Iterable[memoryview] = (),
    ) -> pickle.Unpickler:
        """`foreign` has the memory of other libraries' arrays, by their home and buffer."""
        unpickler = _Unpickler(io.BytesIO(skeleton), buffers=frames)
        unpickler.leaves = []
        for index, (subclass, dtype, buffer, shape, strides, offset) in enumerate(self._table):
            made: Array | Buffer = buffers[buffer]
            if isinstance(subclass, tuple):
                memory = foreign[subclass, buffer]
                made = _core.restore_array(None, memory, dtype, shape, strides, offset)
            elif dtype is not None:
                made = _core.restore_array(subclass, buffers[buffer], dtype, shape, strides, offset)
            elif self._wholes.get(buffer) != index:
                made = _part_of(buffers[buffer], subclass or Buffer, offset, *shape)
            unpickler.leaves.append(made)
        return unpickler


class Packed:
    """A snapshot of an object in host memory, as `pack` gives it. It pickles without a device."""

    __module__ = "devferry"
    __slots__ = ("__weakref__", "_frames", "_skeleton", "_table", "_version")

    _version: int
    _skeleton: bytes
    _table: bytes
    _frames: list[memoryview]

    def __init__(self, *arguments: object) -> None:
        raise TypeError("a Packed comes from devferry.pack(obj)")

    @property
    def nbytes(self) -> int:
        """The bytes of array data that it holds."""
        return sum(frame.nbytes for frame in self._frames)

    def unpack(
        self,
        *,
        device: _DeviceLike | None = None,
        queue: _QueueLike | None = None,
        allocator: Callable[[int], object] | None = None,
        kind: str | None = None,
    ) -> Any:
        """A new copy of the object, placed as loading a pickle would place it."""
        stored, leaves = pickle.loads(self._table)
        maker = Leaves(leaves, [nbytes + padding for nbytes, padding, *_ in stored])
        buffers = _core.unpack_buffers(
            self._frames[0],
            stored,
            maker.classes,
            device=device,
            queue=queue,
            allocator=allocator,
            kind=kind,
        )
        foreign = self._unpack_foreign_buffers(stored, leaves, buffers) if self._version > 1 else {}
        frames = map(_private_copy, self._frames[1:])
        unpickler = maker.unpickler(self._skeleton, buffers, foreign, frames)
        # Objects with pickle hooks of their own take their placement from this block.
        with using(device=device, queue=queue, allocator=allocator, kind=kind):
            return unpickler.load()

    def _unpack_foreign_buffers(
        self, stored: list[Any], leaves: list[Any], own: list[Buffer | None]
    ) -> dict[tuple[Home, int], Buffer]:
        """Memory for other libraries' arrays, by their home and stored buffer.

        The caller's placement is ignored, since a library can use only the devices that it knows.
        """
        widest: dict[tuple[Home, int], tuple[int, int]] = {}  # An item size, and its offset.
        for home, dtype, buffer, _, _, offset in leaves:
            if isinstance(home, tuple):
                found = (_core.parse_dtype(dtype).itemsize, offset)
                widest[home, buffer] = max(found, widest.get((home, buffer), found))

        starts = [0, *itertools.accumulate(one[0] for one in stored)]
        buffers = {}
        for (home, index), (itemsize, offset) in widest.items():
            library, device = home
            memory = None if own[index] is None else adapter_of(library).share(own[index], device)
            if memory is None:
                nbytes, padding = stored[index][:2]
                memory = adapter_of(library).allocate(padding + nbytes, -offset % itemsize, device)
                data = self._frames[0][starts[index] : starts[index + 1]]
                _core.copy(_core.view(memory)[padding:], data)
            buffers[home, index] = memory
        return buffers

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        frames = map(pickle.PickleBuffer if protocol >= _PROTOCOL else bytes, self._frames)
        sizes = tuple(frame.nbytes for frame in self._frames)
        fields = (self._skeleton, self._table, sizes, *frames)
        return _pickling.rebuild, (self._version, "packed", *fields)

    def __copy__(self) -> Packed:
        return self

    def __deepcopy__(self, memo: object) -> Packed:
        return self

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + len(self._skeleton) + len(self._table) + self.nbytes

    def __repr__(self) -> str:
        return f"<devferry.Packed of {self.nbytes} bytes>"


def _assemble(version: int, skeleton: bytes, table: bytes, frames: list[memoryview]) -> Packed:
    packed = Packed.__new__(Packed)
    packed._version = version
    packed._skeleton, packed._table, packed._frames = skeleton, table, frames
    return packed


def pack(obj: object) -> Packed:
    """Take a snapshot of any picklable object that stores only the bytes its arrays use.

    Elements that share memory will share it again. Strides and offsets may change. PyTorch's
    tensors and JAX's arrays count as arrays, and come back in their own types.
    """
    skeleton = io.BytesIO()
    frames: list[memoryview] = []
    pickler = (SkeletonPickler if _core.is_all_readable() else WaitingPickler)(skeleton, frames)
    pickler.dump(obj)
    payload, stored, views = _core.pack_arrays(pickler.leaves)
    leaves = [(*kind, *view) for kind, view in zip(pickler.leaf_types(), views, strict=True)]
    table = pickle.dumps((stored, leaves), _PROTOCOL)
    version = _pickling.FOREIGN_VERSION if pickler.homes else _pickling.VERSION
    frames.insert(0, np.asarray(payload).data.toreadonly())
    return _assemble(version, skeleton.getvalue(), table, frames)


def _read(
    version: int, skeleton: bytes, table: bytes, sizes: Sequence[int], *frames: Any
) -> Packed:
    """A `Packed` from the fields of its pickle."""
    views = [pickle.PickleBuffer(frame).raw() for frame in frames]
    if (found := tuple(view.nbytes for view in views)) != tuple(sizes):
        raise FormatError(
            f"a pickled Packed has frames of {tuple(sizes)} bytes, but got {found}; "
            "pass the out-of-band buffers whole and in order"
        )
    return _assemble(version, skeleton, table, [_frozen(view) for view in views])


def install_hooks() -> None:
    for version in (_pickling.VERSION, _pickling.FOREIGN_VERSION):
        _pickling.register_reader(version, "packed", functools.partial(_read, version))
