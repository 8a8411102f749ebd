"""Exposes devferry's devices and memory as PyOpenCL objects."""

from __future__ import annotations

import os
import weakref

import pyopencl as cl
import pyopencl.array as cl_array

from devferry import _core, _placement

# The attribute through which a `cl.Buffer` keeps devferry's memory alive. It is set on the buffer
# because all views of an array share that object. Retaining the `cl_mem` is not enough: that would
# neither stop a pool from reusing the block nor keep SVM allocated.
OWNER = "_devferry_owner"

# The attribute that holds the event list shared by all arrays over one allocation.
EVENTS = "_devferry_events"


class _Lease:
    """Keeps a buffer alive until PyOpenCL's work on it ends. Freed memory may be reused at once."""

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
    """A `cl.CommandQueue` that supports weak references, which the base class does not."""


_queues: weakref.WeakValueDictionary[tuple[int, int], _SharedQueue] = weakref.WeakValueDictionary()


def given_queues() -> list[cl.CommandQueue]:
    """The PyOpenCL queues of the enclosing `using` blocks, innermost first."""
    queues = (level.queue for level in _placement.levels.get())
    return [queue for queue in queues if isinstance(queue, cl.CommandQueue)]


def queue_on(device: _core.Device) -> cl.CommandQueue:
    """Returns a queue for `device`, in that device's context.

    A matching queue from an enclosing `using` block is preferred. Otherwise all arrays on the
    device share one queue.
    """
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
    """Return a PyOpenCL array that shares the memory of `array` and keeps that memory alive.

    `array` is anything that `view` accepts and that lives on an OpenCL device. Other memory raises
    `BufferError`. Pending work on `array` is finished first. Dropping the last view of the result
    blocks until PyOpenCL's work on it has finished.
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
