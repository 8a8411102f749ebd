"""The reading half of the plug-in. PyTorch sees each array as one chunk, and asks for boxes."""

from __future__ import annotations

import io
import os
import pickle
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future
from torch.utils.dlpack import from_dlpack

from devferry import _core, _trees
from devferry._errors import FormatError
from devferry._restoring.saved import PICKLED, Saved, Stored, children, join
from devferry._stores import locate
from devferry.interop._restored_torch import LIBRARY, torch_dtype


class StorageReader(storage.StorageReader):
    """Loads anything that `devferry.load` does, and verifies the blocks that it reads.

    PyTorch pickles objects that are not tensors or plain values. Those that `torch.load` does not
    consider safe need `trust_code=True`.
    """

    def __init__(self, path: Any, *, trust_code: bool = False) -> None:
        locate(path)
        self._path, self._trust_code = path, trust_code
        self._open: _OpenCheckpoint | None = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._path, self._open = checkpoint_id or self._path, None

    def read_metadata(self) -> Metadata:
        self._open = _OpenCheckpoint(self._path, self._trust_code)
        return self._open.metadata()

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Every rank reads alike."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        checkpoint, self._open = self._open or _OpenCheckpoint(self._path, self._trust_code), None
        values = [
            (item, checkpoint.pickled(item.storage_index.fqn))
            for item in plan.items
            if item.type == LoadItemType.BYTE_IO
        ]
        tensors = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        # Another planner may reuse one buffer for every tensor that it resolves.
        is_batched = getattr(planner, "supports_batched_resolve", False)
        for batch in [tensors] if is_batched else [[item] for item in tensors]:
            checkpoint.read_tensors(batch, planner)
        for item, data in values:
            planner.load_bytes(item, data)
        future: Future[None] = Future()
        future.set_result(None)
        return future


class _OpenCheckpoint:
    def __init__(self, path: Any, trust_code: bool) -> None:
        self._restore = _core.Restore(locate(path), None, True, False, "unsafe", False)
        self._saved, self._trust_code = Saved(self._restore), trust_code
        tree = self._outline(self._saved.tree, None)
        self._items, self._paths = flatten_state_dict(tree if isinstance(tree, dict) else {})

    def _outline(self, node: Any, name: str | None) -> Any:
        """The tree with a meta tensor for each array, so that PyTorch names its items."""
        if (items := children(node)) is not None:
            items = [(key, self._outline(child, join(name, key))) for key, child in items]
            return self._saved.rebuild(node, name, items)
        origin = self._saved.origin(name or "")
        if not isinstance(node, Stored):
            return _trees.revive(node, origin, None)
        if origin in (PICKLED, "bytes") or node.is_kernel or not torch_dtype(node.dtype):
            return node
        return torch.empty(node.shape, dtype=torch_dtype(node.dtype), device="meta")

    def metadata(self) -> Metadata:
        def describe(item: Any) -> TensorStorageMetadata | BytesStorageMetadata:
            if not isinstance(item, torch.Tensor):
                return BytesStorageMetadata()
            whole = ChunkStorageMetadata(torch.Size([0] * item.ndim), item.shape)
            return TensorStorageMetadata(TensorProperties(dtype=item.dtype), item.shape, [whole])

        described = {name: describe(item) for name, item in self._items.items()}
        return Metadata(described, planner_data=self._paths)

    def read_tensors(self, items: list[ReadItem], planner: LoadPlanner) -> None:
        tensors = [planner.resolve_tensor(item).detach() for item in items]
        for item, tensor in zip(items, tensors, strict=True):
            name = item.storage_index.fqn
            if tensor.shape != item.lengths:
                raise ValueError(f"{name!r} needs a shape of {item.lengths}, not {tensor.shape}")
            window = tuple(self._saved.leaves[name].shape), tuple(item.storage_offsets)
            self._restore.fill(name, LIBRARY.as_destination(tensor), False, window)
        self._restore.check("load")
        self._restore.run(None)
        for item, tensor in zip(items, tensors, strict=True):
            planner.commit_tensor(item, tensor)

    def pickled(self, name: str) -> io.BytesIO:
        """An item that is no tensor, as the planner expects it."""
        item = self._items[name]
        if not isinstance(item, Stored) or self._saved.origin(name) != PICKLED:
            data = io.BytesIO()
            torch.save(self._with_arrays(item, name), data)
            return io.BytesIO(data.getvalue())
        pickled = self._read(item).tobytes()
        try:
            if not self._trust_code:
                torch.load(io.BytesIO(pickled), weights_only=True)
        except pickle.UnpicklingError as error:
            raise FormatError(
                f"{name!r} is a pickled object, which can run any code; pass trust_code=True to "
                "StorageReader if you trust the checkpoint"
            ) from error
        return io.BytesIO(pickled)

    def _with_arrays(self, node: Any, name: str) -> Any:
        """Reads the arrays in an item that PyTorch does not take apart, such as a tuple."""
        if isinstance(node, Stored | torch.Tensor):
            stored = self._saved.leaves[name]
            array, origin = self._read(stored), self._saved.origin(name)
            if origin == "bytes":
                return array.tobytes()
            is_tensor = origin == "torch" and isinstance(node, torch.Tensor)
            return from_dlpack(array) if is_tensor else array.get()
        if not isinstance(node, dict | list | tuple):
            return node
        pairs = node.items() if isinstance(node, dict) else enumerate(node)
        items = [(key, self._with_arrays(child, join(name, key))) for key, child in pairs]
        return self._saved.rebuild(self._saved.containers[name], name, items)

    def _read(self, stored: Stored) -> _core.Array:
        array = _core.empty(stored.shape, stored.dtype, device="cpu")
        self._restore.fill(stored.name, array, True, None)
        self._restore.check("load")
        self._restore.run(None)
        return array
