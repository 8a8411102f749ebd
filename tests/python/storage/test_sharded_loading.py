"""Reading a checkpoint of ranks, in any split and after any damage. The ranks are threads."""

import json
import shutil

import fsspec
import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import devferry as dv
from checkpoint_files import flip
from devferry._command import main
from support import DTYPES, NESTED, ROOT, assert_same, noise, ramp, run_python
from thread_ranks import cut, rank_files, save_cut, save_trees, shard_of

WHOLE = ramp(6, 4)
STORED = ramp(6, 2)
MANIFEST = "devferry.sharded.json"


@st.composite
def tilings(draw, shape):
    """Boxes that make up `shape`. They are uneven, form no grid, and some are empty."""
    boxes = [tuple(slice(0, extent) for extent in shape)]
    for _ in range(draw(st.integers(0, 5)) if shape else 0):
        box = boxes.pop(draw(st.integers(0, len(boxes) - 1)))
        axis = draw(st.integers(0, len(shape) - 1))
        at = draw(st.integers(box[axis].start, box[axis].stop))
        for half in (slice(box[axis].start, at), slice(at, box[axis].stop)):
            boxes.append((*box[:axis], half, *box[axis + 1 :]))
    return draw(st.permutations(boxes))


@settings(max_examples=150)
@given(
    st.data(), array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6), st.sampled_from(DTYPES)
)
def test_any_split_loads_as_any_other(tmp_path_factory, data, shape, dtype):
    folder = tmp_path_factory.mktemp("split")
    whole = np.asarray(noise(shape, dtype), order=data.draw(st.sampled_from("CF")))
    shards = [shard_of(whole, *box) for box in data.draw(tilings(shape))]
    save_trees(folder, [{"w": shard, "tied": shard} for shard in shards], durable=False)

    for framework in (None, "numpy"):
        assert_same(dv.load(folder, framework=framework)["tied"], whole)
    for box in data.draw(tilings(shape)):
        target = shard_of(np.zeros(shape[::-1], dtype).T, *box)
        dv.load_into(folder, {"w": target}, strict=False)
        assert_same(target.local, whole[(*box, ...)])
    entry = dv.open(folder)["w"]
    for _ in range(4):
        index = data.draw(basic_indices(shape, allow_newaxis=True))
        is_array = isinstance(whole[index], np.ndarray)  # A scalar need not keep its bits.
        assert_same(
            entry[index].read(), whole[index] if is_array else whole[(*np.index_exp[index], ...)]
        )


def test_a_field_of_sharded_records(tmp_path):
    whole = noise((5, 3), NESTED)
    save_cut(tmp_path, 2, w=whole)
    entry = dv.open(tmp_path)["w"]
    assert_same(entry["rgb"][::-2, 1:, ::2].read(), whole["rgb"][::-2, 1:, ::2])
    assert_same(entry["point"]["y"].read(), whole["point"]["y"])


def test_every_way_of_loading_gives_whole_arrays(tmp_path):
    whole = noise((600, 700), "i2").astype("f4")
    save_trees(tmp_path, [{"m": {"w": cut(whole, r, 3, axis=1), "b": WHOLE}} for r in range(3)])
    for options in (
        {"mmap": True},
        {"framework": "jax"},
        {"device": "opencl:0"},
        {"select": "m.w"},
    ):
        loaded = dv.load(tmp_path, **options)["m"]["w"]
        assert_same(dv.to_device(loaded, device="cpu"), whole)
    assert_same(dv.load(tmp_path / MANIFEST, dtype="f8")["m"]["w"], whole.astype("f8"))

    template = dv.Shard(
        torch.empty(100, 700, dtype=torch.float64), shape=whole.shape, offset=(250, 0)
    )
    made = dv.load(tmp_path, like={"m": {"w": template}}, select="m.w")["m"]["w"]
    assert (made.offset, made.local is template.local) == ((250, 0), False)
    assert_same(made.local.numpy(), whole[250:350].astype("f8"))


def test_a_shard_reads_its_box_from_a_single_file_too(tmp_path):
    dv.save(tmp_path / "file", {"w": WHOLE})
    target = cut(np.zeros_like(WHOLE), 1, 2, axis=1)
    assert dv.load_into(tmp_path / "file", {"w": target})["w"] is target
    assert_same(target.local, WHOLE[:, 2:])
    with pytest.raises(ValueError, match=r"shape \(6, 4\) in the checkpoint, but \(7, 4\)"):
        dv.load_into(tmp_path / "file", {"w": cut(ramp(7, 4), 0, 2)})


