"""PyOpenCL objects over devferry's devices and memory."""

from __future__ import annotations

import os
import weakref

import pyopencl as cl
import pyopencl.array as cl_array

from devferry import _core, _placement

# The attribute by which a `cl.Buffer` keeps our memory alive. All views of an array share that
# object, and retaining the `cl_mem` would neither reserve a pool's block nor keep SVM allocated.
OWNER = "_devferry_owner"

# The attribute with the list of events that all arrays over one allocation share.
EVENTS = "_devferry_events"


class _Lease:
    """Keeps a buffer until PyOpenCL's work on it has ended, since it may be reused at once."""

    def __init__(self, buffer: _core.Buffer, queue: cl.CommandQueue) -> None:
        self.events: list[cl.Event] = []
        self._buffer = buffer
        self._queue = queue
        self._process = os.getpid()

    def __del__(self) -> None:
        if os.getpid() != self._process:
            return
        self._queue.finish()
        for event in self.events:
            event.wait()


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
    `BufferError`. Pending work on it is finished first. Dropping the last view of the result
    waits for PyOpenCL's work on it.
    """
    source = _core.view(array)
    handle, start = _core.export_opencl_memory(source)
    queue = queue_on(source.device)
    if source.size == 0:
        return cl_array.Array(queue, source.shape, source.dtype)
    memory = cl.Buffer.from_int_ptr(handle)
    lease = _Lease(source.buffer, queue)
    vars(memory).update({OWNER: lease, EVENTS: lease.events})
    return cl_array.Array(
        queue,
        source.shape,
        source.dtype,
        data=memory,
        offset=start + source.offset,
        strides=source.strides,
        events=lease.events,
    )
