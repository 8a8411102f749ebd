"""What a `Shared` gives back, for each sort of object. The oracle is the object that was shared."""

import copy
import gc
import multiprocessing
import pickle
import signal
import warnings

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import devferry as dv
from other_process import MIB, OtherProcess
from support import DTYPES, VIEWS, assert_same, noise, ramp


class Tagged(dv.Array):
    pass


class TaggedBuffer(dv.Buffer):
    pass


@pytest.fixture(scope="module")
def there():
    with OtherProcess() as process:
        yield process


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype(">i4")], ids=str)
def test_numpy_arrays_keep_their_type_and_share(dtype):
    values = noise((3, 4), dtype)
    handle = dv.share(values)
    first, second = handle.open(), handle.open()
    assert type(first) is np.ndarray
    assert_same(first, values)
    assert np.shares_memory(first, second)
    assert not np.shares_memory(first, values)


@given(st.lists(st.sampled_from(sorted(VIEWS)), min_size=1, max_size=4), st.booleans())
def test_numpy_views_alias_as_they_did(names, in_place):
    expected = ramp(4, 5, 6)
    whole = dv.share(expected).open() if in_place else expected.copy()
    opened = dv.share([VIEWS[name](whole) for name in names]).open()
    for index, name in enumerate(names):
        opened[index] += 1000
        VIEWS[name](expected)[...] += 1000
    for array, name in zip(opened, names, strict=True):
        assert_same(array, VIEWS[name](expected))
    assert_same(whole, expected if in_place else ramp(4, 5, 6))


def test_numpys_subclasses_share_too():
    masked = np.ma.masked_array(ramp(4), [0, 1, 0, 0], fill_value=7)
    records = np.rec.fromarrays([ramp(3), ramp(3, dtype="f8")], names="a,b")
    handle = dv.share([masked, records, np.ma.masked_array(ramp(2))])
    first, second = handle.open(), handle.open()
    assert [type(each) for each in first] == [np.ma.MaskedArray, np.recarray, np.ma.MaskedArray]
    first[0][0], first[0][2], first[1].b[1], first[2][0] = 5, np.ma.masked, 0.5, 9
    first[2][1] = np.ma.masked
    assert second[0].filled().tolist() == [5, 7, 7, 3]
    assert (second[1][1].b, second[2].tolist()) == (0.5, [9, None])


@pytest.mark.parametrize(
    "dtype",
    [
        np.dtype("u1,f8", align=True),
        np.dtype("i4", metadata={"enum": {"red": 0}}),
        np.dtype((np.int32, {"low": ("i2", 0), "high": ("i2", 2)})),
    ],
    ids=["aligned", "metadata", "union"],
)
def test_a_numpy_dtype_keeps_all_that_it_says(dtype):
    opened = dv.share(np.zeros((2, 3), dtype).T).open().dtype
    assert (repr(opened), opened.metadata) == (repr(dtype), dtype.metadata)


def test_a_mapped_file_is_copied_once(tmp_path):
    np.save(tmp_path / "a.npy", ramp(9))
    handle = dv.share(np.load(tmp_path / "a.npy", mmap_mode="r"))
    (tmp_path / "a.npy").unlink()
    assert handle.open().tolist() == list(range(9))
    assert np.shares_memory(handle.open(), handle.open())


def test_everything_else_is_copied_for_each_opening():
    boxed = np.empty(1, object)
    boxed[0] = ramp(2)
    tree = {"list": [1], "objects": boxed, "blob": bytes(MIB), "none": np.empty((0, 3))}
    tree["self"] = tree
    handle = dv.share(tree)
    first, second = handle.open(), handle.open()
    first["list"].append(2)
    first["objects"][0][0] = 5
    assert (second["list"], second["objects"][0][0], second["none"].shape) == ([1], 5, (0, 3))
    assert second["self"] is second
    assert second["blob"] == bytes(MIB)


def test_a_handle_inside_the_object_opens_any_number_of_times():
    inner = dv.share(ramp(3))
    array, outer = inner.open(), dv.share({"inner": inner})
    inner.close()
    for value in (7, 8):
        outer.open()["inner"].open()[0] = value
        assert array[0] == value


def test_what_was_read_only_stays_so_and_still_aliases():
    row = ramp(3)
    opened, wide = dv.share([row, np.broadcast_to(row, (1000, 3))]).open()
    assert (opened.flags.writeable, wide.flags.writeable, wide.strides) == (True, False, (0, 4))
    assert np.shares_memory(opened, wide)


