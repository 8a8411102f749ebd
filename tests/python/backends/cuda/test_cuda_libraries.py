"""That each installed peer works at all, and exchange with Numba and RMM. They need a real GPU."""

import pytest

import devferry as dv
from cuda_peers import GPU, require
from support import assert_same, ramp

FIRST_USES = {
    "torch": lambda torch: int(torch.arange(4, device=GPU).sum()) == 6,
    "cupy": lambda cupy: int(cupy.arange(4).sum()) == 6,
    "jax": lambda jax: int(jax.numpy.arange(4, device=jax.devices("cuda")[0]).sum()) == 6,
    "numba.cuda": lambda cuda: cuda.to_device(ramp(4)).copy_to_host().sum() == 6,
    "cuda.bindings.driver": lambda driver: int(driver.cuInit(0)[0]) == 0,
    "rmm": lambda rmm: rmm.DeviceBuffer.to_device(b"abc").tobytes() == b"abc",
}


@pytest.mark.parametrize("name", FIRST_USES)
def test_an_installed_peer_works_without_devferry(name):
    assert FIRST_USES[name](require(name))


def test_numba_arrays_import_and_export():
    numba_cuda = require("numba.cuda")
    stream = numba_cuda.stream()
    assert_same(dv.view(numba_cuda.to_device(ramp(4, 6), stream=stream)).T, ramp(4, 6).T)
    ours = dv.to_device(ramp(4, 6), device=GPU)
    numba_cuda.as_cuda_array(ours).copy_to_device(-ramp(4, 6))
    assert_same(ours, -ramp(4, 6))


def test_rmm_buffers_import_export_and_allocate():
    rmm = require("rmm")
    theirs = rmm.DeviceBuffer.to_device(b"abc")
    assert (dv.Buffer(theirs).ptr, dv.Buffer(theirs).tobytes()) == (theirs.ptr, b"abc")
    theirs.copy_from_device(dv.Buffer.to_device(b"xyz", device=GPU))
    assert theirs.tobytes() == b"xyz"
    assert_same(dv.to_device(ramp(9), allocator=lambda n: rmm.DeviceBuffer(size=n)), ramp(9))
