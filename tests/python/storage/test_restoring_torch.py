"""PyTorch's modules, optimizers and state dicts. Its own save and load are the oracle."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao.quantization import (
    FakeQuantize,
    MinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
)
from transformers import GPT2Config, GPT2LMHeadModel

import devferry as dv
from checkpoint_files import entry, join
from devferry._command import main
from support import NESTED, ramp

LAST = torch.channels_last


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def network(memory_format=LAST):
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 4, 1),
        nn.Conv2d(4, 4, 2, groups=4),
    ]
    return nn.Sequential(*layers).to(memory_format=memory_format)


def train(model, optimizer, scheduler=None):
    for step in range(3):
        optimizer.zero_grad()
        x = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(step))
        model(x).square().mean().backward()
        optimizer.step()
        scheduler and scheduler.step()


OPTIMIZERS = {
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True, amsgrad=True),
    "fused SGD": lambda parameters: torch.optim.SGD(parameters, momentum=0.9, fused=True),
    "tensor lr": lambda parameters: torch.optim.Adam(parameters, lr=torch.tensor(0.01)),
    **{name: getattr(torch.optim, name) for name in ("Adafactor", "Adagrad", "ASGD", "NAdam")},
}


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_continues_bit_for_bit(name, has_stepped, path):
    def build():
        model = network()
        optimizer = OPTIMIZERS[name](model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])

    first, second = build(), build()
    train(*first)
    if has_stepped:
        train(*second)
        train(*second)
    dv.save(path, first)
    dv.load_into(path, second)
    train(*first)
    train(*second)
    assert_equal(second[0].state_dict(), first[0].state_dict())
    moments = [optimizer.state_dict()["state"] for _, optimizer, _ in (second, first)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert repr(second[2].state_dict()) == repr(first[2].state_dict())


@pytest.mark.parametrize(
    "is_resaved", [False, True], ids=["another format", "no orders in the file"]
)
def test_moments_get_the_strides_of_their_parameters(is_resaved, path):
    old = network(LAST if is_resaved else torch.contiguous_format)
    optimizer = torch.optim.AdamW(old.parameters(), fused=True)
    train(old, optimizer)
    dv.save(path, optimizer)
    if is_resaved:
        dv.save(path, dv.load(path))
    model = network()
    state = dv.load_into(path, torch.optim.AdamW(model.parameters(), fused=True)).state
    for parameter, original in zip(model.parameters(), old.parameters(), strict=True):
        assert state[parameter]["exp_avg"].stride() == parameter.stride()
        assert torch.equal(state[parameter]["exp_avg"], optimizer.state[original]["exp_avg"])


def test_another_models_optimizer_is_refused(path):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    train(model, optimizer)
    dv.save(path, optimizer)
    with pytest.raises(
        ValueError, match=r"groups of \[8\] parameters in the checkpoint, but \[2\]"
    ):
        dv.load_into(path, torch.optim.AdamW(model[0].parameters()))
    model[0] = nn.Conv2d(3, 4, 5)
    with pytest.raises(ValueError, match=r"'state\.0\.exp_avg' has shape \(4, 3, 3, 3\)"):
        dv.load_into(path, torch.optim.AdamW(model.parameters()))


def test_a_state_dict_is_as_torch_load_gives_it(path):
    model = network()
    base = torch.arange(12.0).reshape(3, 4)
    state = model.state_dict()
    state |= {"base": base, "view": base.T[1:], "half": base.bfloat16(), "empty": torch.zeros(0, 3)}
    dv.save(path, state)
    torch.save(state, file := io.BytesIO())
    expected = torch.load(io.BytesIO(file.getvalue()))
    loaded = dv.load(path, framework="torch")
    assert_equal(loaded, expected)
    assert (type(loaded), loaded._metadata) == (type(expected), expected._metadata)
    assert loaded["view"].untyped_storage() is loaded["base"].untyped_storage()
    assert all(tensor.untyped_storage().resizable() for tensor in loaded.values())
    assert dv.load(path, framework="torch", dtype=torch.float16)["0.weight"].is_contiguous(
        memory_format=LAST
    )


def test_numpy_arrays_that_no_tensor_could_view(path):
    array = ramp(6, dtype="f4")
    tree = [array, array[::-1], array.view("u1")[1:9].view("i4"), array.view(">f4")]
    dv.save(path, tree)
    for mmap in (False, True):
        loaded = dv.load(path, framework="torch", mmap=mmap)
        assert [tensor.tolist() for tensor in loaded] == [one.tolist() for one in tree]
    dv.save(path, {"records": np.zeros(2, NESTED)})
    with pytest.raises(TypeError, match="PyTorch has no dtype for 'records'"):
        dv.load(path, framework="torch")


def test_mapped_tensors_can_be_written_without_changing_the_file(path):
    state = network().state_dict()
    dv.save(path, state)
    for _ in range(2):
        loaded = dv.load(path, framework="torch", mmap=True)
        assert_equal(loaded, state)
        loaded["0.bias"].add_(1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_observers_keep_their_settings_and_resize_their_buffers(path):
    def build(eps):
        per_channel = FakeQuantize(
            MovingAveragePerChannelMinMaxObserver, qscheme=torch.per_channel_affine
        )
        return nn.Sequential(MinMaxObserver(eps=eps), per_channel)

    saved = build(2**-12)
    saved(torch.randn(3, 5))
    dv.save(path, {"model": saved})
    by_hand = build(2**-20)
    by_hand.load_state_dict(dv.load(path, framework="torch")["model"])
    for model in (by_hand, dv.load_into(path, {"model": build(2**-20)})["model"]):
        assert_equal(model.state_dict(), saved.state_dict())

    safetensors.torch.save_file(saved.state_dict(), path)
    assert dv.load_into(path, build(2**-20))[0].eps == 2**-12


def test_a_lazy_module_with_its_optimizer(path):
    saved = nn.Conv2d(3, 2, 1)
    optimizer = torch.optim.Adam(saved.parameters())
    train(saved, optimizer)
    dv.save(path, [saved, optimizer])
    lazy = nn.LazyConv2d(2, 1)
    _, loaded = dv.load_into(path, [lazy, torch.optim.Adam(lazy.parameters())])
    assert_equal(lazy.state_dict(), saved.state_dict())
    assert_equal(loaded.state_dict()["state"], optimizer.state_dict()["state"])
    empty = nn.Conv2d(3, 2, 1, device="meta")
    _, state = dv.load(path, like=[empty, torch.optim.Adam(empty.parameters())])
    assert_equal(state["state"], optimizer.state_dict()["state"])


def test_extra_state(path):
    class Extra(nn.Module):
        extra = None

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    saved, by_hand = Extra(), Extra()
    saved.extra = {"scales": [torch.ones(2)], "as": torch.float16, "raw": b"ab"}
    dv.save(path, saved)
    by_hand.load_state_dict(dv.load(path, framework="torch", device=torch.device("cpu")))
    assert repr(dv.load_into(path, Extra()).extra) == repr(by_hand.extra) == repr(saved.extra)


def test_schedulers_with_counters_and_tensors(path):
    def build():
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=torch.tensor(0.1))
        kinds = torch.optim.lr_scheduler
        parts = [kinds.LinearLR(optimizer), kinds.MultiStepLR(optimizer, [1, 3])]
        return kinds.SequentialLR(optimizer, parts, [3])

    saved = build()
    for _ in range(4):
        saved.optimizer.step()
        saved.step()
    dv.save(path, saved)
    for state in (dv.load_into(path, build()).state_dict(), dv.load(path, framework="torch")):
        assert repr(state) == repr(saved.state_dict())


def test_a_module_is_checked_before_it_is_written(path):
    dv.save(path, network())
    model = nn.Sequential(*network()[:2], nn.Conv2d(4, 5, 1, bias=False))
    model.add_module("new", nn.PReLU())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError) as caught:
        dv.load_into(path, model)
    named = {line.split("'")[1] for line in str(caught.value).splitlines()[1:]}
    assert named == {"2.weight", "2.bias", "3.weight", "3.bias", "new.weight"}
    assert_equal(model.state_dict(), before)
    del model[2]
    dv.load_into(path, model, strict=False, select=["0", "1"])
    assert not torch.equal(model[0].weight, before["0.weight"])


@pytest.mark.parametrize(
    "load",
    [
        lambda path: dv.load(path, framework="torch"),
        lambda path: dv.load(path, like={"w": torch.empty(3), "holder": nn.PReLU()}),
        lambda path: dv.load_into(path, {"w": None, "holder": nn.PReLU()}),
    ],
    ids=["framework", "like", "load_into"],
)
def test_results_are_freed_without_the_garbage_collector(load, path):
    dv.save(path, {"w": torch.ones(3), "holder": nn.PReLU()})
    gc.disable()
    try:
        reference = weakref.ref(load(path)["w"])
        assert reference() is None
    finally:
        gc.enable()


def test_autograd_notices_the_write(path):
    weight = nn.Parameter(torch.ones(3))
    dv.save(path, [torch.zeros(3)])
    loss = weight.square().sum()
    dv.load_into(path, [weight])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_four_bit_tensors(path):
    path.write_bytes(join({"q": entry("F4", [2, 4], 0, 4)}, b"\1\2\3\4"))
    target = dv.load_into(path, {"q": torch.empty(2, 2, dtype=torch.float4_e2m1fn_x2)})
    assert target["q"].view(torch.uint8).tolist() == [[1, 2], [3, 4]]


def language_model():
    config = GPT2Config(
        vocab_size=50, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return GPT2LMHeadModel(config)


def test_a_template_on_the_meta_device(path):
    model = language_model()
    model.save_pretrained(path.parent)
    with torch.device("meta"):
        empty = language_model().to(torch.bfloat16)
    state = dv.load(path.parent, like=empty.state_dict(keep_vars=True))
    assert state["lm_head.weight"] is state["transformer.wte.weight"]
    assert isinstance(state["lm_head.weight"], nn.Parameter)
    empty.load_state_dict(state, assign=True)
    assert_equal(empty.state_dict(), model.bfloat16().state_dict())


@pytest.mark.parametrize("way", ["shards", "export", "exported shards"])
def test_from_pretrained_opens_the_folder(way, path, tmp_path):
    model, folder = language_model(), tmp_path / "model"
    model.config.save_pretrained(folder)
    if way == "shards":
        dv.save(folder, model, max_shard_size="10KB")
    else:
        dv.save(path, {"model": model, "step": 7})
        size = ["--max-shard-size", "10KB"] if way == "exported shards" else []
        assert main(["export", str(path), str(folder), "--select", "model", *size]) == 0
    assert (len(list(folder.glob("*.safetensors"))) > 1) == (way != "export")
    opened, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert opened.lm_head.weight is opened.transformer.wte.weight
    for other in (opened, dv.load_into(folder, language_model())):
        assert_equal(other.state_dict(), model.state_dict())
