"""PyTorch's tensors in a `Packed` or `Shared`. Imported only once PyTorch has been, or to load one.

A skeleton stores a tensor as the permanent call

    rebuild(2, "torch tensor", its leaf, dtype name, strides, requires_grad, is_conj, is_neg)

The leaf has the tensor's memory, without a lazy sign or conjugate. Subclasses, parameters and
attributes go around that call in the form that PyTorch's own pickles have.
"""

from __future__ import annotations

from typing import Any, cast

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from devferry import _core, _pickling
from devferry._core import Array, Buffer
from devferry._errors import DeviceError

ARRAY_TYPE = torch.Tensor

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _memory_of(tensor: torch.Tensor) -> Array:
    """A view of the tensor's memory.

    A dtype that NumPy lacks, such as complex32, is viewed as integers. Such a tensor cannot be left
    to PyTorch, which fails to unpickle it.
    """
    try:
        return _core.view_unresolved_tensor(tensor)
    except BufferError:
        if type(tensor) is not torch.Tensor or tensor.itemsize not in _WORDS:
            raise
    words = torch.empty(0, dtype=_WORDS[tensor.itemsize], device=tensor.device)
    words.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return _core.view_unresolved_tensor(words)


def reduce(tensor: torch.Tensor) -> tuple[Array, str, tuple[Any, ...]] | None:
    """Returns the tensor's leaf, device and reduced form, or None to let PyTorch pickle it."""
    cls = type(tensor)
    if cls.__reduce_ex__ is not torch.Tensor.__reduce_ex__:
        return None  # PyTorch pickles a parameter as a plain tensor, which then arrives here.
    try:
        leaf = _memory_of(tensor)
    except (TypeError, BufferError):
        return None  # Sparse, quantized and so on.
    with torch._C.DisableTorchFunctionSubclass():
        name = str(tensor.dtype).removeprefix("torch.")
        fields = (name, tensor.stride(), tensor.requires_grad, tensor.is_conj(), tensor.is_neg())
        device = str(tensor.device)
    arguments = (_pickling.FOREIGN_VERSION, "torch tensor", leaf, *fields)
    state = _pickling.get_state(tensor)
    if cls is torch.Tensor and not state:
        return leaf, device, (_pickling.rebuild, arguments)
    wrapper = torch._tensor._rebuild_from_type_v2
    return leaf, device, (wrapper, (_pickling.rebuild, cls, arguments, state))


def allocate(nbytes: int, padding: int, device: str) -> Buffer:
    """Allocates through PyTorch, so that tensors stay resizable, after `padding` spare bytes."""
    return Buffer(torch.empty(padding + nbytes, dtype=torch.uint8, device=device)[padding:])


def share(buffer: Buffer, device: str) -> Buffer | None:
    """Like `allocate`, but over `buffer`'s memory. None if a tensor on `device` cannot use it."""
    if device == "cpu":
        try:
            return Buffer(torch.from_numpy(np.asarray(buffer)))
        except TypeError:
            return None
    if (str(buffer.device), buffer.kind) != (device, "device"):
        return None
    return Buffer(from_dlpack(buffer))


def adopt(buffer: Buffer, device: str, leaf_count: int) -> Buffer:
    """Like `share`, for a buffer that has been opened from a `Shared` and must stay where it is."""
    place = device if device == "cpu" else str(buffer.device)
    if buffer.nbytes == 0:
        return allocate(0, 0, place)
    # PyTorch has no read-only tensors. The mapping enforces that instead.
    writable = _core.without_readonly_mark(buffer) if buffer.readonly else buffer
    if leaf_count == 1 and buffer.device.backend == "cpu":
        return writable  # It needs no storage in common with others, which saves half the time.
    memory = share(writable, place)
    if memory is None:
        raise DeviceError(f"PyTorch cannot use shared memory of {buffer.device}; use pack")
    return memory


def _tensor_over(leaf: Array, dtype: torch.dtype, strides: tuple[int, ...]) -> torch.Tensor:
    whole: Any = leaf.buffer.owner
    if whole is None:
        whole = from_dlpack(leaf.__dlpack__())
        if whole.dtype == dtype and whole.stride() == strides:
            return cast(torch.Tensor, whole)
        offset = 0
    else:
        offset = whole.storage_offset() + leaf.offset
    itemsize, shape = dtype.itemsize, leaf.shape
    # A stride that is never used still decides the memory format of what is computed from it.
    steps = [
        own if extent == 1 or 0 in shape else stride // itemsize
        for extent, stride, own in zip(shape, leaf.strides, strides, strict=True)
    ]
    if offset % itemsize != 0:  # Only where it overlaps a tensor of another storage.
        whole, offset = from_dlpack(leaf), 0
    tensor = torch.empty(0, dtype=dtype, device=whole.device)
    return tensor.set_(whole.untyped_storage(), offset // itemsize, shape, steps)


def read(
    leaf: Array,
    dtype_name: str,
    strides: tuple[int, ...],
    requires_grad: bool,
    is_conj: bool,
    is_neg: bool,
) -> torch.Tensor:
    """`leaf` lies in a buffer from `allocate`, `share` or `adopt`."""
    tensor = _tensor_over(leaf, getattr(torch, dtype_name), strides)
    if is_conj or is_neg:
        torch._C._set_conj(tensor, is_conj)
        torch._C._set_neg(tensor, is_neg)
    return tensor.requires_grad_() if requires_grad else tensor
