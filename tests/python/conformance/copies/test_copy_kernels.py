"""Copies within a device that are large enough for the tuned kernels."""

import numpy as np
import pytest

import devferry as dv
from kernel_layouts import LAYOUTS, copy_layout
from support import is_discrete, noise


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_kind_of_kernel(device, name):
    explanation = copy_layout(name, device)
    if device.backend in ("cuda", "sycl") or is_discrete(device):
        assert LAYOUTS[name][-1] in explanation


def test_more_axes_than_a_kernel_takes(device):
    """Broadcasting prevents the axes from merging, and keeps the source small."""
    host = noise((2, 1) * 12 + (2,))
    dst = dv.empty((2,) * 25, "u1", device=device)
    dv.copy(dst, dv.to_device(host, device=device))
    assert np.array_equal(dst.get().reshape(-1), np.broadcast_to(host, dst.shape).reshape(-1))
