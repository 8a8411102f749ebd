"""`pack` and `Packed`. The form of a pickled `Packed` is permanent.

It has a skeleton, a table and frames. The skeleton is a pickle of the object in which the n-th
array or buffer is the call `leaf(n)`. The table is a pickle of two lists:

    buffers  (nbytes, lead, alignment, device, kind), whose bytes lie side by side in frame 0
    leaves   (subclass or None, dtype or None for a Buffer, buffer, shape, strides, offset)

The other frames are the skeleton's out-of-band buffers, such as those of NumPy's arrays.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from devferry import _core, _pickling
from devferry._core import Array, Buffer
from devferry._errors import FormatError
from devferry._placement import using

if TYPE_CHECKING:
    from devferry._core import _DeviceLike, _QueueLike

_VERSION = 1
_PROTOCOL = 5


def leaf(index: int) -> NoReturn:
    """The name that a skeleton calls. `_Unpickler` puts the real thing in its place."""
    raise FormatError("this is only part of a Packed; load all of it, and call its unpack")


class _Pickler(pickle.Pickler):
    """Sets arrays and buffers aside."""

    def __init__(self, file: io.BytesIO, frames: list[memoryview]) -> None:
        super().__init__(
            file, _PROTOCOL, buffer_callback=lambda frame: frames.append(_frozen(frame.raw()))
        )
        self.leaves: list[Array | Buffer] = []

    def reducer_override(self, subject: Any) -> Any:
        cls = type(subject)
        if not issubclass(cls, (Array, Buffer)):
            return NotImplemented
        base: Any = Array if issubclass(cls, Array) else Buffer
        if cls.__reduce__ is not base.__reduce__ or cls.__reduce_ex__ is not base.__reduce_ex__:
            return NotImplemented
        self.leaves.append(subject)
        return leaf, (len(self.leaves) - 1,), None if cls is base else _pickling.get_state(subject)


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
    """Bytes that nobody else can change."""
    return data if type(data.obj) is bytes else _private_copy(data).toreadonly()


def _part_of(whole: Buffer, cls: type[Buffer], offset: int, nbytes: int) -> Buffer:
    part = Buffer.__new__(cls)
    Buffer.__init__(part, _core.restore_array(Array, whole, np.uint8, (nbytes,), (1,), offset))
    return part


class Packed:
    """A snapshot of an object in host memory, as `pack` gives it. It pickles without a device."""

    __module__ = "devferry"
    __slots__ = ("__weakref__", "_frames", "_skeleton", "_table")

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
        # A Buffer that is all of a stored one becomes it, and so the `.buffer` of its views.
        classes = [Buffer] * len(stored)
        wholes: dict[int, int] = {}
        for index, (subclass, dtype, buffer, shape, _, _) in enumerate(leaves):
            nbytes, lead = stored[buffer][:2]
            if dtype is None and shape == (lead + nbytes,) and buffer not in wholes:
                wholes[buffer] = index
                classes[buffer] = subclass or Buffer
        buffers = _core.unpack_buffers(
            self._frames[0],
            stored,
            classes,
            device=device,
            queue=queue,
            allocator=allocator,
            kind=kind,
        )

        unpickler = _Unpickler(
            io.BytesIO(self._skeleton), buffers=map(_private_copy, self._frames[1:])
        )
        unpickler.leaves = []
        for index, (subclass, dtype, buffer, shape, strides, offset) in enumerate(leaves):
            made: Array | Buffer = buffers[buffer]
            if dtype is not None:
                made = _core.restore_array(subclass, buffers[buffer], dtype, shape, strides, offset)
            elif wholes.get(buffer) != index:
                made = _part_of(buffers[buffer], subclass or Buffer, offset, *shape)
            unpickler.leaves.append(made)
        with using(
            device=device, queue=queue, allocator=allocator, kind=kind
        ):  # For what brings its own pickle hooks.
            return unpickler.load()

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        frames = map(pickle.PickleBuffer if protocol >= _PROTOCOL else bytes, self._frames)
        sizes = tuple(frame.nbytes for frame in self._frames)
        return _pickling.rebuild, (_VERSION, "packed", self._skeleton, self._table, sizes, *frames)

    def __copy__(self) -> Packed:
        return self

    def __deepcopy__(self, memo: object) -> Packed:
        return self

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + len(self._skeleton) + len(self._table) + self.nbytes

    def __repr__(self) -> str:
        return f"<devferry.Packed of {self.nbytes} bytes>"


def _assemble(skeleton: bytes, table: bytes, frames: list[memoryview]) -> Packed:
    packed = Packed.__new__(Packed)
    packed._skeleton, packed._table, packed._frames = skeleton, table, frames
    return packed


def pack(obj: object) -> Packed:
    """Take a snapshot of any picklable object that stores only the bytes its arrays use.

    Elements that share memory will share it again. Strides and offsets may change.
    """
    skeleton = io.BytesIO()
    frames: list[memoryview] = []
    pickler = _Pickler(skeleton, frames)
    pickler.dump(obj)
    payload, stored, views = _core.pack_arrays(pickler.leaves)

    leaves = []
    for subject, view in zip(pickler.leaves, views, strict=True):
        subclass = None if type(subject) in (Array, Buffer) else type(subject)
        dtype = _pickling.stored_dtype(subject.dtype) if isinstance(subject, Array) else None
        leaves.append((subclass, dtype, *view))
    table = pickle.dumps((stored, leaves), _PROTOCOL)
    return _assemble(skeleton.getvalue(), table, [np.asarray(payload).data.toreadonly(), *frames])


def read(skeleton: bytes, table: bytes, sizes: Sequence[int], *frames: Any) -> Packed:
    """A `Packed` from the fields of its pickle."""
    views = [pickle.PickleBuffer(frame).raw() for frame in frames]
    if (found := tuple(view.nbytes for view in views)) != tuple(sizes):
        raise FormatError(
            f"a pickled Packed has frames of {tuple(sizes)} bytes, but got {found}; "
            "pass the out-of-band buffers whole and in order"
        )
    return _assemble(skeleton, table, [_frozen(view) for view in views])
