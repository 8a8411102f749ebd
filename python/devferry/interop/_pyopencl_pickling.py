"""Pickle hooks for PyOpenCL's types. `_pyopencl_loading` reads what they store.

Several Python objects may refer to the same allocation, but pickle's memo detects sharing only by
object identity. So each allocation is represented by a single `_Storage`, and each stored byte
range of it by a single `_Piece`. These objects live as long as some pickler's memo holds them.
"""

from __future__ import annotations

import copy
import threading
import weakref
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools

from devferry import _core, _pickling, _stored_arrays
from devferry._pickling import rebuild
from devferry._placement import using
from devferry.interop._pyopencl_exporting import OWNER, queue_on

_VERSION = 1

_Reduced = tuple[Any, ...]

# The attributes that `Array.__init__` sets. Loading sets them again, so the state omits them.
_ARRAY_FIELDS = frozenset(
    {"queue", "context", "events", "allocator", "base_data", "offset", "_flags"}
    | {"shape", "dtype", "strides", "size", "nbytes"}
)


class _Storage:
    """A whole allocation. Its pickle omits the contents, which `_Piece` objects store.

    `form` is "buffer", "svm", or "block" for a buffer that a pool may have padded.
    """

    def __init__(self, contents: _core.Array, subclass: type | None, form: str) -> None:
        self.contents = contents
        self.subclass = subclass
        self.form = form
        self._pieces: weakref.WeakSet[_Piece] = weakref.WeakSet()
        self._awaited: dict[int, list[cl.Event]] = {}

    def pieces_over(self, begin: int, end: int) -> list[_Piece]:
        """Disjoint pieces that cover the bytes from `begin` to `end`."""
        with _lock:
            known = [piece for piece in self._pieces if piece.begin < end and begin < piece.end]
            known.sort(key=lambda piece: piece.begin)
            gap_begins = [begin, *(piece.end for piece in known)]
            gap_ends = [*(piece.begin for piece in known), end]
            gaps = zip(gap_begins, gap_ends, strict=True)
            added = [_Piece(self, first, last) for first, last in gaps if first < last]
            self._pieces.update(added)
        return known + added

    def corrections(self, begin: int, end: int, events: list[cl.Event]) -> list[_Piece]:
        """Returns pieces that replace stale bytes between `begin` and `end`.

        Bytes may have been pickled before anything waited for this array's `events`, and may have
        changed since. Each list of events is checked only once.
        """
        with _lock:
            if id(events) in self._awaited:
                return []
            self._awaited[id(events)] = events
            known = list(self._pieces)
        overlaps = [(piece, max(begin, piece.begin), min(end, piece.end)) for piece in known]
        return [
            _Piece(self, first, last)
            for piece, first, last in overlaps
            if first < last and piece.is_stale(first, last)
        ]

    def __reduce_ex__(self, protocol: Any) -> _Reduced:
        fields = (self.subclass, self.form, self.contents.nbytes)
        return rebuild, (_VERSION, "pyopencl storage", *fields)


class _Piece:
    """A byte range of a storage. Pickling reads the bytes, and loading writes them back."""

    def __init__(self, storage: _Storage, begin: int, end: int) -> None:
        self.storage = storage
        self.begin = begin
        self.end = end
        # The pickled bytes. Holding them is free, as the pickler's memo keeps them just as long.
        self._stored: Any = None

    def is_stale(self, begin: int, end: int) -> bool:
        """Whether these bytes of the storage have changed since this piece was pickled."""
        if self._stored is None:
            return False
        stored = self._stored[begin - self.begin : end - self.begin]
        return not np.array_equal(stored, self.storage.contents[begin:end].get())

    def __reduce_ex__(self, protocol: Any) -> _Reduced:
        data: Any = _stored_arrays.snapshot(
            _core.Buffer(self.storage.contents[self.begin : self.end]), protocol
        )
        self._stored = np.frombuffer(data, np.uint8)
        return rebuild, (_VERSION, "pyopencl bytes", self.storage, self.begin, self.end, data)


_lock = threading.Lock()
_storages: weakref.WeakValueDictionary[tuple[bool, int, int], _Storage] = (
    weakref.WeakValueDictionary()
)


def _may_be_padded(memory: Any) -> bool:
    return isinstance(memory, cl_tools.PooledBuffer) or hasattr(memory, OWNER)


