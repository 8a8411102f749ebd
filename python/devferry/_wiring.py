"""Connects the package's parts, once, when it is imported.

Where a lower module needs something from a higher one, it is handed that here instead of importing
it. That keeps the imports free of circles.
"""

from __future__ import annotations

from types import ModuleType

from devferry import (
    _assignment,
    _checkpoints,
    _core,
    _dtypes,
    _errors,
    _jit,
    _kernel,
    _native_functions,
    _packing,
    _sharing,
    _stored_arrays,
    _stored_kernels,
    _trees,
    lang,
)
from devferry.interop import _dask_hooks, _readers, _torch_pipes


def connect(package: ModuleType) -> None:
    _core.connect(
        errors=_errors,
        describe_simple_dtype=_dtypes.describe,
        simple_dtype_named=_dtypes.named,
        casts_quietly=_assignment.casts_quietly,
        kernel_type=_kernel.Storable,
        write_kernel=_stored_kernels.to_bytes,
        read_kernel=_checkpoints.read_code,
        stand_in=_trees.stand_in,
    )
    _jit.set_default_names(lang)
    _stored_arrays.install_hooks()
    _stored_kernels.install_hooks()
    _packing.install_hooks()
    _sharing.install_hooks()
    _readers.install()
    _native_functions.install_hooks(package)
    _dask_hooks.install()
    _torch_pipes.install()
