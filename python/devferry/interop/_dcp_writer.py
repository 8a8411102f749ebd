"""The writing half of the plug-in. PyTorch decides which rank writes what, and does the talking."""

from __future__ import annotations

import copy
import dataclasses
import io
import os
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint._traverse import set_element, traverse_state_dict
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.staging import AsyncStager, BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future
from torch.utils.dlpack import from_dlpack

from devferry import _core
from devferry._restoring.saved import PICKLED
from devferry._shards import SeveralBoxes, Window
from devferry._stores import locate
from devferry.interop import _dtensor


class _Share(NamedTuple):
    """What a rank tells the coordinator."""

    written: tuple[Any, ...]
    values: dict[str, Any]


def _is_plain(value: object) -> bool:
    """Whether a checkpoint gives it back exactly, with no template."""
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    if type(value) is str:
        return not any("\ud800" <= letter <= "\udfff" for letter in value)
    if isinstance(value, np.number | np.bool_):
        return True
    return type(value) in (type(None), bool, int, float, complex)


def _value_of(item: WriteItem, planner: SavePlanner) -> Any:
    """The plain value behind an item that is no tensor, or else the bytes that stand for it."""
    # Another planner may give any bytes, and expects them back as they are.
    if isinstance(planner, DefaultSavePlanner) and all(
        getattr(type(planner), method) is getattr(DefaultSavePlanner, method)
        for method in ("resolve_data", "transform_object")
    ):
        value = planner.lookup_object(item.index)
        if _is_plain(value):
            return value
    data = planner.resolve_data(item)
    assert isinstance(data, io.BytesIO)
    return data.getvalue()


def _collect(plan: SavePlan, planner: SavePlanner) -> tuple[dict[str, Any], dict[str, Any]]:
    """This rank's arrays and plain values, by name."""
    arrays: dict[str, Any] = {}
    values: dict[str, Any] = {}
    boxes: dict[str, list[tuple[Any, Window]]] = {}
    for item in plan.items:
        name = item.index.fqn
        if item.tensor_data is None:
            value = _value_of(item, planner)
            (arrays if isinstance(value, bytes) else values)[name] = value
            continue
        data: Any = planner.resolve_data(item)
        shape, chunk = tuple(item.tensor_data.size), item.tensor_data.chunk
        if data.shape == shape or 0 in shape:
            arrays[name] = data if data.shape == shape else data.new_empty(shape)
        elif data.numel() > 0:
            boxes.setdefault(name, []).append((data, (shape, tuple(chunk.offsets))))
    return arrays | {name: SeveralBoxes(tuple(parts)) for name, parts in boxes.items()}, values


def _snapshot(state: dict[str, Any]) -> dict[str, Any]:
    plain: dict[int, tuple[Any, torch.Tensor]] = {}  # Each tensor and its local memory, by `id`.
    copies: dict[int, Any] = {}

    def visit(_path: object, value: Any) -> None:
        local = value._local_tensor if isinstance(value, DTensor) else value
        if type(local) in (torch.Tensor, torch.nn.Parameter):
            plain[id(value)] = value, local
        elif isinstance(value, torch.Tensor):
            copies[id(value)] = BlockingAsyncStager().stage({"": value})[""]

    traverse_state_dict(state, visit)
    arrays = _core.snapshot_arrays([local for _, local in plain.values()])
    for (key, (value, local)), array in zip(plain.items(), arrays, strict=True):
        tensor = from_dlpack(array).view(local.dtype)
        copies[key] = _dtensor.with_local(value, tensor) if value is not local else tensor
    return copy.deepcopy(state, copies)


class StorageWriter(storage.StorageWriter, AsyncStager):
    """Saves to a folder or a URL, with checksums and one atomic commit.

    With `async_save`, it also takes the snapshot, into memory that later saves reuse.
    """

    _synchronize_after_execute = False

    def __init__(self, path: Any) -> None:
        locate(path)
        self._path, self._rank = path, 0

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._path = checkpoint_id or self._path

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return _snapshot(state_dict)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("one rank commits for all, so this writer needs use_collectives=True")
        self._rank = kwargs.get("rank", 0)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        _core.prepare_folder(locate(self._path))
        return [dataclasses.replace(plan, storage_data=len(plans)) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        results = []
        if plan.items:
            arrays, values = _collect(plan, planner)
            written = _core.write_share(locate(self._path), arrays, self._rank, plan.storage_data)
            results = [
                WriteResult(item.index, item.tensor_storage_size() or 0, None)
                for item in plan.items
            ]
            results[0] = dataclasses.replace(results[0], storage_data=_Share(written, values))
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        shares: list[_Share] = [own[0].storage_data for own in results if own]
        values = {name: value for share in shares for name, value in share.values.items()}
        stored = metadata.state_dict_metadata
        paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        tree: dict[str, Any] = {}
        for name in dict.fromkeys([*filter(stored.__contains__, paths), *stored]):
            # A planner may rename items, or keep other data in place of their paths.
            path = paths.get(name)
            is_path = isinstance(path, tuple) and ".".join(map(str, path)) == name
            set_element(tree, path if is_path else (name,), values.get(name))  # type: ignore[arg-type]
        origins = {
            name: PICKLED
            for name, item in stored.items()
            if isinstance(item, BytesStorageMetadata) and name not in values
        }
        notes = {"arrays": "torch", "origins": origins}
        _core.commit_shares(locate(self._path), [share.written for share in shares], tree, notes)
