"""PyTorch tensors passed to every call that accepts them, with PyTorch as the oracle."""

import gc
import pickle
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.dlpack import ReadOnlyTensorWrapper

import devferry as dv
from framework_samples import READERS, WRITERS, assert_same_tensor, to_numpy
from support import VIEWS, DlpackOnly, assert_same, is_freed, ramp, stall

each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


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


class Tagged(torch.Tensor):
    """A subclass with data of its own."""


class Wrapper(torch.Tensor):
    """A subclass that holds another tensor in place of storage, as `DTensor` does."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, (1,), storage_offset=3)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return cls(function(args[0].inner, *args[1:], **kwargs or {}))


def lazily_negated():
    return torch._neg_view(-torch.arange(4.0))


def for_inference():
    with torch.inference_mode():
        return torch.arange(4.0)


# Each has the values 0, 1, 2, 3.
READABLE = {
    "parameter": lambda: nn.Parameter(torch.arange(4.0)),
    "in a graph": lambda: torch.arange(4.0, requires_grad=True) * 1,
    "lazy sign": lazily_negated,
    "lazy sign in a graph": lambda: torch._neg_view(-torch.arange(4.0, requires_grad=True)),
    "subclass": lambda: torch.arange(4.0).as_subclass(Tagged),
    "lazy subclass": lambda: lazily_negated().as_subclass(Tagged),
    "read-only": lambda: ReadOnlyTensorWrapper(torch.arange(4.0)),
    "read-only parameter": lambda: ReadOnlyTensorWrapper(nn.Parameter(torch.arange(4.0))),
    "lazy and read-only": lambda: ReadOnlyTensorWrapper(lazily_negated()),
    "copy on write": lambda: torch.arange(4.0)._lazy_clone(),
    "inference": for_inference,
}


@each_reader
@pytest.mark.parametrize("make", READABLE.values(), ids=READABLE)
def test_reading_gives_the_values_and_leaves_the_tensor_as_it_was(read, make, device):
    tensor = make()
    with torch._C.DisableTorchFunctionSubclass():
        version = None if tensor.is_inference() else tensor._version
    assert_same(read(tensor, device), ramp(4, dtype="f4"))
    with torch._C.DisableTorchFunctionSubclass():
        assert version is None or tensor._version == version
        assert tensor.untyped_storage().resizable()


def test_the_imaginary_part_of_a_conjugate_keeps_its_sign(device):
    conjugate = torch.tensor([1 + 2j]).conj()
    assert dv.to_device(conjugate.imag, device=device).get().tolist() == [-2]
    assert dv.to_device(conjugate, device=device).get().tolist() == [1 - 2j]
    assert dv.from_dlpack(conjugate, copy=True).get().tolist() == [1 - 2j]
    out = torch.zeros(1, dtype=conjugate.dtype)
    dv.copy(out, conjugate)
    assert out.tolist() == [1 - 2j]


def test_resolving_a_sign_follows_queued_writes(device, queue):
    tensor = torch.zeros(4)
    stall(queue)
    dv.to_device(ramp(4, dtype="f4"), device=device).get(tensor, queue=queue)
    assert dv.to_device(torch._neg_view(tensor)).get().tolist() == [0, -1, -2, -3]


@pytest.mark.parametrize("tensor", [lazily_negated(), torch.tensor([1j]).conj()], ids=repr)
def test_lazy_bits_cannot_be_shared(tensor):
    for share in (dv.view, dv.Buffer, lambda x: dv.from_dlpack(x, copy=False)):
        with pytest.raises(BufferError, match="resolve_conj"):
            share(tensor)


@each_writer
@pytest.mark.parametrize("name", ["lazy sign", "read-only"])
def test_lazy_and_read_only_tensors_are_no_destinations(write, name, device):
    tensor = READABLE[name]()
    with pytest.raises((BufferError, ValueError), match=r"lazy|read-only"):
        write(tensor, dv.zeros(4, "f4", device=device))
    assert_same(dv.to_device(tensor), ramp(4, dtype="f4"))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_subclass_has_its_say_in_the_export(requires_grad):
    class Locking(torch.Tensor):
        def __dlpack__(self, **options):
            if self.is_locked:
                raise BufferError("locked")
            return super().__dlpack__(**options)

    tensor = torch.arange(4.0, requires_grad=requires_grad).as_subclass(Locking)
    tensor.is_locked = False
    assert_same(dv.view(tensor), ramp(4, dtype="f4"))
    tensor.is_locked = True
    with pytest.raises(BufferError, match="locked"):
        dv.to_device(tensor)


@each_writer
def test_a_tensor_over_a_read_only_mapping_is_no_destination(write, tmp_path):
    np.save(tmp_path / "values.npy", ramp(4, dtype="f4"))
    ones = dv.to_device(np.ones(4, "f4"), device="cpu")
    locked, private = (torch.from_numpy(np.load(tmp_path / "values.npy", mode)) for mode in "rc")
    with pytest.raises(ValueError, match="read-only"):
        write(locked, ones)
    write(private, ones)
    assert (locked.tolist(), private.tolist()) == ([0, 1, 2, 3], [1] * 4)


@pytest.mark.parametrize("index", [[False], True, [1]])
def test_a_mask_or_index_array_of_one_element_is_no_integer(index):
    array = dv.to_device(ramp(3))
    with pytest.raises(IndexError, match="Tensor"):
        array[torch.tensor(index)] = 9
    assert array[torch.tensor(2)].item() == 2


def test_a_dtype_that_numpy_lacks_is_named():
    with pytest.raises(BufferError, match=r"torch\.complex32"):
        dv.to_device(torch.ones(2, dtype=torch.complex32))


def test_a_read_only_wrapper_gives_a_read_only_view():
    tensor = torch.arange(4.0)
    array = dv.view(ReadOnlyTensorWrapper(tensor))
    assert (array.buffer.readonly, array.buffer.ptr) == (True, tensor.data_ptr())


@each_writer
@pytest.mark.parametrize("wrap", [nn.Parameter, lambda t: t.requires_grad_().as_subclass(Tagged)])
def test_autograd_notices_a_write(write, wrap, device):
    weight = wrap(torch.ones(4))
    loss = (weight * weight).sum()
    write(weight, dv.to_device(ramp(4, dtype="f4"), device=device))
    assert weight.tolist() == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


def test_fills_and_copies_between_tensors_raise_the_version():
    tensor = torch.ones(4)
    for write in (
        lambda: dv.copy(tensor, torch.zeros(4)),
        lambda: dv.view(tensor)[1:].fill(2),
        lambda: dv.Buffer(tensor).fill(0),
    ):
        before = tensor._version
        write()
        assert tensor._version > before


def test_a_refused_write_leaves_the_version():
    weight = nn.Parameter(torch.ones(4))
    for source in (torch.ones(5), torch.ones(4, dtype=torch.int32)):
        with pytest.raises((TypeError, ValueError)):
            dv.copy(weight, source)
    assert weight._version == 0


def test_a_write_to_a_lazy_clone_leaves_its_twin():
    tensor = torch.zeros(4)
    twin = tensor._lazy_clone()
    dv.copy(twin, torch.ones(4))
    assert (tensor.tolist(), twin.tolist()) == ([0] * 4, [1] * 4)


def churn():
    """Overwrites freed blocks, so that a dangling view reads wrong values."""
    gc.collect()
    return [torch.full((size,), -1.0) for size in (4, 64, 4096) for _ in range(8)]


@pytest.mark.parametrize(
    "replace",
    [
        lambda layer: layer.half(),
        lambda layer: layer.weight.data.set_(torch.zeros(3)),
        lambda layer: torch.utils.swap_tensors(layer.weight, nn.Parameter(torch.zeros(3))),
        lambda layer: layer.to_empty(device="meta"),
    ],
)
def test_a_view_keeps_the_storage_that_its_tensor_lets_go_of(replace):
    layer = nn.Linear(64, 64)
    expected = to_numpy(layer.weight)
    array = dv.view(layer.weight)
    replace(layer)
    _kept = churn()
    assert_same(array, expected)


def test_queued_work_keeps_the_storage_too(device, queue):
    layer = nn.Linear(64, 64)
    expected = to_numpy(layer.weight)
    stall(queue)
    array = dv.to_device(layer.weight, queue=queue)
    layer.half()
    _kept = churn()
    assert_same(array, expected)


USES = {
    "get": dv.Array.get,
    "fill": lambda a: a.fill(0),
    "copy from": lambda a: dv.copy(np.zeros(a.shape, "f4"), a),
    "copy to": lambda a: dv.copy(a, np.zeros(a.shape, "f4")),
    "slice": lambda a: a[1:].copy(),
    "NumPy": np.asarray,
    "memoryview": memoryview,
    "DLPack": torch.from_dlpack,
    "pickle": pickle.dumps,
    "pack": dv.pack,
    "save": lambda a: READERS["save"](a, "cpu"),
    "kernel": lambda a: READERS["kernel"](a, "cpu"),
    "ufunc": lambda a: READERS["ufunc"](a, "cpu"),
    "address": lambda a: a.buffer.ptr,
    "buffer's bytes": lambda a: a.buffer.tobytes(),
    "buffer's copy": lambda a: a.buffer.copy(),
    "buffer's fill": lambda a: a.buffer.fill(0),
    "buffer's download": lambda a: a.buffer.copy_to_host(),
    "buffer's upload": lambda a: a.buffer.copy_from_host(b"x"),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.resize_(1 << 20),
        lambda x: x.untyped_storage().resize_(0),
        torch.Tensor.share_memory_,
    ],
    ids=["grown", "freed", "shared"],
)
def test_a_view_of_storage_that_has_moved_raises(use, move):
    tensor = torch.arange(4.0)
    whole = dv.view(tensor)
    arrays = [whole, dv.Array(4, "f4", buffer=dv.Buffer(whole))]
    move(tensor)
    for array in arrays:
        with pytest.raises((ValueError, BufferError), match="view the tensor again"):
            use(array)


def test_a_view_survives_a_resize_within_its_storage():
    tensor = torch.arange(4.0)
    array = dv.view(tensor)
    tensor.resize_(2)
    assert_same(array, ramp(4, dtype="f4"))


def outside_storage(nbytes, take=lambda x: x):
    whole = torch.arange(100.0)
    part = take(whole[10:14])
    whole.untyped_storage().resize_(nbytes)
    return part


def fake():
    with FakeTensorMode():
        return torch.ones(8)[4:]


def inside_vmap():
    escaped = []
    torch.vmap(lambda row: escaped.append(row) or row)(torch.ones(3, 4))
    return escaped[0]


# Tensors whose elements cannot be read, each with the error type and a word from its message.
UNREADABLE = {
    "freed": (lambda: outside_storage(0), ValueError, "storage"),
    "shrunk": (lambda: outside_storage(48), ValueError, "storage"),
    "freed and lazy": (lambda: outside_storage(0, torch._neg_view), ValueError, "storage"),
    "freed subclass": (lambda: outside_storage(0).as_subclass(Tagged), ValueError, "storage"),
    "meta": (lambda: torch.ones(8, device="meta")[4:], TypeError, "storage"),
    "fake": (fake, TypeError, "storage"),
    "wrapper": (lambda: Wrapper(torch.ones(4)), TypeError, "storage"),
    "zero": (lambda: torch._efficientzerotensor(8)[4:], TypeError, "storage"),
    "batched": (inside_vmap, TypeError, "storage"),
    "functional": (lambda: torch._to_functional_tensor(torch.ones(4)), TypeError, "storage"),
    "uninitialized": (nn.UninitializedParameter, ValueError, "uninitialized"),
    "coo": (lambda: torch.ones(4).to_sparse(), TypeError, "to_dense"),
    "csr": (lambda: torch.eye(2).to_sparse_csr(), TypeError, "to_dense"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(4)]), TypeError, "unbind"),
    "quantized": (
        lambda: torch.quantize_per_tensor(torch.ones(4), 0.5, 0, torch.qint8),
        TypeError,
        "scale",
    ),
}


@pytest.mark.parametrize(("make", "error", "word"), UNREADABLE.values(), ids=UNREADABLE)
def test_a_tensor_without_elements_is_refused_everywhere(make, error, word, tmp_path):
    tensor, source = make(), dv.zeros(4, "f4", device="cpu")
    for read in READERS.values():
        with pytest.raises(error, match=word):
            read(tensor, "cpu")
    for write in WRITERS.values():
        with pytest.raises(error, match=word):
            write(tensor, source)
    with pytest.raises(error, match=r"'layers\.0\.bad'"):
        dv.save(tmp_path / "state", {"layers": [{"bad": tensor}]})
    assert list(tmp_path.iterdir()) == []


def test_a_bare_export_of_freed_storage_is_refused():
    for producer in (DlpackOnly(outside_storage(0)), outside_storage(0).__dlpack__()):
        with pytest.raises(BufferError, match="not memory"):
            dv.from_dlpack(producer)


def test_a_view_holds_its_tensor_until_it_goes_even_in_a_cycle():
    tensor = torch.ones(4)
    tensor.array = array = dv.view(tensor)
    reference = weakref.ref(tensor)
    del tensor
    assert not is_freed(reference)
    del array
    assert is_freed(reference)


def test_tensors_can_back_an_allocator():
    made = []

    def allocate(nbytes):
        made.append(torch.empty(nbytes, dtype=torch.uint8))
        return made[-1]

    array = dv.to_device(ramp(4), allocator=allocate)
    assert made[0].view(torch.int32).tolist() == array.get().tolist() == [0, 1, 2, 3]


def model_with_everything(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 32), nn.Linear(32, 32)
    ).to(memory_format=torch.channels_last)
    model[4].weight = model[3].weight
    model(torch.randn(2, 3, 4, 4))  # Moves the running statistics.
    return model.eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_models_parameters_are_copied_saved_and_read_back(place, dtype, tmp_path):
    trained, copied, restored = (model_with_everything(seed).to(dtype) for seed in range(3))
    state = trained.state_dict(keep_vars=True)
    on_device = {name: dv.to_device(tensor, **place) for name, tensor in state.items()}
    for name, tensor in copied.state_dict(keep_vars=True).items():
        dv.copy(tensor, on_device[name])
    dv.save(tmp_path / "state", {"own": state, "moved": on_device}, durable=False)
    with dv.open(tmp_path / "state") as file:
        for name, tensor in restored.state_dict(keep_vars=True).items():
            file[f"own.{name}"].read_into(tensor)
            assert_same(file[f"moved.{name}"].read(), to_numpy(state[name]))

    images = torch.randn(2, 3, 4, 4, dtype=dtype)
    for model in (copied, restored):
        assert_same_tensor(model(images), trained(images))
    loaded = dv.load(tmp_path / "state", **place)["own"]
    assert loaded["3.weight"].buffer is loaded["4.weight"].buffer
