"""Registers devferry's types with Dask, whichever of the two packages is imported first.

Dask unpickles an object's type before it looks for a deserializer. Unpickling the type imports
devferry, so even a worker that has never used devferry registers these hooks before it needs them.
"""

from __future__ import annotations

from devferry._after_import import after_import
from devferry._core import Array, Buffer
from devferry._kernel import Storable
from devferry._packing import Packed
from devferry.interop import _dask_frames

_TYPES = (Array, Buffer)


def _register_sizeof() -> None:
    from dask.sizeof import sizeof

    sizeof.register(_TYPES, _dask_frames.weigh)


def _register_serializers() -> None:
    from distributed.protocol.cuda import cuda_deserialize, cuda_serialize
    from distributed.protocol.serialize import dask_deserialize, dask_serialize

    dask_deserialize.register(_TYPES, _dask_frames.deserialize)
    cuda_deserialize.register(_TYPES, _dask_frames.deserialize)
    dask_serialize.register(_TYPES, _dask_frames.serialize_on_host)
    cuda_serialize.register(_TYPES, _dask_frames.serialize_on_gpu)
    dask_deserialize.register(Packed, _dask_frames.deserialize_packed)
    dask_serialize.register(Packed, _dask_frames.serialize_packed)


def install() -> None:
    for cls in (*_TYPES, Packed, Storable):
        cls.__dask_tokenize__ = _dask_frames.tokenize  # type: ignore[union-attr]
    # `_register_serializers` needs two modules. Wait for `cuda`, which finishes importing last.
    after_import(
        {"dask.sizeof": _register_sizeof, "distributed.protocol.cuda": _register_serializers}
    )
