"""`pack` of tensors and JAX arrays."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from distributed.protocol import deserialize, serialize
from torch import nn

import devferry as dv
import stored_pickles
from framework_samples import assert_same_tensor
from support import ROOT, assert_same, host_can_reach, ramp, run_python, stall


def round_trip(obj, **placement):
    return pickle.loads(pickle.dumps(dv.pack(obj))).unpack(**placement)


class Tagged(torch.Tensor):
    pass


def test_a_slice_stores_only_its_elements():
    column = torch.arange(1e6).reshape(1000, 1000)[:, 7]
    packed = dv.pack(column)
    assert packed.nbytes == 4000
    assert len(pickle.dumps(packed)) < 5000
    assert_same_tensor(packed.unpack(), column)


def test_views_share_one_resizable_storage_whatever_the_placement(device):
    matrix = torch.arange(12.0).reshape(3, 4)
    whole, row, turned = round_trip((matrix, matrix[1], matrix.T), device=device)
    row.fill_(-1)
    assert whole[1].tolist() == turned[:, 1].tolist() == [-1] * 4
    assert matrix[1].tolist() == [4, 5, 6, 7]
    assert whole.untyped_storage() is turned.untyped_storage()
    assert whole.untyped_storage().resizable()


def test_a_model_keeps_its_ties_formats_and_gradients():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 2), nn.Conv2d(3, 3, 2))
    model.to(memory_format=torch.channels_last)
    model[2].weight = model[1].weight
    model[0].bias.requires_grad_(False).note = "frozen"
    packed = dv.pack(model)
    loaded = packed.unpack()
    assert packed.nbytes == sum(each.nbytes for each in model.parameters())
    assert loaded[2].weight is loaded[1].weight
    assert loaded[0].bias.note == "frozen"
    for actual, expected in zip(loaded.parameters(), model.parameters(), strict=True):
        assert_same_tensor(actual, expected)
        assert actual.stride() == expected.stride()


def test_subclasses_and_attributes_come_back():
    plain, tagged = torch.ones(3), torch.ones(3).as_subclass(Tagged)
    plain.unit, tagged.partner = "m", plain
    loaded = round_trip(tagged)
    assert (type(loaded), type(loaded.partner), loaded.partner.unit) == (Tagged, torch.Tensor, "m")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_tensors_go_by_their_own_hooks():
    dense = torch.eye(3)
    quantized = torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8)
    sparse, scaled, meta = round_trip((dense.to_sparse_csr(), quantized, dense.to("meta")))
    assert torch.equal(sparse.to_dense(), dense)
    assert torch.equal(scaled.dequantize(), dense)
    assert meta.is_meta


def test_a_type_that_dlpack_widens_keeps_its_own():
    assert round_trip(torch.zeros(3, dtype=torch.uint4)).dtype == torch.uint4


def test_a_complex_view_may_start_behind_a_real_one():
    numbers = torch.arange(8, dtype=torch.float64)
    real, both = round_trip((numbers[1:5], numbers.view(torch.complex128)[1:]))
    both.zero_()
    assert real.tolist() == [1, 0, 0, 0]
    assert both.data_ptr() % 16 == 0


def test_tensors_that_overlap_out_of_step_still_alias():
    memory = bytearray(range(9))
    first, second = (torch.frombuffer(memory, dtype=torch.int32, count=2, offset=n) for n in (0, 1))
    first, second = round_trip((first, second))
    first.zero_()
    assert second.tolist() == [0, 8 << 24]


def test_freed_storage_is_refused():
    whole = torch.ones(100)
    part = whole[10:]
    whole.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        dv.pack([part])


def test_a_snapshot_follows_queued_writes(device, queue):
    tensor = torch.zeros(4, dtype=torch.int32)
    stall(queue)
    dv.to_device(ramp(4), device=device).get(tensor, queue=queue)
    assert round_trip(tensor).tolist() == [0, 1, 2, 3]


def test_a_tensor_and_an_array_alias_where_pytorch_can_reach_it(place):
    tensor = torch.arange(4, dtype=torch.int32)
    tensor, array = round_trip((tensor, dv.view(tensor)[1:]), **place)
    assert array.device == place["device"]
    array.fill(-1)
    assert tensor.tolist() == ([0, -1, -1, -1] if host_can_reach(**place) else [0, 1, 2, 3])


def test_a_jax_array_is_stored_once_and_stays_immutable():
    original = jnp.arange(1024, dtype="int32")
    packed = dv.pack((original, jax.device_put(original), dv.view(original)))
    assert packed.nbytes == original.nbytes
    first, second, array = packed.unpack()
    array.fill(-1)
    assert first.unsafe_buffer_pointer() == second.unsafe_buffer_pointer()
    assert_same(np.asarray(first), ramp(1024))
    assert not first.committed


def test_weak_types_and_random_keys_come_back():
    key = jax.random.key(3)
    weak, loaded = round_trip((jnp.full(3, 1.0), key))
    assert (weak * jnp.ones(3, "bfloat16")).dtype == jnp.bfloat16
    assert jax.random.uniform(loaded) == jax.random.uniform(key)


def test_a_library_is_imported_only_to_unpack_its_own_arrays():
    code = """
        packed = pickle.loads(sys.stdin.buffer.read())
        dv.pack([dv.to_device([1.0])]).unpack()
        print("torch" in sys.modules, packed.unpack().tolist(), "jax" in sys.modules)
    """
    stdin = pickle.dumps(dv.pack(torch.ones(1)))
    assert run_python(code, stdin=stdin) == "False [1.0] False"


STORED = sorted((ROOT / "tests" / "fixtures" / "frameworks").glob("*/*.pickle"))


def test_the_first_version_is_still_stored():
    assert "0.2.0" in {path.parent.name for path in STORED}


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_what_was_stored_still_loads(path):
    loaded = stored_pickles.read(path).unpack()
    matrix = torch.arange(6.0).reshape(2, 3)
    assert_same_tensor(loaded["parameter"], nn.Parameter(matrix))
    assert loaded["lazy"].tolist() == [-2]
    assert (loaded["labelled"].dtype, loaded["labelled"].label) == (torch.bfloat16, "first")
    loaded["column"].fill_(-1)
    assert loaded["parameter"][:, 1].tolist() == loaded["array"][:, 1].get().tolist() == [-1, -1]
    assert (loaded["jax"].tolist(), loaded["weak"].weak_type) == ([0, 1, 2], True)


def test_a_mock_of_a_library_is_not_taken_for_it():
    code = """
        from unittest import mock
        sys.modules["torch"] = sys.modules["jax"] = mock.MagicMock()
        print(dv.pack([range(2), dv.to_device([1], device="cpu")]).unpack()[1].get())
    """
    assert run_python(code) == "[1]"


@pytest.mark.parametrize("dtype", [torch.complex32, torch.float4_e2m1fn_x2, torch.bits8], ids=str)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_dtypes_that_numpy_lacks_come_back(dtype):
    raw = torch.arange(64, dtype=torch.uint8)
    rows = raw.view(dtype).reshape(4, -1)[1:3]
    packed = dv.pack(rows)
    back = packed.unpack()
    assert (packed.nbytes, back.dtype, back.shape) == (32, dtype, rows.shape)
    assert back.view(torch.uint8).flatten().tolist() == raw[16:48].tolist()


def test_a_64_bit_jax_array_is_not_narrowed():
    with jax.enable_x64(True):
        packed = dv.pack(jnp.array([2**40 + 1, 3]))
    assert packed.unpack().tolist() == [2**40 + 1, 3]


def test_tensors_travel_in_dasks_frames():
    weights = torch.arange(6.0)
    whole, part = deserialize(*serialize(dv.pack([weights, weights[2:]]), ["dask"])).unpack()
    part.zero_()
    assert whole.tolist() == [0, 1, 0, 0, 0, 0]