def test_a_box_needs_only_its_own_blocks(tmp_path):
    whole = noise((64, 1 << 16))
    save_cut(tmp_path, 2, w=whole)
    first, second = rank_files(tmp_path)
    for path, row in ((first, 29), (second, 2)):  # The rows on either side of the box.
        flip(path, path.stat().st_size - (32 - row) * (1 << 16))
    target = shard_of(np.zeros_like(whole), slice(30, 34))
    dv.load_into(tmp_path, {"w": target})
    assert_same(target.local, whole[30:34])
    for rows in (slice(29, 34), slice(30, 35)):
        with pytest.raises(dv.FormatError, match="do not match their checksum"):
            dv.load_into(tmp_path, {"w": shard_of(np.zeros_like(whole), rows)})


def test_a_large_job_opens_only_the_files_that_it_needs(tmp_path):
    whole = ramp(40, 3)
    save_cut(tmp_path, 40, w=whole)
    files = rank_files(tmp_path)
    shutil.copy(files[8], files[9])
    with dv.open(tmp_path) as file:
        assert_same(file["w"][:9].read(), whole[:9])
        with pytest.raises(dv.FormatError, match="not the one that was saved"):
            file["w"][9].read()
    target = np.zeros_like(whole)
    with pytest.raises(dv.FormatError):
        dv.load_into(tmp_path, {"w": target})
    assert not target.any()
    files[30].unlink()
    with pytest.raises(dv.FormatError, match="is missing"):
        dv.open(tmp_path)


def test_a_large_job_does_not_open_the_files_of_other_ranks_own_arrays(tmp_path):
    base = np.asfortranarray(WHOLE)
    common = {"replica": base.copy("F"), "base": base, "view": base[1:], "none": ramp(0, 2)}
    save_trees(tmp_path, [common | {f"rng{rank}": ramp(3) + rank} for rank in range(40)])
    loaded = dv.load(tmp_path, framework="numpy")
    for name, array in (common | {"rng39": ramp(3) + 39}).items():
        assert_same(loaded[name], array)
    assert np.shares_memory(loaded["base"], loaded["view"])
    assert loaded["replica"].flags.f_contiguous
    rank_files(tmp_path)[9].write_bytes(b"")
    assert_same(dv.load(tmp_path, select="rng8")["rng8"], ramp(3) + 8)
    with pytest.raises(ValueError, match="differs between ranks 0 and 39"):
        save_trees(tmp_path, [{"a": WHOLE + (rank == 39)} for rank in range(40)])


def test_a_tied_target_refuses_sharded_arrays_that_differ(tmp_path):
    other, tied = WHOLE.copy(), np.zeros_like(WHOLE)
    save_cut(tmp_path, 2, a=WHOLE, b=other)
    assert_same(dv.load_into(tmp_path, {"a": tied, "b": tied})["b"], WHOLE)
    other[-1] = 0
    save_cut(tmp_path, 2, a=WHOLE, b=other)
    with pytest.raises(ValueError, match="has other values in the checkpoint"):
        dv.load_into(tmp_path, {"a": tied, "b": tied})


def test_a_url_of_many_files_is_read_after_it_was_opened(tmp_path):
    whole, url = ramp(40, 3), f"memory://{tmp_path.name}"
    save_cut(url, 40, w=whole)
    assert_same(dv.open(url)["w"][::-1].read(), whole[::-1])
    fsspec.filesystem("memory").rm(url, recursive=True)


def swap(first, second):
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)


