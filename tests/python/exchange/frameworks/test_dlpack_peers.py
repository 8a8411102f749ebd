"""DLPack with NumPy, JAX and PyTorch: both sides use the same memory."""

import gc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import devferry as dv
from support import DlpackOnly, assert_same, host_can_reach, ramp

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class NumPy:
    take = staticmethod(np.from_dlpack)
    make = staticmethod(np.copy)

    def address(self, array):
        return array.ctypes.data

    def read(self, array):
        return array.copy()

    def negate(self, array):
        array *= -1


class Jax:
    """Its arrays are immutable, so it has no `negate`."""

    take = staticmethod(jnp.from_dlpack)

    def make(self, host):
        return jax.device_put(host.copy(), jax.devices("cpu")[0])

    def address(self, array):
        return array.unsafe_buffer_pointer()

    def read(self, array):
        return np.array(array.block_until_ready())


class PyTorch:
    take = staticmethod(torch.from_dlpack)

    def make(self, host):
        return torch.tensor(host.astype("f4"), dtype=getattr(torch, host.dtype.name))

    def address(self, tensor):
        return tensor.data_ptr()

    def read(self, tensor):
        return tensor.float().numpy().astype(str(tensor.dtype).removeprefix("torch."))

    def negate(self, tensor):
        tensor.neg_()


# NumPy's DLPack has no bfloat16.
CASES = [(NumPy, "float32"), *((peer, t) for peer in (Jax, PyTorch) for t in ("float32", BFLOAT16))]
each_case = pytest.mark.parametrize(
    ("library", "dtype"), CASES, ids=[f"{peer.__name__}-{dtype}" for peer, dtype in CASES]
)


@each_case
def test_a_peer_uses_our_memory(library, dtype, place):
    peer, host = library(), ramp(4, 8, dtype=dtype)
    pool = dv.Pool(place["device"], kind=place["kind"])
    ours = dv.to_device(host, allocator=pool)
    if not host_can_reach(**place):
        with pytest.raises(Exception, match=r"(?i)device|describe|__dlpack__|xpu"):
            peer.take(ours)
        del ours
        assert pool.active_bytes == 0
        return
    theirs = peer.take(ours)
    assert peer.address(theirs) == ours.buffer.ptr
    assert_same(peer.read(theirs), host)
    ours.set(-host)
    assert_same(peer.read(theirs), -host)
    if hasattr(peer, "negate"):
        peer.negate(theirs)
    else:
        ours.set(host)
    assert_same(ours, host)
    del ours
    gc.collect()
    dv.zeros(host.shape, dtype, allocator=pool)
    assert_same(peer.read(theirs), host)


@each_case
@pytest.mark.parametrize("importer", [dv.view, dv.from_dlpack, lambda x: dv.view(DlpackOnly(x))])
def test_we_use_a_peers_memory(library, dtype, importer):
    peer, host = library(), ramp(4, 8, dtype=dtype)
    theirs = peer.make(host)
    ours = importer(theirs)
    assert ours.buffer.ptr == peer.address(theirs)
    assert_same(ours, host)
    if hasattr(peer, "negate"):
        peer.negate(theirs)
        assert_same(ours, -host)
        ours.set(host)
        assert_same(peer.read(theirs), host)
    del theirs
    gc.collect()
    peer.make(-host)
    assert_same(ours, host)


@each_case
def test_a_peers_array_goes_to_a_device_and_back(library, dtype, device):
    peer, host = library(), ramp(4, 8, dtype=dtype)
    on_device = dv.to_device(peer.make(host), device=device)
    assert_same(peer.read(peer.take(on_device.T.copy(device="cpu"))), host.T)