def test_our_subclasses_and_alignment_are_kept():
    buffer = TaggedBuffer(64, device="cpu", alignment=1024)
    buffer.tag = "b"
    array = Tagged(4, "i4", buffer=buffer)
    array.tag = "a"
    _, buffer, array = dv.share([np.ones(3), buffer, array]).open()
    assert (type(buffer), buffer.tag, type(array), array.tag) == (TaggedBuffer, "b", Tagged, "a")
    assert (array.buffer is buffer, buffer.alignment, buffer.ptr % 1024) == (True, 1024, 0)


def test_a_model_keeps_its_ties_and_trains_in_place(there):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).to(torch.bfloat16))
    model.append(torch.nn.Linear(4, 4))
    model[2].weight = model[0].weight
    handle = dv.share(model)
    ours = handle.open()
    assert ours[2].weight is ours[0].weight
    assert all(map(torch.equal, ours.parameters(), model.parameters()))
    there(
        """
        import torch
        model = handle.open()
        sum(p.sum() for p in model.parameters()).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        """,
        handle=handle,
    )
    for trained, before in zip(ours.parameters(), model.parameters(), strict=True):
        assert (type(trained), trained.requires_grad) == (torch.nn.Parameter, True)
        assert torch.equal(trained, before - 1)


@pytest.mark.parametrize("in_place", [True, False])
def test_tensors_alias_each_other_and_numpy(in_place):
    whole = torch.arange(24.0).reshape(4, 6)
    if in_place:
        whole = torch.from_dlpack(dv.to_device(whole, allocator=dv.Pool("cpu", shareable=True)))
    views = [whole[2], whole.T, whole.view(torch.uint8)[:, 1:], whole.numpy(), whole[:0]]
    row, transposed, raw, array, empty = dv.share(views).open()
    row[0] = -1
    assert (transposed[0, 2], array[2, 0], raw[2, 2], empty.shape) == (-1, -1, 0xBF, (0, 6))
    assert row.untyped_storage().data_ptr() == transposed.untyped_storage().data_ptr()
    assert whole[2, 0] == (-1 if in_place else 12)


TENSORS = {
    "scalar": lambda: torch.tensor(3.0, requires_grad=True),
    "mask": lambda: torch.arange(6) > 2,
    "bfloat16": lambda: torch.arange(6).to(torch.bfloat16).reshape(2, 3).T,
    "float8": lambda: torch.arange(6).to(torch.float8_e4m3fn),
    "stepped": lambda: torch.arange(24).reshape(4, 6)[1:, ::2],
    "expanded": lambda: torch.arange(3).expand(4, 3),
    "one channel last": lambda: torch.rand(2, 1, 3, 4).to(memory_format=torch.channels_last),
    "conjugate": lambda: torch.tensor([1 + 2j, 3j]).conj(),
    "empty": lambda: torch.empty(0, 3),
}


@pytest.mark.parametrize("readonly", [False, True])
@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_comes_back_as_from_pack(name, readonly):
    tensor = TENSORS[name]()
    opened, unpacked = dv.share(tensor).open(readonly=readonly), dv.pack(tensor).unpack()
    assert (opened.dtype, opened.tolist()) == (tensor.dtype, tensor.tolist())
    assert (opened.stride(), opened.is_conj()) == (unpacked.stride(), tensor.is_conj())
    assert (opened.requires_grad, opened.is_leaf) == (tensor.requires_grad, True)


def test_a_tensor_that_multiprocessing_sends_stays_shared():
    handle, (near, far) = dv.share(torch.zeros(4)), multiprocessing.Pipe()
    tensor, ordinary = handle.open(), torch.ones(2)
    near.send((tensor[1:3], ordinary))
    part, other = far.recv()
    tensor += 1
    part += 1
    assert handle.open().tolist() == [1, 2, 2, 1]
    assert (ordinary.is_shared(), other.tolist()) == (True, [1, 1])


def test_jax_arrays_come_back_over_the_shared_memory():
    handle = dv.share({"w": jnp.arange(4096.0), "key": jax.random.key(1)})
    first, second = handle.open(), handle.open()
    assert isinstance(first["w"], jax.Array)
    assert first["w"].unsafe_buffer_pointer() == second["w"].unsafe_buffer_pointer()
    doubled = jax.jit(lambda w: w * 2, donate_argnums=0)(first["w"])
    assert (doubled[-1], second["w"][-1]) == (8190, 4095)
    assert jax.random.bits(first["key"]) == jax.random.bits(jax.random.key(1))