DAMAGE = {
    "missing": (lambda files, old: files[1].unlink(), "is missing"),
    "stale": (lambda files, old: shutil.copy(old[1], files[1]), "not the one that was saved"),
    "swapped": (lambda files, old: swap(*files), "not the one that was saved"),
    "truncated": (lambda files, old: files[0].write_bytes(files[0].read_bytes()[:-1]), "truncated"),
    "rewritten": (
        lambda files, old: safetensors.numpy.save_file({"w": WHOLE[:3]}, files[0]),
        "not the one",
    ),
    "uncommitted": (lambda files, old: (files[0].parent / MANIFEST).unlink(), "did not finish"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_wrong_file_is_a_format_error(damage, message, tmp_path, capsys):
    save_cut(tmp_path / "old", 2, w=WHOLE + 1)
    save_cut(tmp_path / "new", 2, w=WHOLE)
    damage(rank_files(tmp_path / "new"), rank_files(tmp_path / "old"))
    for read in (dv.load, dv.open):
        with pytest.raises(dv.FormatError, match=message):
            read(tmp_path / "new")
    assert main(["verify", str(tmp_path / "new")]) == 1
    assert message in capsys.readouterr().err


def test_any_changed_byte_of_the_manifest_is_found(tmp_path):
    save_cut(tmp_path, 2, w=WHOLE)
    for position in range((tmp_path / MANIFEST).stat().st_size):
        flip(tmp_path / MANIFEST, position, 1)
        with pytest.raises(dv.FormatError):
            dv.load(tmp_path)
        flip(tmp_path / MANIFEST, position, 1)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("devferry.sharded", "2", "try upgrading"),
        ("files", [["../a", ""], ["b", ""]], "not the name of a file"),
        ("splits", [[[6, 4], [[0, [0, 0], [3, 4]]]]], "leave a hole"),
        ("splits", [[[6, 4], [[0, [0, 0], [2, 4]], [1, [2, 0], [4, 4]]]]], "not the shard"),
        ("splits", [[[6, 4], [[0, [0, 0], [7, 4]]]]], "does not lie within"),
        ("whole", {"w": 0}, "is an array in one tree"),
        ("dtypes", ["int64"], "not the shard"),
    ],
)
def test_an_edited_manifest_is_checked_even_without_its_checksum(field, value, message, tmp_path):
    save_cut(tmp_path, 2, w=WHOLE)
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    (tmp_path / MANIFEST).write_text(json.dumps(manifest, indent=2))
    assert_same(dv.load(tmp_path, verify=False)["w"], WHOLE)
    (tmp_path / MANIFEST).write_text(json.dumps(manifest | {field: value}))
    with pytest.raises(dv.FormatError, match=message):
        dv.load(tmp_path, verify=False)


def test_the_command_inspects_verifies_and_exports(tmp_path, capsys):
    whole, folder = noise((300, 1000), "i2").astype("f4"), tmp_path / "ranks"
    save_trees(
        folder,
        [{"model": {"w": cut(whole, r, 3, axis=1), "b": WHOLE}, "step": 2} for r in range(3)],
    )
    assert main(["inspect", str(folder)]) == main(["verify", str(folder)]) == 0
    printed = capsys.readouterr().out
    assert "(300, 1000)" in printed
    assert "in 3 shards" in printed
    assert "every checksum matches (4 tensors" in printed

    assert main(["export", str(folder), str(tmp_path / "model"), "--select", "model"]) == 0
    exported = safetensors.numpy.load_file(tmp_path / "model" / "model.safetensors")
    assert_same(exported["w"], whole)
    assert_same(exported["b"], WHOLE)
    assert main(["export", str(folder), str(rank_files(folder)[2])]) == 2
    assert main(["export", str(folder), str(folder)]) == 2
    flip(rank_files(folder)[2], rank_files(folder)[2].stat().st_size - 1)
    assert main(["verify", str(folder)]) == 1


def test_an_export_drops_the_prefix_of_a_wrapper(tmp_path):
    save_trees(tmp_path / "ranks", [{"model": {"module.head.w": WHOLE}}])
    assert main(["export", str(tmp_path / "ranks"), str(tmp_path), "--select", "model.module"]) == 0
    assert list(dv.open(tmp_path)) == ["head.w"]


def test_an_export_takes_far_less_memory_than_the_array(tmp_path):
    whole = np.broadcast_to(ramp(1 << 14), (1 << 12, 1 << 14))  # 256 MiB
    save_trees(
        tmp_path / "ranks", [{"w": cut(whole, r, 2, axis=1)} for r in range(2)], durable=False
    )
    code = """
        from devferry._command import main
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        before = peak()
        assert main(["export", *sys.argv[1:]]) == 0
        print(peak() - before)
    """
    exported = tmp_path / "model.safetensors"
    assert int(run_python(code, tmp_path / "ranks", exported).splitlines()[-1]) < 160
    assert_same(dv.open(exported)["w"][::999].read(), whole[::999])
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    "stored", sorted((ROOT / "tests/fixtures/sharded").iterdir()), ids=lambda p: p.name
)
def test_a_stored_checkpoint_of_ranks_still_loads(stored):
    manager = dv.CheckpointManager(stored)
    assert manager.steps() == [7]
    loaded = dv.load(manager.path(7), framework="numpy")
    for name in ("rows", "tied", "columns", "stripes", "replica"):
        assert_same(loaded["model"][name], STORED)
    assert np.shares_memory(loaded["model"]["rows"], loaded["model"]["tied"])
    assert loaded["model"]["columns"].flags.f_contiguous
    assert_same(loaded["model"]["records"], STORED.astype([("a", "<i2"), ("b", "<f4")]))
    assert {rank: a.tolist() for rank, a in loaded["own"].items()} == {0: [0], 1: [1], 2: [2]}
    assert (loaded["step"], loaded["betas"]) == (7, (0.9, 0.99))
