"""Where the local part of PyTorch's `DTensor` lies in the whole. Imported only for one of those."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from devferry._shards import Boxes, Dims

# The indices that a rank has along one axis, in its own order.
_Runs = list[range]


def _chunk(runs: _Runs, count: int, index: int) -> _Runs:
    """One of `count` pieces, cut as `torch.chunk` cuts, so that the last ones may be empty."""
    size = -(-sum(map(len, runs)) // count)
    start, piece = index * size, []
    for run in runs:
        piece.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in piece if run]


class _Cut(NamedTuple):
    """A rank gets piece `number` of `pieces`, from each of the equal `stripes` of an axis."""

    axis: int
    stripes: int
    pieces: int
    number: int


def _in_true_order(cuts: list[_Cut]) -> list[_Cut]:
    """FSDP cuts what tensor parallelism has cut before, but comes first in the mesh.

    It marks that by giving the earlier cuts' pieces as its stripes. With uneven sizes, only the
    true order gives the right rows.
    """
    ordered: list[_Cut] = []
    for cut in reversed(cuts):
        products = list(itertools.accumulate((c.pieces for c in ordered), operator.mul, initial=1))
        if cut.stripes not in products:
            return cuts
        ordered.insert(products.index(cut.stripes), cut._replace(stripes=1))
    return ordered


@functools.lru_cache(maxsize=1024)
def _runs_of(shape: Dims, cuts: tuple[_Cut, ...]) -> list[_Runs]:
    axes = []
    for axis, extent in enumerate(shape):
        runs = [range(extent)] if extent else []
        for _, stripes, pieces, number in _in_true_order([c for c in cuts if c.axis == axis]):
            own = [_chunk(_chunk(runs, stripes, i), pieces, number) for i in range(stripes)]
            runs = [run for piece in own for run in piece]
        axes.append(runs)
    return axes


def _cuts_of(tensor: DTensor, coordinate: Any) -> tuple[_Cut, ...]:
    placements: Any = tensor.placements
    order = [i for i, placement in enumerate(placements) if not placement.is_replicate()]
    if any(not hasattr(placements[i], "dim") or placements[i].is_partial() for i in order):
        raise ValueError(
            f"a DTensor placed as {placements} has no values yet; redistribute it to shards or "
            "replicas"
        )
    if len(order) > 1 and not any(hasattr(placement, "split_factor") for placement in placements):
        order = [i for entry in tensor._spec.shard_order for i in entry.mesh_dims]
    mesh = tensor.device_mesh
    return tuple(
        _Cut(
            placements[i].dim,
            getattr(placements[i], "split_factor", 1),
            mesh.size(i),
            coordinate[i],
        )
        for i in order
    )


def _placed(runs: _Runs) -> list[tuple[slice, int]]:
    """Each run's part of the local tensor, and its start in the whole."""
    ends = itertools.accumulate(map(len, runs))
    placed = [(slice(end - len(run), end), run.start) for run, end in zip(runs, ends, strict=True)]
    return placed or [(slice(0), 0)]


def boxes_of(tensor: DTensor) -> Boxes:
    """Views of the local tensor. There are several if it is striped, and none outside its mesh."""
    if (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return ()
    local: Any = tensor._local_tensor
    if hasattr(local, "trigger_wait"):  # The result of a collective that may still be running.
        local = local.trigger_wait()
    shape = tuple(tensor.shape)
    axes = _runs_of(shape, _cuts_of(tensor, coordinate))
    expected = tuple(sum(map(len, runs)) for runs in axes)
    if local.shape != expected:
        if local.numel() > 0 or 0 not in expected:
            raise ValueError(
                f"this DTensor has a local shape of {tuple(local.shape)}, but its placements give "
                f"{expected}; describe it as a Shard"
            )
        local = local.new_empty(expected)
    if all(len(runs) <= 1 for runs in axes):
        return ((local, (shape, tuple(runs[0].start if runs else 0 for runs in axes))),)
    return tuple(
        (local.detach()[tuple(part for part, _ in box)], (shape, tuple(start for _, start in box)))
        for box in itertools.product(*map(_placed, axes))
    )


def with_local(tensor: DTensor, local: torch.Tensor) -> DTensor:
    """A tensor that is distributed as `tensor` is, over exactly that memory and with its dtype."""
    meta = tensor._spec.tensor_meta
    assert meta is not None
    spec = tensor._spec.shallow_copy_with_tensor_meta(meta._replace(dtype=local.dtype))
    return DTensor(local, spec, requires_grad=False)