def _locate(memory: Any, context: cl.Context | None = None) -> tuple[_Storage, int]:
    """Returns the storage that contains `memory`, and the byte offset of `memory` in it.

    SVM that has no queue needs `context`.
    """
    origin = 0
    form = "block" if _may_be_padded(memory) else "buffer"
    if parent := getattr(memory, "associated_memobject", None):
        memory, origin = parent, memory.offset
    is_svm = isinstance(memory, cl.SVMPointer)
    key = (is_svm, memory.svm_ptr if is_svm else memory.int_ptr, memory.size)
    if is_svm and context is not None:
        memory = cl_array.Array(context, (memory.size,), np.uint8, data=memory)
    is_subclass = isinstance(memory, cl.Buffer) and type(memory) is not cl.Buffer
    subclass = type(memory) if is_subclass else None
    storage = _Storage(_core.view(memory), subclass, "svm" if is_svm else form)
    with _lock:
        return _storages.setdefault(key, storage), origin


def _added_state(instance: object, own_fields: frozenset[str] = frozenset()) -> Any:
    """The attributes that a user or a subclass has added."""

    def without_own(attributes: Any) -> Any:
        if not isinstance(attributes, dict):
            return attributes
        return {
            name: value
            for name, value in attributes.items()
            if name not in own_fields and not str(name).startswith("_devferry_")
        } or None

    state = _pickling.get_state(instance)
    return tuple(map(without_own, state)) if type(state) is tuple else without_own(state)


def _reduce_memory(memory: Any, protocol: int = 2) -> _Reduced:
    storage, origin = _locate(memory)
    pieces = storage.pieces_over(origin, origin + memory.size)
    fields = (storage, pieces, origin, memory.size)
    return rebuild, (_VERSION, "pyopencl buffer", *fields), _added_state(memory)


def _reduce_array(array: cl_array.Array, protocol: int = 2) -> _Reduced:
    # Taking a view checks the bounds, and orders the snapshot after the array's events and the work
    # on its queue.
    viewed = _core.view(array)
    memory: Any = array.base_data if viewed.size > 0 else None
    pieces: list[_Piece] = []
    offset = viewed.offset
    if memory is not None:
        storage, origin = _locate(memory, array.context)
        begin, end = (origin + edge for edge in _span(viewed))
        pieces = storage.corrections(begin, end, array.events)
        if isinstance(memory, cl.SVMPointer):
            memory = storage
            pieces += storage.pieces_over(0, storage.contents.nbytes)
        elif _may_be_padded(memory):
            # There is no way to tell where the padding of a pool's block begins, so only the byte
            # range that the array spans is stored.
            memory, offset = storage, origin + offset
            pieces += storage.pieces_over(begin, end)
    subclass = None if type(array) is cl_array.Array else type(array)
    layout = (_stored_arrays.stored_dtype(viewed.dtype), viewed.shape, viewed.strides, offset)
    state = _added_state(array, _ARRAY_FIELDS)
    return rebuild, (_VERSION, "pyopencl array", subclass, memory, pieces, *layout), state


def _span(array: _core.Array) -> tuple[int, int]:
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    begin = array.offset + sum(reach for reach in reaches if reach < 0)
    return begin, array.offset + sum(reach for reach in reaches if reach > 0) + array.dtype.itemsize


def _copy_array(array: cl_array.Array) -> cl_array.Array:
    """Implements `__copy__`. It returns another view, as `copy.copy` does without these hooks."""
    twin = type(array).__new__(type(array))
    _pickling.set_state(twin, _pickling.get_state(array))
    return twin


def _deep_copy(original: Any, memo: dict[int, Any] | None = None) -> Any:
    """Copies `original` in the same context. An array also keeps its queue and allocator."""
    memo = {} if memo is None else memo
    queue = getattr(original, "queue", None) or queue_on(_core.view(original).device)
    reducer = _reduce_array if isinstance(original, cl_array.Array) else _reduce_memory
    _, fields, state = reducer(original)
    with using(queue=queue, allocator=getattr(original, "allocator", None)):
        twin = memo[id(original)] = rebuild(*copy.deepcopy(fields, memo))
    if state is not None:
        _pickling.set_state(twin, copy.deepcopy(state, memo))
    return twin


def enable_pickling() -> None:
    """Make PyOpenCL's arrays, buffers and SVM allocations work with `pickle` and `copy`.

    They load as PyOpenCL's own types, with the queue and allocator given to `devferry.using`, or
    else on the default OpenCL device. A process that only loads them need not call this function.
    """
    memory_types = (cl.Buffer, cl_tools.PooledBuffer, cl.SVMAllocation, cl_tools.PooledSVM)
    hooks: dict[type, tuple[Any, Any]] = dict.fromkeys(memory_types, (_reduce_memory, _deep_copy))
    hooks[cl_array.Array] = (_reduce_array, _copy_array)
    for cls, (reducer, shallow_copy) in hooks.items():
        methods = {
            "__reduce__": reducer,
            "__reduce_ex__": _pickling.unless_overridden(reducer),
            "__copy__": shallow_copy,
            "__deepcopy__": _deep_copy,
        }
        for name, method in methods.items():
            setattr(cls, name, method)
