"""Move accelerator buffers and strided arrays between host, devices and processes."""

from devferry import _pickling
from devferry._core import (
    Array,
    Buffer,
    Device,
    Event,
    Pool,
    Queue,
    copy,
    copy_host_to_ptr,
    copy_ptr_to_host,
    devices,
    empty,
    explain,
    from_dlpack,
    set_default,
    to_device,
    view,
    zeros,
)
from devferry._errors import (
    CompileError,
    DeviceError,
    Error,
    FormatError,
    OutOfMemoryError,
    PlacementWarning,
)
from devferry._placement import using

__all__ = [
    "Array",
    "Buffer",
    "CompileError",
    "Device",
    "DeviceError",
    "Error",
    "Event",
    "FormatError",
    "OutOfMemoryError",
    "PlacementWarning",
    "Pool",
    "Queue",
    "copy",
    "copy_host_to_ptr",
    "copy_ptr_to_host",
    "devices",
    "empty",
    "explain",
    "from_dlpack",
    "set_default",
    "to_device",
    "using",
    "view",
    "zeros",
]

_pickling.install_hooks()
