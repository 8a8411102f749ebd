"""What a collective save writes and refuses. The ranks are threads."""

import collections
import errno
import fcntl
import io
import json
import os

import fsspec
import jax
import numpy as np
import pytest
import safetensors.numpy
import torch

import devferry as dv
from support import HELPERS, PADDED, assert_same, noise, ramp, run_python
from thread_ranks import cut, on_ranks, rank_files, save_cut, save_trees, shard_of, try_save

WHOLE = ramp(6, 4)
MANIFEST = "devferry.sharded.json"


def test_each_rank_writes_one_valid_safetensors_file(tmp_path):
    save_cut(tmp_path, 3, w=WHOLE)
    assert len(list(tmp_path.iterdir())) == 4
    for rank, path in enumerate(rank_files(tmp_path)):
        assert_same(safetensors.numpy.load_file(path)["w"], WHOLE[2 * rank : 2 * rank + 2])


def test_replicas_are_written_once_and_spread_over_the_ranks(tmp_path):
    arrays = {f"a{i}": noise(1 << 18, seed=i) for i in range(8)}
    big = noise((2, 1 << 18))
    save_trees(tmp_path, [arrays | {"big": cut(big, rank % 2, 2)} for rank in range(4)])
    sizes = [
        sum(a.nbytes for a in safetensors.numpy.load_file(p).values()) for p in rank_files(tmp_path)
    ]
    assert sorted(size >> 18 for size in sizes) == [2, 2, 3, 3]
    loaded = dv.load(tmp_path)
    for name, array in (arrays | {"big": big}).items():
        assert_same(loaded[name], array)


def test_the_checkpoint_is_the_union_of_the_trees(tmp_path):
    kernel = dv.jit("def f(a): a[0] = 1")
    trees = [
        {"step": 3, "nan": np.nan, "layers": [{"w": WHOLE}, None], "rng": {0: b"a"}, "best": 0.5},
        {
            "step": 3,
            "nan": np.nan,
            "layers": [None, (WHOLE + 1,)],
            "rng": {1: b"b"},
            "best": None,
            "kernel": kernel,
        },
    ]
    save_trees(tmp_path, trees, metadata={"run": "a"})
    loaded = dv.load(tmp_path, trust_code=True)
    assert list(loaded) == ["step", "nan", "layers", "rng", "best", "kernel"]
    assert (loaded["step"], loaded["best"], type(loaded["kernel"])) == (3, 0.5, type(kernel))
    assert_same(loaded["layers"][0]["w"], WHOLE)
    assert_same(loaded["layers"][1][0], WHOLE + 1)
    assert [loaded["rng"][rank].tobytes() for rank in (0, 1)] == [b"a", b"b"]
    assert dv.open(tmp_path).metadata == {"run": "a"}
    with pytest.raises(dv.FormatError, match="trust_code"):
        dv.load(tmp_path)


def test_ties_views_and_orders_of_axes_survive(tmp_path):
    base, columns = ramp(10), np.asfortranarray(WHOLE)
    trees = [
        {"a": cut(columns, rank, 2), "b": cut(columns, rank, 2), "base": base, "part": base[2:5]}
        for rank in range(2)
    ]
    save_trees(tmp_path, trees)
    loaded = dv.load(tmp_path, framework="numpy")
    assert_same(loaded["b"], WHOLE)
    assert np.shares_memory(loaded["a"], loaded["b"])
    assert loaded["a"].flags.f_contiguous
    assert np.shares_memory(loaded["base"], loaded["part"])
    assert_same(dv.load(tmp_path, dtype="f4")["b"], WHOLE)


def test_shards_that_are_tied_on_only_some_ranks_stay_apart(tmp_path):
    other = WHOLE.copy()
    other[3:] += 100
    trees = [
        {"a": cut(WHOLE, 0, 2), "b": cut(WHOLE, 0, 2)},
        {"a": cut(WHOLE, 1, 2), "b": cut(other, 1, 2)},
    ]
    for order in (trees, trees[::-1]):
        save_trees(tmp_path, order)
        assert_same(dv.load(tmp_path)["b"], other)


