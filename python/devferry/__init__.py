"""Move accelerator buffers, strided arrays and kernels between host, devices and processes.

Placement    devices, Device, Queue, Event, Pool, using, set_default
Memory       to_device, empty, zeros, empty_like, zeros_like, view, from_dlpack, Array, Buffer
Copies       copy, explain, plan, Plan, copy_ptr_to_host, copy_host_to_ptr
Kernels      jit, vectorize, Kernel, lang
Storage      pack, save, load, load_into, open; arrays and kernels also pickle
Processes    share, Shared
Long jobs    save_async, Shard, CheckpointManager

A call with no `queue=` argument is complete when it returns. A call with one enqueues its work,
and host results are valid after `queue.synchronize()`. The manual's page on queues lists the few
calls that block even with a queue, such as `load`.
"""

import sys as _sys

from devferry import _wiring, lang
from devferry._checkpoints import load, load_into, open
from devferry._core import (
    Array,
    Buffer,
    Device,
    Event,
    Plan,
    Pool,
    Queue,
    copy,
    copy_host_to_ptr,
    copy_ptr_to_host,
    devices,
    empty,
    empty_like,
    explain,
    from_dlpack,
    plan,
    set_default,
    to_device,
    view,
    zeros,
    zeros_like,
)
from devferry._errors import (
    CompileError,
    DeviceError,
    Error,
    FormatError,
    OutOfMemoryError,
    PlacementWarning,
)
from devferry._jit import jit
from devferry._kernel import Kernel
from devferry._packing import Packed, pack
from devferry._placement import using
from devferry._saving import CheckpointManager, save, save_async
from devferry._shards import Shard
from devferry._sharing import Shared, share
from devferry._vectorize import vectorize

__all__ = [
    "Array",
    "Buffer",
    "CheckpointManager",
    "CompileError",
    "Device",
    "DeviceError",
    "Error",
    "Event",
    "FormatError",
    "Kernel",
    "OutOfMemoryError",
    "Packed",
    "PlacementWarning",
    "Plan",
    "Pool",
    "Queue",
    "Shard",
    "Shared",
    "copy",
    "copy_host_to_ptr",
    "copy_ptr_to_host",
    "devices",
    "empty",
    "empty_like",
    "explain",
    "from_dlpack",
    "jit",
    "lang",
    "load",
    "load_into",
    "open",
    "pack",
    "plan",
    "save",
    "save_async",
    "set_default",
    "share",
    "to_device",
    "using",
    "vectorize",
    "view",
    "zeros",
    "zeros_like",
]

_wiring.connect(_sys.modules[__name__])
