"""PyTorch's tensors, modules and optimizers as the results and targets of loading."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from devferry._core import Arrangement, Buffer, Device
from devferry._errors import PlacementWarning
from devferry._restoring.library import Blank, Library, Parts
from devferry._restoring.owners import Owner
from devferry._restoring.saved import Saved, Stored, join
from devferry._shards import Dims
from devferry._trees import is_dtensor


@functools.lru_cache(maxsize=64)
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype | None:
    found = vars(torch).get(dtype.name)
    return found if isinstance(found, torch.dtype) and found.itemsize == dtype.itemsize else None


def _has_device(spec: str) -> bool:
    backend, _, number = spec.partition(":")
    return backend == "cpu" or (backend == "cuda" and int(number or 0) < torch.cuda.device_count())


def _dtensors() -> Any:
    return importlib.import_module("devferry.interop._dtensor")


def _empty_like(template: Any, device: Any, dtype: torch.dtype | None = None) -> Any:
    if is_dtensor(template):
        return _dtensors().with_local(template, _empty_like(template._local_tensor, device, dtype))
    tensor = torch.empty_like(template.detach(), dtype=dtype, device=device)
    return tensor.resolve_conj().resolve_neg()


class _Torch(Library):
    name = "PyTorch"
    arrangement = Arrangement.AS_SAVED_REGULAR
    copies_on_write = True

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        return torch_dtype(dtype) is not None

    def choose_device(self, wanted: Device | None, saved: str | None) -> str:
        if wanted is not None:
            if not _has_device(str(wanted)):
                raise ValueError(f"PyTorch has no device {wanted}")
            return str(wanted)
        if saved is not None and _has_device(saved):
            return saved
        if saved is not None and saved.startswith("cuda"):
            text = f"PyTorch has no device {saved}, so tensors saved from it are loaded on cpu"
            warnings.warn(text, PlacementWarning, stacklevel=5)
        return "cpu"

    def allocate(self, nbytes: int, device: Any) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    def adopt(self, mapped: Buffer) -> torch.Tensor:
        return torch.from_numpy(np.asarray(mapped))

    def view(
        self, memory: Any, device: Any, dtype: Any, shape: Dims, strides: Dims, offset: int
    ) -> torch.Tensor:
        tensor = torch.empty(0, dtype=torch_dtype(dtype), device=memory.device)
        steps = [stride // dtype.itemsize for stride in strides]
        return tensor.set_(memory.untyped_storage(), offset // dtype.itemsize, shape, steps)

    def device_like(self, template: torch.Tensor, wanted: Device | None) -> Any:
        if template.is_meta and wanted is None and is_dtensor(template):
            return template.device_mesh.device_type  # type: ignore[attr-defined]
        is_open = wanted is not None or template.is_meta
        return self.choose_device(wanted, None) if is_open else template.device

    def blank(self, template: Any, origin: str, device: Device | None) -> Blank:
        tensor = _empty_like(template, self.device_like(template, device))
        if isinstance(template, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, template.requires_grad)
        tensor.requires_grad_(template.requires_grad)
        return Blank(self.parts_of(tensor), lambda: tensor)

    def parts_of(self, array: Any) -> Parts:
        return _dtensors().boxes_of(array) if is_dtensor(array) else super().parts_of(array)

    def as_destination(self, array: Any) -> Any:
        if array.is_meta:
            raise TypeError("a meta tensor has no memory; load(path, like=target) makes new ones")
        is_packed = str(array.dtype) == "torch.float4_e2m1fn_x2"
        return array.detach().view(torch.uint8) if is_packed else array

    def tie_of(self, template: Any) -> Hashable:
        if is_dtensor(template):
            return self.tie_of(template._local_tensor), template._spec
        if template.layout != torch.strided or template.is_nested:
            return id(template)
        place = (template.untyped_storage()._cdata, template.storage_offset())
        return *place, template.dtype, template.shape, template.stride()


LIBRARY = _Torch()


def _loads_in_its_own_way(module: torch.nn.Module) -> bool:
    return not type(module)._load_from_state_dict.__module__.startswith("torch.nn.")


class _TorchObject(Owner):
    def origin_for(self, saved_origin: str) -> str:
        return saved_origin or "torch"


class _Module(_TorchObject):
    has_fixed_names = True

    def __init__(self, module: torch.nn.Module, name: str | None) -> None:
        # Observers, for example, resize their buffers to fit what they are given.
        self._resizable = {
            join(name, f"{path}.{buffer}".removeprefix("."))
            for path, part in module.named_modules(remove_duplicate=False)
            if _loads_in_its_own_way(part)
            for buffer in part._buffers
        }

    def fills_in_place(self, name: str) -> bool:
        return True

    def is_free_form(self, name: str) -> bool:
        return name.rpartition(".")[2] == "_extra_state"

    def may_replace(self, name: str, array: Any, stored: Stored) -> bool:
        if torch.nn.parameter.is_lazy(array):
            return True
        return name in self._resizable and tuple(array.shape) != stored.shape


class _Optimizer(Owner):
    def __init__(self, optimizer: torch.optim.Optimizer, name: str | None, saved: Saved) -> None:
        self._optimizer, self._saved = optimizer, saved
        self._faults: list[tuple[str, str]] = []
        self._parameters: dict[str, torch.Tensor] = {}  # By the dotted name of their state.
        self._keys: dict[str, Any] = {}  # By the same names.
        where = join(name, "param_groups")
        groups = saved.containers.get(where)
        if not isinstance(groups, list):
            groups = optimizer.state_dict().get("param_groups", [])
        if not all(isinstance(group, dict) and "params" in group for group in groups):
            return
        theirs = [len(group["params"]) for group in groups]
        ours = [len(group["params"]) for group in optimizer.param_groups]
        if theirs != ours:
            reason = (
                f"has groups of {theirs} parameters in the checkpoint, but {ours} in the target"
            )
            self._faults.append((where, reason))
            return
        for group, own in zip(groups, optimizer.param_groups, strict=True):
            for key, parameter in zip(group["params"], own["params"], strict=True):
                self._keys[join(join(name, "state"), key)] = key
                if not torch.nn.parameter.is_lazy(parameter):
                    self._parameters[join(join(name, "state"), key)] = parameter

    def origin_for(self, saved_origin: str) -> str:
        return saved_origin if saved_origin == "bytes" else "torch"

    def key_for(self, name: str, saved_key: Any) -> Any:
        """`torch.distributed.checkpoint` turns keys into strings, which match no parameter."""
        return self._keys.get(name, saved_key)

    def fills_in_place(self, name: str) -> bool:
        return name.rpartition(".")[0] in self._parameters

    def mismatches(self) -> Iterator[tuple[str, str]]:
        yield from self._faults
        # PyTorch checks no shapes, and a fused step would reach beyond a tensor that is too small.
        cls = type(self._optimizer)
        if not cls.__module__.startswith("torch.optim.") or cls.__name__ in ("Adafactor", "LBFGS"):
            return
        for where, parameter in self._parameters.items():
            state = self._saved.containers.get(where)
            for stored in state.values() if isinstance(state, dict) else ():
                if isinstance(stored, Stored) and stored.shape not in ((), parameter.shape):
                    theirs, ours = stored.shape, tuple(parameter.shape)
                    yield stored.name, f"has shape {theirs}, but its parameter has {ours}"

    def blank_for(self, stored: Stored, device: Device | None) -> Any:
        """Fused optimizers assume, unchecked, that each moment has its parameter's strides."""
        parameter = self._parameters.get(stored.name.rpartition(".")[0])
        dtype = torch_dtype(stored.dtype)
        if parameter is None or dtype is None:
            return None
        if stored.shape == ():
            # The optimizer moves a step count to its parameter's device if it wants it there.
            return torch.empty((), dtype=dtype, device="cpu")
        if stored.shape != parameter.shape:
            return None
        return _empty_like(parameter, LIBRARY.device_like(parameter, device), dtype)


def owner_of(subject: object, name: str | None, saved: Saved) -> Owner:
    if isinstance(subject, torch.nn.Module):
        return _Module(subject, name)
    if isinstance(subject, torch.optim.Optimizer):
        return _Optimizer(subject, name, saved)
    return _TorchObject()
