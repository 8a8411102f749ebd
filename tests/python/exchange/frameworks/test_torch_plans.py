"""Plans over PyTorch's tensors, which PyTorch may change between runs."""

import weakref

import numpy as np
import pytest
import torch

import devferry as dv
from support import is_freed, stall


def tensors(count=3):
    return [torch.arange(6.0) + i for i in range(count)], [torch.zeros(6) for _ in range(count)]


def test_a_model_is_copied_to_a_device_and_into_another_type(device):
    model, half = torch.nn.Linear(5, 4), torch.nn.Linear(5, 4, dtype=torch.bfloat16)
    between = [dv.empty(tuple(each.shape), "f4", device=device) for each in model.parameters()]
    up = zip(between, model.parameters(), strict=True)
    down = zip(half.parameters(), between, strict=True)
    plan = dv.plan([*up, *down], casting="unsafe")
    for _ in range(2):
        model.reset_parameters()
        plan.run()
        assert torch.equal(half.weight, model.weight.bfloat16())
        assert torch.equal(half.bias, model.bias.bfloat16())


def test_autograd_learns_of_each_run():
    sources, copies = tensors()
    plan = dv.plan([*zip(copies, sources, strict=True), (np.zeros(6, "f4"), sources[0])])
    weight = torch.ones(6, requires_grad=True)
    loss = (weight * copies[1]).sum()
    plan.run()
    assert [each._version for each in copies + sources] == [1, 1, 1, 0, 0, 0]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    "change",
    [
        "tensor.resize_(1000)",
        "tensor.untyped_storage().resize_(0)",
        "tensor.untyped_storage().resize_(8)",
        "tensor.share_memory_()",
        "clone = torch._lazy_clone(tensor)",
    ],
)
def test_a_storage_that_has_moved_stops_the_run(side, change):
    sources, copies = both = tensors()
    plan = dv.plan(zip(copies, sources, strict=True))
    names = {"tensor": both[side][2], "torch": torch}
    exec(change, names)
    with pytest.raises(ValueError, match=r"pair 2: .*resized, freed or moved"):
        plan.run()
    assert not copies[0].any()


def test_a_lazy_source_is_refused_because_its_values_are_not_in_its_memory():
    source = torch.ones(3, dtype=torch.complex64).conj()
    with pytest.raises(BufferError, match=r"pair 0: .*resolve_conj"):
        dv.plan([(torch.zeros(3, dtype=torch.complex64), source)])


def test_a_plan_in_a_cycle_is_collected_but_not_while_it_has_work(queue):
    source, out = torch.arange(4.0), np.zeros(4, "f4")
    source.plan = dv.plan([(out, source), (source, np.ones(4, "f4"))])
    reference = weakref.ref(source)
    stall(queue)
    source.plan.run(queue=queue)
    del source
    assert not is_freed(reference)
    queue.synchronize()
    assert out.tolist() == [0, 1, 2, 3]
    assert is_freed(reference)
