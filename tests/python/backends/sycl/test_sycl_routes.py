"""A SYCL device that is a CPU leaves its copies to the host's threads."""

import pytest

import devferry as dv
from support import assert_same, ramp


@pytest.mark.parametrize("kind", ["device", "shared", "host"])
def test_the_host_transposes(kind):
    src = dv.to_device(ramp(300, 200), device="sycl:0", kind=kind)
    dst = dv.empty((200, 300), "i4", device="sycl:0", kind=kind)
    assert dv.explain(dst, src.T).startswith("route: host")
    dv.copy(dst, src.T)
    assert_same(dst, ramp(300, 200).T)
