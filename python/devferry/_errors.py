"""The exceptions. Each sets `__module__` to "devferry", which is its stable, public location.

Those with a built-in base define `__init__`, because `inspect.signature` cannot read that base's.
"""


class Error(Exception):
    """Base class of the errors that are not caused by the caller's mistake."""

    __module__ = "devferry"

    def __init__(self, *args: object) -> None:
        super().__init__(*args)


class DeviceError(Error):
    """A device is missing, or its driver reported a failure."""

    __module__ = "devferry"


class CompileError(Error):
    """A kernel's source could not be compiled."""

    __module__ = "devferry"


class FormatError(Error):
    """Stored data is damaged, or of a format that this version cannot read."""

    __module__ = "devferry"


# `MemoryError` must be the first base. Dask rebuilds a worker's exception with `cls.__new__(cls)`,
# which fails if the bases are in the other order.
class OutOfMemoryError(MemoryError, Error):
    """An allocation failed, or exceeds what the device or pool allows."""

    __module__ = "devferry"

    def __init__(self, *args: object) -> None:
        super().__init__(*args)


class PlacementWarning(UserWarning):
    """Data was loaded into a different place, because its saved device or kind is missing."""

    __module__ = "devferry"

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
