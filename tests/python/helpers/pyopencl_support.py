"""Helpers for the PyOpenCL tests."""

import contextlib
import threading

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools


def new_queue(index=0, **options):
    """A queue in a context of its own, on the PoCL device that devferry calls `opencl:index`."""
    pocl = next(each for each in cl.get_platforms() if "Portable" in each.name)
    return cl.CommandQueue(cl.Context([pocl.get_devices()[index]]), **options)


def sub_buffers(queue):
    origin = queue.device.mem_base_addr_align // 8

    def allocate(nbytes):
        parent = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, origin + nbytes + 8)
        return parent.get_sub_region(origin, nbytes)

    return allocate


def svm(queue):
    return cl_tools.SVMAllocator(queue.context, queue=queue)


# Each makes an allocator for a queue.
STORAGES = {
    "plain": cl_tools.ImmediateAllocator,
    "pooled": lambda queue: cl_tools.MemoryPool(cl_tools.ImmediateAllocator(queue)),
    "sub-buffer": sub_buffers,
    "svm": svm,
    "pooled-svm": lambda queue: cl_tools.SVMPool(svm(queue)),
}


def upload(queue, host, storage="plain"):
    return cl_array.to_device(queue, host, allocator=STORAGES[storage](queue))


def read_bytes(queue, memory):
    raw = np.empty(memory.size, np.uint8)
    cl.enqueue_copy(queue, raw, memory)
    return raw


def download(array):
    """Reads any view using only PyOpenCL, whose own `get` does not support strides."""
    array.finish()
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    raw = read_bytes(array.queue, array.base_data)
    return np.ndarray(array.shape, array.dtype, raw, array.offset, array.strides)


@contextlib.contextmanager
def held_back(queue):
    """Delays later work on `queue`, so that a missing wait gives wrong values."""
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    opener = threading.Timer(0.05, gate.set_status, [cl.command_execution_status.COMPLETE])
    opener.start()
    try:
        yield
    finally:
        opener.join()
        queue.finish()


def enqueue_copy(dst, src, queue):
    """Enqueues a write to a contiguous array on `queue`, and records it only in `dst.events`."""
    dst.add_event(
        cl.enqueue_copy(queue, dst.base_data, src.base_data, is_blocking=False)
        if isinstance(dst.base_data, cl.SVMPointer)
        else cl.enqueue_copy(queue, dst.base_data, src.base_data, byte_count=dst.nbytes)
    )
