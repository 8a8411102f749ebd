"""`share` and `Shared`. The core moves and holds the memory; this keeps the object around it.

The skeleton and the leaves' types are those of `pack`. They travel in shared memory, as the core's
metadata, so a pickle of a `Shared` is only the core's token.
"""

from __future__ import annotations

import io
import os
import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from devferry import _core, _pickling
from devferry._core import Array, Buffer
from devferry._lingering import linger_if_worker
from devferry._packing import Leaves, SkeletonPickler, WaitingPickler, adapter_of
from devferry.interop._dask_tickets import token_for_pickle


def _numpy_array(leaf: Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`dtype` may say more than the leaf's does, such as its metadata."""
    array = np.asarray(leaf)
    return array if dtype.isbuiltin == 1 else array.view(dtype)


def _masked_array(data: NDArray[Any], mask: Any, fill_value: Any, hard_mask: bool) -> Any:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard_mask)


def _reduce_numpy(array: NDArray[Any]) -> Any:
    """Makes the array's memory a leaf, unless it holds objects or its class pickles itself."""
    cls = type(array)
    if cls is np.ndarray:
        if array.dtype.hasobject or array.nbytes == 0:
            return NotImplemented
        return _numpy_array, (_core.view(array), array.dtype)
    if cls.__reduce__ is np.ndarray.__reduce__ and cls.__reduce_ex__ is np.ndarray.__reduce_ex__:
        return np.ndarray.view, (np.asarray(array), array.dtype, cls)
    if cls is np.ma.MaskedArray:
        masked: Any = array
        mask = np.ma.getmaskarray(array)
        return _masked_array, (masked.data, mask, masked.fill_value, masked.hardmask)
    return NotImplemented


class _Pickler(SkeletonPickler):
    def reduce_foreign(self, subject: object) -> Any:
        if isinstance(subject, np.ndarray):
            return _reduce_numpy(subject)
        if isinstance(subject, Shared):
            # Its own pickle would hold the memory for only one opening.
            return share, (subject.open(),)
        return super().reduce_foreign(subject)


class _WaitingPickler(_Pickler, WaitingPickler):
    pass


class Shared:
    """A handle on an object whose arrays lie in shared memory, as `share` gives it.

    Its pickle is small, whatever the object. The memory lives while any process has a handle or an
    array on it. A pickle holds it too, until it is first loaded or its sender exits.
    """

    __module__ = "devferry"
    __slots__ = ("__weakref__", "_arrays")

    _arrays: _core.SharedArrays

    def __init__(self, *arguments: object) -> None:
        raise TypeError("a Shared comes from devferry.share(obj)")

    def open(self, *, readonly: bool = False) -> Any:
        """The object, with its arrays over the shared memory. Everything else in it is a copy.

        With `readonly`, the memory is mapped without the right to write.
        """
        metadata, buffers, views = self._arrays.open(bool(readonly))
        skeleton, types = pickle.loads(metadata)
        table: list[Any] = [(*kind, *view) for kind, view in zip(types, views, strict=True)]
        leaves = Leaves(table, [buffer.nbytes for buffer in buffers])
        uses = Counter((home, index) for home, _, index, *_ in table if isinstance(home, tuple))
        foreign = {
            (home, index): adapter_of(home[0]).adopt(buffers[index], home[1], count)
            for (home, index), count in uses.items()
        }
        for index, cls in enumerate(leaves.classes):
            if cls is not None and cls is not Buffer:
                buffers[index] = _core.retype_buffer(cls, buffers[index])
        return leaves.unpickler(skeleton, buffers, foreign).load()

    def close(self) -> None:
        """Give up the hold of this handle, and of its pickles that have not been loaded.

        Arrays that were opened stay valid, and so do the handles of other processes.
        """
        self._arrays.close()

    def __enter__(self) -> Shared:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        linger_if_worker()  # The worker may have got this handle before it counted as one.
        return _pickling.rebuild, (_pickling.VERSION, "shared", token_for_pickle(self._arrays))

    def __copy__(self) -> Shared:
        return _wrap(self._arrays.clone())

    def __deepcopy__(self, memo: object) -> Shared:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"<devferry.Shared: {self._arrays.describe()}>"


def _wrap(arrays: _core.SharedArrays) -> Shared:
    linger_if_worker()
    shared = Shared.__new__(Shared)
    shared._arrays = arrays
    return shared


def share(obj: object) -> Shared:
    """A handle that any process of this user on this machine can open without a copy.

    `obj` is anything that `pack` takes. Arrays that are in shareable memory stay where they are.
    The others are copied there once, so write to what `open` gives, not to `obj`.
    """
    skeleton = io.BytesIO()
    pickler = (_Pickler if _core.is_all_readable() else _WaitingPickler)(skeleton)
    pickler.dump(obj)
    metadata = pickle.dumps((skeleton.getvalue(), pickler.leaf_types()), pickle.HIGHEST_PROTOCOL)
    leaves = [
        _on_host(leaf) if pickler.homes.get(id(leaf)) == ("jax", "cpu") else leaf
        for leaf in pickler.leaves
    ]
    return _wrap(_core.share_arrays(leaves, metadata))


def _on_host(leaf: Any) -> Any:
    """JAX's arrays are rebuilt from host memory, wherever they were."""
    return leaf if leaf.device.backend == "cpu" else leaf.copy(device="cpu")


def install_hooks() -> None:
    os.register_at_fork(after_in_child=_core.tend_inherited_segments)
    _pickling.register_reader(
        _pickling.VERSION, "shared", lambda token: _wrap(_core.SharedArrays(token))
    )