def test_readonly_marks_what_can_be_marked():
    handle = dv.share([ramp(3), torch.arange(3)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        array, tensor = handle.open(readonly=True)
    assert (array.flags.writeable, tensor.tolist()) == (False, [0, 1, 2])
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    for unmarked in (tensor, tensor.numpy()):
        with pytest.raises(ValueError, match="read-only"):
            dv.copy(unmarked, torch.ones_like(tensor))


@pytest.mark.parametrize(
    "again", ["", "a = dv.share(a).open()", "a, _ = dv.share([a[:9], handle.open()[9:]]).open()"]
)
def test_readonly_is_enforced_by_the_mapping(again):
    handle = dv.share(np.zeros(4096, "u1"))
    with OtherProcess() as receiver:
        receiver(f"import ctypes; a = handle.open(readonly=True)\n{again}", handle=handle)
        assert receiver("ctypes.CDLL(None).mprotect(ctypes.c_void_p(a.ctypes.data), 1, 3)") == -1
        receiver("import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))")
        with pytest.raises(EOFError):
            receiver("ctypes.memset(a.ctypes.data, 1, 1)")
        assert receiver.process.wait() == -signal.SIGSEGV
    assert not handle.open().any()


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_other_libraries_arrays_of_two_openings_overlap(kind):
    handle = dv.share(kind(ramp(512, 512)))
    writable, readonly = handle.open(), handle.open(readonly=True)
    dv.copy(writable, readonly.T)
    assert_same(np.asarray(writable), ramp(512, 512).T.copy())


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_a_handle_pickles_small(there, pickler, protocol):
    handle = dv.share([bytes(MIB), *(np.full(100, i) for i in range(500))])
    pickled = pickler.dumps(handle, protocol)
    assert len(pickled) < (250 if protocol >= 3 else 700)
    assert there("int(pickle.loads(pickled).open()[-1][0])", pickled=pickled) == 499


def test_an_opencl_buffer_that_comes_back_is_the_same_memory():
    array = dv.to_device(ramp(5000), allocator=dv.Pool("opencl:0", shareable=True))
    twin = dv.from_dlpack(dv.share(array).open().__dlpack__())
    dv.copy(twin[::-1], array)
    assert_same(array, ramp(5000)[::-1])
    assert dv.pack([array, twin]).nbytes == array.nbytes
    dv.share(twin).open()[0] = -1
    assert array[0].item() == -1


def test_a_tree_may_be_larger_than_one_buffer_of_its_device():
    with OtherProcess(POCL_MEMORY_LIMIT="1") as process:
        with pytest.raises(dv.OutOfMemoryError, match=f"at most {256 * MIB}"):
            process("dv.empty(257 * MIB, 'u1', device='opencl:0')")
        last = process("""
            tree = [dv.zeros(130 * MIB, 'u1', device='opencl:0') for _ in range(2)]
            tree[1][-1] = 5
            [array[-1].item() for array in dv.share(tree).open()]
        """)
    assert last == [0, 5]


def test_a_plain_pickle_of_a_shared_array_is_a_snapshot():
    array = dv.share(dv.zeros(3, "i4", device="cpu")).open()
    twins = [pickle.loads(pickle.dumps(array)), dv.pack(array).unpack(), copy.deepcopy(array)]
    array.fill(1)
    assert [twin.get().tolist() for twin in twins] == [[0, 0, 0]] * 3


def test_closing_leaves_arrays_and_other_handles_alone():
    with dv.share(ramp(3)) as handle:
        array, twin = handle.open(), copy.deepcopy(handle)
        assert repr(handle).startswith("<devferry.Shared: 1 array in ")
    handle.close()
    gc.collect()
    assert repr(handle) == "<devferry.Shared: closed>"
    for use in (handle.open, lambda: pickle.dumps(handle)):
        with pytest.raises(dv.DeviceError, match="has been closed"):
            use()
    array[0] = 5
    assert twin.open().tolist() == [5, 1, 2]


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"comes from devferry\.share"):
        dv.Shared(ramp(3))
    with pytest.raises(TypeError, match="pickle"):
        dv.share([ramp(3), (each for each in ())])
