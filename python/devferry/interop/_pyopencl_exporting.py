"""PyOpenCL objects over devferry's devices and memory."""

from __future__ import annotations

import weakref

import pyopencl as cl
import pyopencl.array as cl_array

from devferry import _core, _placement

# The attribute by which a `cl.Buffer` keeps our memory alive. All views of an array share that
# object, and retaining the `cl_mem` would neither reserve a pool's block nor keep SVM allocated.
OWNER = "_devferry_owner"


class _SharedQueue(cl.CommandQueue):
    """Unlike its base, it can be referred to weakly."""


_queues: weakref.WeakValueDictionary[tuple[int, int], _SharedQueue] = weakref.WeakValueDictionary()


def given_queues() -> list[cl.CommandQueue]:
    """The PyOpenCL queues of the enclosing `using` blocks, innermost first."""
    queues = (level.queue for level in _placement.levels.get())
    return [queue for queue in queues if isinstance(queue, cl.CommandQueue)]


def queue_on(device: _core.Device) -> cl.CommandQueue:
    """A queue in `device`'s context: that of `using` if it fits, else one that all arrays share."""
    context, physical = handles = _core.native_opencl_device(device)
    for given in given_queues():
        if (given.context.int_ptr, given.device.int_ptr) == handles:
            return given
    queue = _queues.get(handles)
    if queue is None:
        queue = _SharedQueue(cl.Context.from_int_ptr(context), cl.Device.from_int_ptr(physical))
        _queues[handles] = queue
    return queue


def export(array: object) -> cl_array.Array:
    """A PyOpenCL array over the memory of `array`, which it keeps alive.

    `array` is anything that `view` accepts and that lives on an OpenCL device; other memory raises
    `BufferError`. Pending work on it is finished first.
    """
    source = _core.view(array)
    handle, start = _core.export_opencl_memory(source)
    queue = queue_on(source.device)
    if source.size == 0:
        return cl_array.Array(queue, source.shape, source.dtype)
    memory = cl.Buffer.from_int_ptr(handle)
    setattr(memory, OWNER, source.buffer)
    return cl_array.Array(
        queue,
        source.shape,
        source.dtype,
        data=memory,
        offset=start + source.offset,
        strides=source.strides,
    )
