"""Dask distributed. Arrays travel and spill without this module; it adds the choice of devices."""

from devferry.interop._dask_plugin import DevicePlugin

__all__ = ["DevicePlugin"]

# The name that a scheduler's stored plugin records.
DevicePlugin.__module__ = __name__
