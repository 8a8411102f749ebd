"""Arrays, buffers and `Packed` objects as Dask's header and frames, with their weights and tokens.

Workers spill this form and send it to other versions of devferry, so it is permanent:

    header  {"version": 1, "pickle": a pickle of protocol 5}
    frames  that pickle's out-of-band buffers

The pickle is an ordinary one of `devferry._pickling`, in which an array has a buffer of its own
elements only. In the `cuda` family, that buffer's frame stays on the GPU.

A `Packed` is sent as the fields of its pickle, so that it can keep the frames that it arrives in:

    header  {"version": 1, "pickle version": n, "sizes": those of its own frames}
    frames  the skeleton, the table and its own frames

`import devferry` loads this module, so it imports Dask's packages only inside functions.
"""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devferry import _core, _kernel_identity, _packing, _pickling, _stored_arrays
from devferry._core import Array, Buffer
from devferry._errors import FormatError
from devferry._kernel import Storable
from devferry._packing import Packed

_VERSION = 1
_PROTOCOL = 5
_HASH_PIECE = 2 << 20

_Serialized = tuple[dict[str, Any], list[Any]]


class _Elements:
    """The part of an array or buffer that must be sent, and its layout in the frame.

    The packer chooses between the span of bytes and the elements alone. `source` views its choice.
    """

    def __init__(self, subject: Array | Buffer) -> None:
        self.buffer = subject if isinstance(subject, Buffer) else subject.buffer
        array = _core.view(subject)
        self.is_span, nbytes, self.strides, self.offset = _core.plan_frame(array)
        if self.is_span:
            start = array.offset - self.offset if nbytes else 0
            self.source = Array(nbytes, np.uint8, buffer=self.buffer, offset=start)
        else:
            # A broadcast axis is sent once. Indexing would run a subclass's `__getitem__`.
            shape = [n if step else 1 for n, step in zip(array.shape, array.strides, strict=True)]
            self.source = Array(
                shape, array.dtype, buffer=self.buffer, offset=array.offset, strides=array.strides
            )
        self.alignment = self.buffer.alignment if self.source.offset == 0 else 0

    def host_frame(self) -> NDArray[np.uint8]:
        """A span that the host can reach is not copied, just as with NumPy's arrays in Dask."""
        if self.is_span:
            try:
                return np.asarray(self.source)
            except TypeError:
                return self.source.get()
        frame = (np.zeros if self._has_padding() else np.empty)(self.source.nbytes, np.uint8)
        self.source.get(np.ndarray(self.source.shape, self.source.dtype, frame, 0, self.strides))
        return frame

    def device_frame(self) -> Array:
        if self.is_span:
            return self.source
        frame = Buffer(self.source.nbytes, device=self.source.device, kind="device")
        if self._has_padding():
            frame.fill(0)
        gathered = Array(self.source.shape, self.source.dtype, buffer=frame, strides=self.strides)
        _core.copy(gathered, self.source)
        return _core.view(frame)

    def _has_padding(self) -> bool:
        """Copies skip the gaps in records, which must be zeroed so that stale bytes aren't sent."""
        return self.source.dtype.names is not None


class _Reduced:
    """Pickles as the given call."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _reduce(subject: Array | Buffer, elements: _Elements, data: object) -> tuple[Any, ...]:
    subclass = None if type(subject) in (Array, Buffer) else type(subject)
    state = _pickling.get_state(subject) if subclass else None
    stored = (
        data,
        elements.source.nbytes,
        *_core.saved_placement(elements.buffer),
        elements.alignment,
    )
    if isinstance(subject, Buffer):
        return _pickling.rebuild, (_pickling.VERSION, "buffer", subclass, *stored), state
    buffer = _Reduced(_pickling.rebuild, (_pickling.VERSION, "buffer", None, *stored))
    dtype = _stored_arrays.stored_dtype(subject.dtype)
    fields = (subclass, buffer, dtype, subject.shape, elements.strides, elements.offset)
    return _pickling.rebuild, (_pickling.VERSION, "array", *fields), state


@functools.cache
def _pickler_type() -> Any:
    """Based on cloudpickle's, since a subclass from a notebook must be pickled by value."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        overrides: Mapping[int, tuple[Any, ...]]

        def reducer_override(self, subject: object) -> Any:
            return self.overrides.get(id(subject)) or super().reducer_override(subject)

    return Pickler


def _has_own_reducer(subject: Array | Buffer) -> bool:
    cls: Any = type(subject)
    base = Array if isinstance(subject, Array) else Buffer
    return cls.__reduce__ is not base.__reduce__ or cls.__reduce_ex__ is not base.__reduce_ex__


