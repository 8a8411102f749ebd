"""Chooses devices for Dask workers. Arrays can be sent and spilled without this module."""

from devferry.interop._dask_plugin import DevicePlugin

__all__ = ["DevicePlugin"]

# Pickles of the plugin, which the scheduler stores, refer to this public module name.
DevicePlugin.__module__ = __name__
