"""Readers for pickles of PyOpenCL's types. Their parameter lists define the stored format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools

from devferry import _core, _placement
from devferry._errors import FormatError
from devferry.interop._pyopencl_exporting import EVENTS, export, given_queues, queue_on

# The attribute of loaded memory that holds the queue and allocator for the arrays built on it.
_QUEUE_AND_ALLOCATOR = "_devferry_home"


def _given_queue(device: _core.Device) -> cl.CommandQueue | None:
    _, physical = _core.native_opencl_device(device)
    return next((queue for queue in given_queues() if queue.device.int_ptr == physical), None)


def _default_queue() -> cl.CommandQueue:
    device = _core.default_opencl_device()
    return _given_queue(device) or queue_on(device)


def _given_allocator() -> Callable[[int], Any] | None:
    allocators = (level.allocator for level in _placement.levels.get())
    return next((allocator for allocator in allocators if allocator is not None), None)


def _bytes_of(memory: Any, queue: cl.CommandQueue) -> _core.Array:
    return _core.view(cl_array.Array(queue, (memory.size,), np.uint8, data=memory))


def _allocate_with(allocator: Callable[[int], Any], nbytes: int) -> Any:
    """Allocates with `allocator`. Returns `None` if it gives memory of a non-OpenCL back end."""
    block = allocator(nbytes)
    is_native = isinstance(block, cl.MemoryObjectHolder | cl.SVMPointer)
    if isinstance(block, cl.SVMPointer) and given_queues():
        queue = _default_queue()
    else:
        device = _core.view(block).device
        if device.backend != "opencl":
            return None
        queue = _given_queue(device) or queue_on(device)
        if queue.context.int_ptr != _core.native_opencl_device(device)[0]:
            raise ValueError(
                "the allocator gives memory of another OpenCL context than the queue's"
            )
    size = block.size if is_native else _core.Buffer(block).nbytes
    if size < nbytes:
        raise ValueError(f"the allocator returned {size} bytes when asked for {nbytes}")
    if not is_native:
        # PyOpenCL's arrays cannot call an allocator that returns foreign memory, so this allocator
        # is not passed on to them.
        exported = export(_core.Buffer(block))
        block = _region(exported.base_data, exported.offset, nbytes)
    setattr(block, _QUEUE_AND_ALLOCATOR, (queue, allocator if is_native else None))
    return block


def _link_to_parent(memory: Any, buffer: cl.Buffer) -> cl.Buffer:
    """Makes `buffer`, which lies within `memory`, keep `memory` alive, and returns `buffer`.

    `buffer` also inherits the queue, allocator and events of `memory`.
    """
    vars(buffer).update({k: v for k, v in vars(memory).items() if k.startswith("_devferry_")})
    vars(buffer)["_devferry_parent"] = memory
    return buffer


def _as_buffer(memory: Any) -> Any:
    if not isinstance(memory, cl.SVMPointer):
        return memory
    queue, _ = getattr(memory, _QUEUE_AND_ALLOCATOR)
    return _link_to_parent(memory, memory.as_buffer(queue.context))


def _region(memory: Any, origin: int, nbytes: int) -> Any:
    """Returns `nbytes` of `memory` from `origin` as a sub-buffer, or `memory` if that is all."""
    if origin == 0 and nbytes == memory.size:
        return memory
    memory = _as_buffer(memory)
    root = memory.associated_memobject  # Sub-buffers cannot nest.
    if root is None:
        root = cl.Buffer.from_int_ptr(memory.int_ptr)
    return _link_to_parent(memory, root.get_sub_region(memory.offset + origin, nbytes))


def read_storage(subclass: type[cl.Buffer] | None, form: str, nbytes: int) -> Any:
    allocator = _given_allocator()
    memory = _allocate_with(allocator, nbytes) if allocator and not subclass else None
    if memory is None:
        queue = _default_queue()
        if form == "svm" and "shared" in _core.default_opencl_device().kinds:
            allocator = cl_tools.SVMAllocator(queue.context, queue=queue)
            memory = allocator(nbytes)
        else:
            allocator = None
            memory = cl.Buffer.__new__(subclass or cl.Buffer)
            cl.Buffer.__init__(memory, queue.context, cl.mem_flags.READ_WRITE, nbytes)
        setattr(memory, _QUEUE_AND_ALLOCATOR, (queue, allocator))
    vars(memory)["_devferry_nbytes"] = nbytes
    vars(memory).setdefault(EVENTS, [])
    # PyOpenCL cannot read an array from SVM that is larger than the array.
    return _as_buffer(memory) if form == "block" else memory


def read_bytes(memory: Any, begin: int, end: int, data: object) -> None:
    frame = _core.view(_core.Buffer(data))
    if frame.nbytes != end - begin:
        raise FormatError(
            f"the pickle holds {end - begin} bytes of a PyOpenCL buffer, but its frame has "
            f"{frame.nbytes}; pass the out-of-band buffers whole and in order"
        )
    queue, _ = getattr(memory, _QUEUE_AND_ALLOCATOR)
    _core.copy(_bytes_of(memory, queue)[begin:end], frame)


def read_buffer(memory: Any, pieces: object, origin: int, nbytes: int) -> Any:
    # An allocator may have rounded the size up.
    if origin == 0 and nbytes == vars(memory)["_devferry_nbytes"]:
        return memory
    return _region(memory, origin, nbytes)


def read_array(
    subclass: type[cl_array.Array] | None,
    memory: Any,
    pieces: object,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
) -> cl_array.Array:
    array = cl_array.Array.__new__(subclass or cl_array.Array)
    if memory is None:
        cl_array.Array.__init__(array, _default_queue(), shape, dtype)
        return array
    queue, allocator = getattr(memory, _QUEUE_AND_ALLOCATOR)
    events = getattr(memory, EVENTS)
    cl_array.Array.__init__(
        array, queue, shape, dtype, "C", allocator, memory, offset, strides, events
    )
    _core.view(array)  # Checks the bounds, which PyOpenCL does not.
    return array