def test_each_array_keeps_its_own_origin(tmp_path):
    class Holder:
        def __init__(self):
            self.state = {}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    model = collections.OrderedDict(w=torch.ones(2))
    model._metadata = {"": {"version": 2}}
    save_trees(tmp_path, [{"t": torch.ones(2), "m": model}, {"j": jax.numpy.ones(2), "n": WHOLE}])
    state = dv.load_into(tmp_path, Holder()).state
    assert isinstance(state["t"], torch.Tensor)
    assert isinstance(state["j"], jax.Array)
    assert isinstance(state["n"], np.ndarray)
    assert state["m"]._metadata == model._metadata


def box(rows, columns=slice(None), whole=WHOLE):
    return {"w": shard_of(whole, slice(*rows), columns)}


REFUSED = {
    "hole": ([box((0, 2)), box((3, 6))], r"leave a hole: none has element \(2, 0\)"),
    "short": ([box((0, 2)), box((2, 5))], r"none has element \(5, 0\)"),
    "overlap": (
        [box((0, 4)), box((3, 6))],
        r"overlap: element \(3, 0\) is in those of rank 0 .* rank 1",
    ),
    "an overlap as large as a hole": ([box((0, 3)), box((2, 5))], "overlap"),
    "inside": ([box((0, 6)), box((2, 3), slice(1, 2))], r"overlap: element \(2, 1\)"),
    "shape": ([box((0, 3)), box((3, 6), whole=ramp(7, 4))], r"\(6, 4\) .* rank 0, but .* \(7, 4\)"),
    "dtype": ([box((0, 3)), box((3, 6), whole=WHOLE.astype("f4"))], "int32 on rank 0, .* float32"),
    "shard and array": ([box((0, 3)), {"w": WHOLE}], "a shard of an array"),
    "array and number": ([{"w": WHOLE}, {"w": 3}], "'w' is an array in one tree"),
    "array and dict": ([{"w": WHOLE}, {"w": {"a": 1}}], "'w' is an array in one tree"),
    "values": (
        [{"a": {"step": 1}}, {"a": {"step": 2}}],
        "'a.step': it differs between ranks 0 and 1",
    ),
    "lengths": ([{"a": [1]}, {"a": [1, 2]}], "'a': it differs"),
    "arrays": (
        [{"w": WHOLE}, {"w": WHOLE}, {"w": WHOLE + 1}],
        "'w': it differs between ranks 0 and 2",
    ),
    "dotted names": ([{"a.b": 1}, {"a": {"b": 1}}], "two leaves have the dotted name 'a.b'"),
}


@pytest.mark.parametrize(("trees", "message"), REFUSED.values(), ids=REFUSED)
def test_trees_that_do_not_fit_are_refused_on_all_ranks(trees, message, tmp_path):
    save_cut(tmp_path / "old", 2, w=WHOLE)
    before = sorted((tmp_path / "old").iterdir())
    for folder in ("old", "new"):
        for error in try_save(tmp_path / folder, trees):
            with pytest.raises(ValueError, match=message):
                raise error
    assert sorted((tmp_path / "old").iterdir()) == before
    assert not (tmp_path / "new").exists()


def test_replicas_may_differ_in_layout_and_byte_order(tmp_path):
    whole = noise((700, 2000), "i4")
    forms = [
        whole,
        np.asfortranarray(whole),
        whole.astype(">i4"),
        dv.to_device(whole, device="opencl:0"),
    ]
    save_trees(tmp_path, [{"w": form} for form in forms])
    assert_same(dv.load(tmp_path)["w"], whole)


