"""JAX's arrays as the results of loading.

They are immutable, so each is read into host memory first. JAX then takes that memory as it is, or
copies it to a device.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from devferry import _core
from devferry._core import Buffer, Device
from devferry._restoring.library import Blank, Library
from devferry._shards import Dims
from devferry._trees import is_jax_key
from devferry.interop import _packed_jax

_KEY = "jax key "


def _host_array(shape: Dims, dtype: np.dtype[Any]) -> _core.Array:
    memory = _packed_jax.allocate(int(np.prod(shape)) * dtype.itemsize, 0, "cpu")
    return _core.Array(shape, dtype, buffer=memory)


def _concrete(sharding: Any) -> Any:
    """`eval_shape` gives shardings over an abstract mesh, which stands for the current one."""
    mesh = getattr(sharding, "mesh", None)
    if not isinstance(mesh, jax.sharding.AbstractMesh):
        return sharding
    if mesh.empty:
        return None
    if (current := jax.sharding.get_mesh()).abstract_mesh != mesh:
        raise ValueError("its sharding names no devices; load it under its jax.set_mesh")
    return sharding.update(mesh=current)


class _Jax(Library):
    name = "JAX"
    arrangement = _core.Arrangement.CONTIGUOUS

    def has_dtype(self, dtype: np.dtype[Any]) -> bool:
        return dtype.name not in ("float128", "complex256") and (
            dtype.kind == "b" or (dtype.kind != "m" and jax.numpy.issubdtype(dtype, np.number))
        )

    def choose_device(self, wanted: Device | None, saved: str | None) -> Any:
        """None leaves an array uncommitted, on JAX's default device."""
        if wanted is None:
            return None
        try:
            return jax.local_devices(backend=wanted.backend)[
                int(str(wanted).partition(":")[2] or 0)
            ]
        except (RuntimeError, IndexError):
            raise ValueError(f"JAX has no device {wanted}") from None

    def allocate(self, nbytes: int, device: Any) -> Buffer:
        return _packed_jax.allocate(nbytes, 0, "cpu")

    def adopt(self, mapped: Buffer) -> Buffer:
        return mapped

    def view(
        self, memory: Any, device: Any, dtype: Any, shape: Dims, strides: Dims, offset: int
    ) -> jax.Array:
        leaf = _core.restore_array(None, memory, dtype, shape, strides, offset)
        return _packed_jax.read(leaf, False, device)

    def convert(self, array: Any, origin: str) -> Any:
        if origin.startswith(_KEY):
            return jax.random.wrap_key_data(array, impl=origin.removeprefix(_KEY))
        return _packed_jax.weakened(array) if origin == "jax weak" else array

    def blank(self, template: Any, origin: str, device: Device | None) -> Blank:
        place = self.choose_device(device, None)
        if place is None and getattr(template, "committed", True):
            place = _concrete(template.sharding)
        if is_jax_key(template):
            return self._blank_keys(template, origin, place)
        shape, dtype = tuple(template.shape), np.dtype(template.dtype)
        # A fresh state often has weak types that the first step makes strong.
        is_weak = template.weak_type and origin != "jax"
        if not isinstance(place, jax.sharding.Sharding) or len(place.device_set) == 1:
            host = _host_array(shape, dtype)
            return Blank([(host, None)], lambda: _packed_jax.read(host, is_weak, place))

        # Each box is read once, however many devices have it.
        boxes = {
            owner: tuple(
                part.indices(extent)[:2] for part, extent in zip(index or (), shape, strict=True)
            )
            for owner, index in place.addressable_devices_indices_map(shape).items()
        }
        hosts = {
            box: _host_array(tuple(stop - start for start, stop in box), dtype)
            for box in dict.fromkeys(boxes.values())
        }

        def finish() -> jax.Array:
            parts = [
                jax.device_put(
                    _packed_jax.read(hosts[box], False, owner),
                    jax.sharding.SingleDeviceSharding(owner, memory_kind=place.memory_kind),
                )
                for owner, box in boxes.items()
            ]
            array = jax.make_array_from_single_device_arrays(shape, place, parts, dtype=dtype)
            return _packed_jax.weakened(array) if is_weak else array

        windows = [(host, (shape, tuple(start for start, _ in box))) for box, host in hosts.items()]
        return Blank(windows, finish)

    def _blank_keys(self, template: Any, origin: str, place: Any) -> Blank:
        impl = template.dtype._impl
        if origin.startswith(_KEY) and origin != _KEY + impl.name:
            theirs = origin.removeprefix(_KEY)
            raise TypeError(f"its keys are for {theirs}, but the target's for {impl.name}")
        host = _host_array((*template.shape, *impl.key_shape), np.dtype(np.uint32))

        def finish() -> Any:
            keys = jax.random.wrap_key_data(_packed_jax.read(host, False), impl=impl)
            return keys if place is None else jax.device_put(keys, place)

        return Blank([(host, None)], finish)


LIBRARY = _Jax()
