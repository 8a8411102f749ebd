"""Hands devferry's memory to PyOpenCL, and makes PyOpenCL's own arrays and buffers picklable."""

from devferry.interop._pyopencl_exporting import export
from devferry.interop._pyopencl_pickling import enable_pickling

__all__ = ["enable_pickling", "export"]
