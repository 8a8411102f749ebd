"""Exchange with PyTorch, which is too large to be a requirement of the tests."""

import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from support import VIEWS, assert_same, ramp

torch = pytest.importorskip("torch")


def test_tensor_is_viewed_in_place():
    tensor = torch.arange(12, dtype=torch.int32).reshape(3, 4)
    array = dv.view(tensor.T[1:])
    assert_same(array, ramp(3, 4).T[1:])
    array[0] = -1
    assert tensor[:, 1].tolist() == [-1, -1, -1]


@pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)
def test_torch_takes_any_view(take):
    array, expected = take(dv.view(ramp(4, 5, 6))), take(ramp(4, 5, 6))
    assert_same(torch.from_dlpack(array).numpy(), expected)


def test_tensors_are_operands_of_copy(device):
    array, out = dv.empty((3, 2), "f4", device=device), torch.zeros(2, 3)
    dv.copy(array, torch.arange(6.0).reshape(2, 3).T)
    dv.copy(out.T, array)
    assert_same(out.numpy(), ramp(2, 3, dtype="f4"))


def test_bfloat16_keeps_its_dtype_and_address():
    tensor = torch.tensor([1.0, -2.0], dtype=torch.bfloat16)
    array = dv.from_dlpack(tensor)
    back = torch.from_dlpack(array)
    assert_same(array, np.array([1.0, -2.0], ml_dtypes.bfloat16))
    assert (back.dtype, back.data_ptr()) == (torch.bfloat16, tensor.data_ptr())
