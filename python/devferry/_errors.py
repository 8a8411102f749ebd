"""The exceptions. They report the package as their module, which is the name that lasts."""


class Error(Exception):
    """Base of the failures that are not the caller's mistake."""

    __module__ = "devferry"


class DeviceError(Error):
    """A device is missing, or its driver reported a failure."""

    __module__ = "devferry"


class CompileError(Error):
    """Kernel source was refused."""

    __module__ = "devferry"


class FormatError(Error):
    """Stored data is damaged, or of a format that this version cannot read."""

    __module__ = "devferry"


# In the other order `cls.__new__(cls)` fails, which is how Dask rebuilds a worker's exception.
class OutOfMemoryError(MemoryError, Error):
    """An allocation failed, or exceeds what the device or pool allows."""

    __module__ = "devferry"


class PlacementWarning(UserWarning):
    """Loaded data is not where it was saved, because that device or kind is missing."""

    __module__ = "devferry"