def _serialize(subject: Array | Buffer, *, on_device: bool) -> _Serialized:
    # A `PickleBuffer` cannot hold device memory, so an empty one keeps the frame's place.
    place_holder = pickle.PickleBuffer(bytearray())
    frames: list[Any] = []

    def add_frame(data: pickle.PickleBuffer) -> None:
        if data is not place_holder:
            frames.append(np.asarray(data.raw()))
        else:
            frames.append(elements.device_frame() if on_device else elements.host_frame())

    file = io.BytesIO()
    pickler = _pickler_type()(file, _PROTOCOL, buffer_callback=add_frame)
    pickler.overrides = {}
    if not _has_own_reducer(subject):
        elements = _Elements(subject)
        pickler.overrides[id(subject)] = _reduce(subject, elements, place_holder)
    pickler.dump(subject)
    return {"version": _VERSION, "pickle": file.getvalue()}, frames


def serialize_on_host(subject: Array | Buffer) -> _Serialized:
    return _serialize(subject, on_device=False)


def serialize_on_gpu(subject: Array | Buffer) -> _Serialized:
    if subject.device.backend != "cuda" or subject.kind == "host":
        raise NotImplementedError("not in a CUDA GPU's memory")  # Dask tries the next family.
    return _serialize(subject, on_device=True)


def serialize_packed(packed: Packed) -> _Serialized:
    _, (version, _, skeleton, table, sizes, *data) = packed.__reduce_ex__(_PROTOCOL)
    header = {"version": _VERSION, "pickle version": version, "sizes": sizes}
    return header, [skeleton, table, *(np.asarray(frame.raw()) for frame in data)]


def _check_version(header: Mapping[str, Any]) -> None:
    if header.get("version") != _VERSION:
        raise FormatError(
            f"cannot read Dask frames of format version {header.get('version')!r}: they are "
            "damaged or from a newer devferry, so try upgrading"
        )


def deserialize(header: Mapping[str, Any], frames: Sequence[Any]) -> Any:
    """Copies the frames, which may be read-only, unaligned or parts of a larger message."""
    _check_version(header)
    return pickle.loads(header["pickle"], buffers=frames)


def deserialize_packed(header: Mapping[str, Any], frames: Sequence[Any]) -> Any:
    """Unlike a caller of `pickle.loads`, Dask never reuses a frame, so none is copied."""
    _check_version(header)
    version, sizes = header["pickle version"], tuple(header["sizes"])
    skeleton, table = map(bytes, frames[:2])
    data = [pickle.PickleBuffer(frame).raw().toreadonly() for frame in frames[2:]]
    is_known = version in (_pickling.VERSION, _pickling.FOREIGN_VERSION)
    if is_known and tuple(frame.nbytes for frame in data) == sizes:
        return _packing._assemble(version, skeleton, table, data)
    return _pickling.rebuild(version, "packed", skeleton, table, sizes, *data)


def weigh(subject: Array | Buffer) -> int:
    """The bytes that would be sent, which are fewer than `nbytes` where elements overlap."""
    return _Elements(subject).source.nbytes if isinstance(subject, Array) else subject.nbytes


def tokenize(subject: Array | Buffer | Packed | Storable) -> tuple[str, ...]:
    """Two objects get the same token only if they would be sent alike, apart from binaries."""
    frames: list[Any]
    if isinstance(subject, Storable):
        frames = [_kernel_identity.identify(subject)]
    elif isinstance(subject, Packed):
        _, frames = serialize_packed(subject)
        frames[0] = _kernel_identity.identify_within(frames[0])
    else:
        header, frames = serialize_on_host(subject)
        frames.append(_kernel_identity.identify_within(header["pickle"]))
    return ("devferry", *map(_hash, frames))


def _hash(frame: Any) -> str:
    """Uses as many threads as a copy does, since hashing is the slowest part of `scatter`."""
    from dask.hashing import hash_buffer, hash_buffer_hex

    data = memoryview(frame)
    if len(data) > _HASH_PIECE:
        from concurrent.futures import ThreadPoolExecutor

        pieces = [data[start : start + _HASH_PIECE] for start in range(0, len(data), _HASH_PIECE)]
        with ThreadPoolExecutor(_core.thread_count()) as threads:
            data = memoryview(b"".join(threads.map(hash_buffer, pieces)))
    return f"{len(frame)}:{hash_buffer_hex(data)}"
