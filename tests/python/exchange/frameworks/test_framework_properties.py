"""Random tensors and JAX arrays, with their own library as the oracle."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import devferry as dv
from framework_samples import assert_same_tensor, saved_and_loaded, to_numpy
from support import assert_same, noise

SHARED = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
    complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""
TORCH_DTYPES = [getattr(torch, name) for name in SHARED.split()]
SIGNED = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32]
JAX_DTYPES = [
    *(name for name in SHARED.split() if not name.endswith(("64", "128"))),
    *("complex64", "int4", "uint4", "float4_e2m1fn", "float8_e3m4", "float8_e4m3b11fnuz"),
]
shapes = st.lists(st.integers(1, 5) | st.sampled_from([0, 2, 3, 4]), max_size=4)


@st.composite
def dense_tensors(draw):
    dtype, shape = draw(st.sampled_from(TORCH_DTYPES)), draw(shapes)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    if dtype.is_complex or dtype in SIGNED:  # Negation has no bit-exact rule for NaN.
        wide = torch.complex128 if dtype.is_complex else torch.float64
        tensor = (100 * torch.randn(shape, dtype=wide, generator=generator)).to(dtype)
    else:
        count, top = (math.prod(shape) + 1) * dtype.itemsize, 2 if dtype is torch.bool else 256
        data = torch.randint(top, (count,), dtype=torch.uint8, generator=generator)
        tensor = data.view(dtype)[1:].view(shape)
    if tensor.ndim == 4 and draw(st.booleans()):
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor


@st.composite
def views_of(draw, tensor, *, writable=False):
    tensor = tensor.permute(draw(st.permutations(range(tensor.ndim))))
    bounds = st.none() | st.integers(-3, 3)
    cuts = st.just(slice(None)) | st.builds(slice, bounds, st.none(), st.integers(1, 3))
    tensor = tensor[tuple(draw(cuts) for _ in tensor.shape)]
    if writable:
        return tensor
    if tensor.ndim and tensor.shape[-1] > 2 and draw(st.booleans()):
        tensor = tensor.unfold(-1, 2, 1)
    if draw(st.booleans()):
        tensor = tensor.expand(2, *tensor.shape)
    if tensor.is_complex():
        lazy = [torch.clone, torch.conj, torch.real, lambda t: t.conj().imag, torch._neg_view]
        return draw(st.sampled_from(lazy))(tensor)
    return torch._neg_view(tensor) if tensor.dtype in SIGNED and draw(st.booleans()) else tensor


@st.composite
def tensors(draw):
    tensor = draw(views_of(draw(dense_tensors())))
    if (tensor.is_floating_point() or tensor.is_complex()) and draw(st.booleans()):
        return torch.nn.Parameter(tensor)
    return tensor


@given(tensors())
def test_a_tensor_is_read_as_pytorch_reads_it(device, tensor):
    expected = to_numpy(tensor)
    assert_same(dv.to_device(tensor, device=device), expected)
    assert_same(saved_and_loaded([tensor], device=device)[0], expected)
    out = torch.empty(tensor.shape, dtype=tensor.dtype)
    dv.copy(out, tensor)
    assert_same(to_numpy(out), expected)


@given(dense_tensors(), st.data())
def test_a_tensor_is_written_as_pytorch_writes_it(device, whole, data):
    part = data.draw(views_of(whole, writable=True))
    twin = torch.empty(0, dtype=whole.dtype).set_(whole.untyped_storage().clone())
    twin_part = twin.as_strided(part.shape, part.stride(), part.storage_offset())
    source = twin.flip(0) if whole.dtype in SIGNED else torch.zeros_like(twin)
    source = source[: part.numel()].view(part.shape)
    twin_part.copy_(source)
    if part.is_floating_point() and data.draw(st.booleans()):
        part = torch.nn.Parameter(part)
    direct = data.draw(st.booleans())
    dv.copy(part, source if direct else dv.to_device(source, device=device))
    assert whole.untyped_storage().tolist() == twin.untyped_storage().tolist()


@given(dense_tensors(), st.data())
def test_packed_tensors_come_back_equal_and_aliased(whole, data):
    parts = [whole, *(data.draw(views_of(whole)) for _ in range(2))]
    loaded = pickle.loads(pickle.dumps(dv.pack(parts))).unpack()
    for _ in range(2):
        for actual, expected in zip(loaded, parts, strict=True):
            assert_same_tensor(actual, expected)
        for each in (loaded[0], whole):
            each.copy_(torch.zeros_like(each))


@st.composite
def jax_arrays(draw):
    dtype, shape = jnp.dtype(draw(st.sampled_from(JAX_DTYPES))), draw(shapes)
    host = (noise(shape, seed=draw(st.integers(0, 99))) % 7).astype("f4").astype(dtype)
    return jax.device_put(host, jax.devices("cpu")[0]), host


@given(jax_arrays())
def test_a_jax_array_is_read_as_jax_reads_it(device, drawn):
    array, host = drawn
    assert_same(np.asarray(array), host)
    assert_same(dv.to_device(array, device=device), host)
    assert_same(saved_and_loaded([array], device=device)[0], host)
    unpacked = pickle.loads(pickle.dumps(dv.pack(array))).unpack(device=device)
    assert isinstance(unpacked, jax.Array)
    assert_same(np.asarray(unpacked), host)