@pytest.mark.parametrize("dtype", [PADDED, np.dtype("longdouble"), np.dtype("clongdouble")])
def test_replicas_are_compared_by_value_and_not_by_padding(dtype, tmp_path):
    first, second = (noise((3, 2), dtype, seed) for seed in (1, 2))
    for array in (first, second):
        array[...] = 1
        if dtype.names is None and np.finfo(dtype).nmant == 63:
            array.view("u1").reshape(-1, 16)[:, 10:] = array is first
    save_trees(tmp_path, [{"a": first}, {"a": second}])
    second[-1, -1] = 2
    with pytest.raises(ValueError, match="differs between ranks"):
        save_trees(tmp_path, [{"a": first}, {"a": second}])


def test_the_statistics_of_a_batch_norm_are_the_first_ranks(tmp_path):
    norms = [torch.nn.BatchNorm1d(1 << 15) for _ in range(2)]
    for rank, norm in enumerate(norms):
        norm(torch.full((2, 1 << 15), rank + 1.0))
    save_trees(tmp_path, [{"norm": norm} for norm in norms])
    assert torch.equal(
        dv.load(tmp_path, framework="torch")["norm"]["running_mean"], norms[0].running_mean
    )


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("call", [dv.save, dv.save_async])
@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"tree": {"w": object()}}, TypeError),
        ({"path": 5}, TypeError),
        ({"metadata": {"devferry.x": ""}}, ValueError),
        ({"max_shard_size": "1GB"}, ValueError),
        ({"progress": lambda done, total: os.stat("/no/such/file")}, FileNotFoundError),
    ],
)
def test_an_error_on_one_rank_raises_on_all_and_the_next_save_works(
    arguments, kind, call, culprit, tmp_path
):
    def save(group, **changes):
        usual = {"path": tmp_path, "tree": {"w": cut(WHOLE, group.rank, 2)}, "group": group}
        if future := call(**usual | changes):
            future.result()

    def work(group):
        with pytest.raises(kind) as caught:
            save(group, **arguments if group.rank == culprit else {})
        assert group.rank == culprit or f"failed on rank {culprit}" in str(caught.value)
        assert not (tmp_path / MANIFEST).exists()
        save(group)

    assert on_ranks(2, work) == [None, None]
    assert_same(dv.load(tmp_path)["w"], WHOLE)
    assert len(rank_files(tmp_path)) == 2


@pytest.mark.parametrize("existing", ["0", "1"])
def test_ranks_that_share_no_folder_commit_nothing(existing, tmp_path):
    (tmp_path / existing).mkdir()
    for error in on_ranks(
        2, lambda g: dv.save(tmp_path / str(g.rank), {"w": cut(WHOLE, g.rank, 2)}, group=g)
    ):
        assert "must name the same folder" in str(error)
    assert not list(tmp_path.glob(f"*/{MANIFEST}"))


def test_a_missing_parent_is_the_same_error_on_all_ranks(tmp_path):
    errors = try_save(tmp_path / "a" / "b", [{}, {}])
    assert [(type(error), error.errno) for error in errors] == [
        (FileNotFoundError, errno.ENOENT)
    ] * 2


def test_a_save_replaces_only_its_own_files(tmp_path):
    save_cut(tmp_path, 3, w=WHOLE)
    kept = ["config.json", "rank-notes.safetensors", "rank-00000-of-00001.safetensors"]
    for name in [*kept, "rank-00007-of-00009.0123456789ab.safetensors", ".devferry-1-0.tmp"]:
        (tmp_path / name).touch()
    with dv.open(tmp_path) as old:
        save_cut(tmp_path, 2, w=WHOLE + 1)
        assert_same(old["w"].read(), WHOLE)
    assert_same(dv.load(tmp_path)["w"], WHOLE + 1)
    listed = [name for name, _ in json.loads((tmp_path / MANIFEST).read_text())["files"]]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted([*kept, *listed, MANIFEST])


def test_a_folder_never_holds_both_a_model_and_a_checkpoint_of_ranks(tmp_path):
    dv.save(tmp_path / "model", {"w": WHOLE}, max_shard_size=100)
    with pytest.raises(ValueError, match="choose another folder"):
        save_cut(tmp_path / "model", 1, w=WHOLE)
    save_cut(tmp_path / "ranks", 1, w=WHOLE)
    with pytest.raises(ValueError, match="choose another folder"):
        dv.save(tmp_path / "ranks", {"w": WHOLE}, max_shard_size=100)


