"""Storage for `torch.distributed.checkpoint`, in the format that `save` writes with a group.

dcp.save(state, storage_writer=StorageWriter(folder))
dcp.load(state, storage_reader=StorageReader(folder))
"""

from devferry.interop._dcp_reader import StorageReader
from devferry.interop._dcp_writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]

StorageReader.__module__ = StorageWriter.__module__ = __name__