def test_without_a_group_a_shard_must_be_whole(tmp_path):
    dv.save(tmp_path / "file", {"w": cut(WHOLE, 0, 1)})
    with pytest.raises(ValueError, match=r"'w': it is only part of an array.*group="):
        dv.save(tmp_path / "file", {"w": cut(WHOLE, 0, 2)})
    assert_same(dv.load(tmp_path / "file")["w"], WHOLE)


@pytest.mark.parametrize(
    ("local", "shape", "offset", "error"),
    [
        (WHOLE, (6, 4), (1, 0), ValueError),
        (WHOLE, (9, 4), (-1, 0), ValueError),
        (WHOLE, (24,), (0,), ValueError),
        (WHOLE, (6, 4), (0,), ValueError),
        (WHOLE, (6, 4), (2**63 - 1, 0), ValueError),
        (WHOLE[:0], (6, 3), (0, 0), ValueError),
        (WHOLE, (6.0, 4), (0, 0), TypeError),
        ([1], (1,), (0,), TypeError),
    ],
)
def test_a_shard_must_lie_in_its_array(local, shape, offset, error):
    with pytest.raises(error):
        dv.Shard(local, shape=shape, offset=offset)


def test_wrong_groups_and_places_are_explained(tmp_path):
    with pytest.raises(TypeError, match="mpi4py communicator or a PyTorch process group"):
        dv.save(tmp_path, {}, group=2)
    with pytest.raises(ValueError, match="needs a path or a URL"):
        save_trees(io.BytesIO(), [{}])


def test_a_jax_array_is_saved_from_its_devices_and_loads_in_another_sharding(tmp_path):
    code = """
        import jax, safetensors.numpy
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        from thread_ranks import rank_files, save_trees
        from pathlib import Path
        mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
        whole, folder = np.arange(48, dtype="f4").reshape(8, 6), Path(sys.argv[1])
        # JAX may share an array's memory, and what shares memory is stored once.
        placed = lambda *spec: jax.device_put(whole.copy(), NamedSharding(mesh, P(*spec)))
        keys = jax.device_put(jax.random.split(jax.random.key(1), 4), NamedSharding(mesh, P("a")))
        tree = {"grid": placed("a", "b"), "rows": placed("a"), "all": placed(), "keys": keys}
        save_trees(folder, [tree])
        assert len(safetensors.numpy.load_file(rank_files(folder)[0])) == 4 + 2 + 1 + 2
        offloaded = NamedSharding(mesh, P(None, "a"), memory_kind="pinned_host")
        like = dict.fromkeys(tree, jax.device_put(whole, offloaded)) | {"keys": keys}
        loaded = dv.load(folder, like=like)
        assert (loaded.pop("keys") == keys).all()
        assert all(a.sharding == like["all"].sharding for a in loaded.values())
        print([np.array_equal(a, whole) for a in loaded.values()])
    """
    env = {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": str(HELPERS)}
    assert run_python(code, tmp_path, env=env) == "[True, True, True]"


def test_another_save_into_the_folder_keeps_its_temporary_file(tmp_path):
    with open(tmp_path / ".devferry-1-0.tmp", "w") as in_use:
        fcntl.flock(in_use, fcntl.LOCK_EX)
        save_cut(tmp_path, 2, w=WHOLE)
    assert os.path.exists(in_use.name)

    url, fs = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    fs.pipe(f"{url}/.devferry-0123456789abcdef-rank-00000-of-00002.0123456789ab.safeten.tmp", b"")
    dv.save(f"{url}/extra", WHOLE, progress=lambda *_: save_cut(url, 2, w=WHOLE))
    assert len(fs.ls(url)) == 4
    fs.rm(url, recursive=True)
