"""Sharded models, their index files, and loading a model by its folder."""

import contextlib
import json
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import devferry as dv
from checkpoint_files import flip
from devferry._command import main
from support import assert_same, ramp


def write_index(folder, weight_map):
    index = folder / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}, indent=1)
    )
    return index


def test_shards_by_index_or_folder_through_symbolic_links(tmp_path, device):
    """Laid out as Hugging Face's cache is."""
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    folder.mkdir()
    safetensors.numpy.save_file({"a": ramp(1), "c": ramp(3)}, blobs / "1", {"format": "pt"})
    dv.save(blobs / "2", {"b": {"w": ramp(2)}})
    index = write_index(blobs, {"a": "1.safetensors", "b.w": "2.safetensors", "c": "1.safetensors"})
    for name, blob in {"1.safetensors": "1", "2.safetensors": "2", index.name: index.name}.items():
        (folder / name).symlink_to(f"../blobs/{blob}")
    for given in (folder, folder / index.name):
        loaded = dv.load(given, device=device)
        with dv.open(given) as file:
            assert list(loaded) == list(file) == ["a", "b.w", "c"]
            assert file.metadata == {"format": "pt"}
            for size, name in enumerate(loaded, 1):
                assert_same(loaded[name], ramp(size))
                assert_same(file[name].read(), ramp(size))
    flip(blobs / "2", -1)
    with pytest.raises(dv.FormatError, match=r"2\.safetensors.*'b\.w' is damaged"):
        dv.load(folder)


def test_shard_names_stay_inside_the_folder(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "other.safetensors"
    (folder / "sub").mkdir(parents=True)
    for file in (outside, folder / "sub" / "s"):
        safetensors.numpy.save_file({"t": ramp(1)}, file)
    assert_same(dv.load(write_index(folder, {"t": "sub/s"}))["t"], ramp(1))
    for name in (str(outside), "../other.safetensors", "sub/../../other.safetensors", "sub/s\0"):
        with pytest.raises(dv.FormatError, match="outside"):
            dv.load(write_index(folder, {"t": name}))
    with pytest.raises(dv.FormatError, match="'u' is not in its shard 'sub/s'"):
        dv.load(write_index(folder, {"u": "sub/s"}))
    with pytest.raises(FileNotFoundError, match="absent"):
        dv.load(write_index(folder, {"t": "absent"}))
    (folder / "config.json").write_text("{}")
    with pytest.raises(dv.FormatError, match="weight_map"):
        dv.load(folder / "config.json")


def test_a_folder_without_an_index(tmp_path):
    with pytest.raises(dv.FormatError, match="folder has no"):
        dv.load(tmp_path)
    dv.save(tmp_path / "a.safetensors", 1)
    assert dv.load(tmp_path) == 1
    dv.save(tmp_path / "b.safetensors", 2)
    with pytest.raises(dv.FormatError, match="2 files"):
        dv.load(tmp_path)
    dv.save(tmp_path / "model.safetensors", 3)
    assert dv.load(tmp_path) == 3


def test_hidden_files_in_a_folder_do_not_count(tmp_path):
    dv.save(tmp_path / "a.safetensors", 1)
    for name in ("._a.safetensors", "._model.safetensors.index.json"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    assert dv.load(tmp_path) == 1


@pytest.mark.parametrize(
    "stems",
    [
        ["model-00001-of-00002"],
        ["model-00001-of-00002", "model-00002-of-00002"],
        ["unet-00001-of-00011.fp16"],
        ["model-00000-of-00001"],
    ],
    ids=str,
)
def test_shards_without_their_index_do_not_pass_for_the_model(stems, tmp_path):
    for stem in stems:
        dv.save(tmp_path / f"{stem}.safetensors", 1)
    for read in (dv.load, dv.open):
        with pytest.raises(dv.FormatError, match=f"the shard '{stems[0]}.*index"):
            read(tmp_path)
    assert dv.load(tmp_path / f"{stems[0]}.safetensors") == 1


@pytest.mark.parametrize("stem", ["model-00001-of-00001", "best-of-3", "v2-of-many"])
def test_names_that_only_resemble_a_shard_s(stem, tmp_path):
    dv.save(tmp_path / f"{stem}.safetensors", 1)
    assert dv.load(tmp_path) == 1


@pytest.mark.parametrize(("index", "whole"), [("model", "model"), ("a", "a"), ("a", "model")])
def test_a_whole_model_beside_its_old_shards_is_not_passed_over(index, whole, tmp_path):
    def write(weight_map):
        write_index(tmp_path, weight_map).rename(tmp_path / f"{index}.safetensors.index.json")

    dv.save(tmp_path / "old", {"t": ramp(1)})
    dv.save(tmp_path / f"{whole}.safetensors", {"t": ramp(2)})
    write({"t": "old"})
    with pytest.raises(dv.FormatError, match=rf"both '{whole}\.safetensors' and '{index}\."):
        dv.load(tmp_path)
    assert_same(dv.load(tmp_path / f"{index}.safetensors.index.json")["t"], ramp(1))
    write({"t": f"./{whole}.safetensors"})
    assert_same(dv.load(tmp_path)["t"], ramp(2))


def test_an_index_that_was_edited_by_hand(tmp_path):
    dv.save(tmp_path / "shard", {"t": ramp(2)})
    index = write_index(tmp_path, {"t": "shard"})
    text = index.read_text()
    index.write_text(text, "utf-8-sig", newline="\r\n")
    assert_same(dv.load(index)["t"], ramp(2))
    for edited, encoding, message in [
        (text, "utf-16", "UTF-16.*save it as UTF-8"),
        (f"```json\n{text}\n```", "utf-8", "is text.*a shard index starts with"),
        (text.replace('"shard"', "shard"), "utf-8", "invalid JSON in line 6"),
        (text.replace('"shard"', "null"), "utf-8", "no file for tensor 't'"),
        (text.replace("shard", ""), "utf-8", "no file for tensor 't'"),
    ]:
        index.write_text(edited, encoding)
        with pytest.raises(dv.FormatError, match=message):
            dv.load(index)


def write_shards(folder, count):
    """Shard `n` holds one tensor, named `n`, with the value `n`. No shard has checksums."""
    folder.mkdir()
    for n in range(count):
        (folder / f"{n}.part").write_bytes(safetensors.numpy.save({str(n): np.array([n])}))
        os.utime(folder / f"{n}.part", (0, 0))
    write_index(folder, {str(n): f"{n}.part" for n in range(count)})
    return folder


@contextlib.contextmanager
def descriptor_limit(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_more_shards_than_descriptors(tmp_path, capsys):
    folder = write_shards(tmp_path / "model", 1100)
    expected = list(range(1100))
    with descriptor_limit(1024), contextlib.ExitStack() as stack:
        assert [array.item() for array in dv.load(folder, device="cpu").values()] == expected
        before = open_descriptors()
        files = [stack.enter_context(dv.open(folder)) for _ in range(3)]
        with ThreadPoolExecutor(4) as threads:
            for file in files:
                values = threads.map(lambda entry: entry.read(device="cpu").item(), file.values())
                assert list(values) == expected
        for verb in ("inspect", "verify"):
            assert main([verb, "--json", str(folder)]) == 0
            assert len(json.loads(capsys.readouterr().out)["files"]) == 1100
        assert open_descriptors() < 600
        stack.close()
        assert open_descriptors() <= before


def open_without_holding_shards(path):
    """Opens `path` with at least half of the descriptors in use, so no shard stays open."""
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(open(os.devnull)) for _ in range(10)]
        with descriptor_limit(2 * taken[-1].fileno()):
            return dv.open(path)


@pytest.mark.parametrize("open_model", [dv.open, open_without_holding_shards])
def test_shards_are_found_after_a_chdir_and_a_renaming(open_model, tmp_path, monkeypatch):
    monkeypatch.chdir(write_shards(tmp_path / "model", 2))
    with open_model("model.safetensors.index.json") as file:
        os.rename(tmp_path / "model", tmp_path / "moved")
        monkeypatch.chdir(write_shards(tmp_path / "model", 1))
        assert file["1"].read(device="cpu").item() == 1


def replace(shard, other):
    os.utime(other, (0, 0))
    other.replace(shard)


def recreate(shard, other):
    """A file system may give the new file the old one's inode number."""
    shard.unlink()
    shutil.copyfile(other, shard)
    os.utime(shard, (0, 0))


def make_pipe(shard, _):
    shard.unlink()
    os.mkfifo(shard)


CHANGES = {
    "replaced": replace,
    "recreated": recreate,
    "overwritten": lambda shard, other: shutil.copyfile(other, shard),
    "removed": lambda shard, _: shard.unlink(),
    "pipe": make_pipe,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("open_model", [dv.open, open_without_holding_shards])
def test_a_shard_that_changes_gives_its_old_data_or_an_error(open_model, change, tmp_path):
    folder, out = write_shards(tmp_path / "model", 2), np.array([7])
    (tmp_path / "other").write_bytes(safetensors.numpy.save({"1": np.array([-1])}))
    with open_model(folder) as file:
        CHANGES[change](folder / "1.part", tmp_path / "other")
        assert file["0"].read(device="cpu").item() == 0
        if open_model is dv.open and change != "overwritten":
            assert file["1"].read_into(out) == 1
            return
        error = FileNotFoundError if change == "removed" else dv.FormatError
        with pytest.raises(error, match=r"1\.part'($|: it has been replaced or changed)"):
            file["1"].read_into(out)
        assert out == 7


def test_a_shard_that_is_overwritten_during_a_load(tmp_path):
    folder = write_shards(tmp_path / "model", 2)

    def overwrite(*_):
        (folder / "1.part").write_bytes(safetensors.numpy.save({"1": np.array([-1])}))

    with pytest.raises(dv.FormatError, match="replaced or changed"):
        dv.load(folder, progress=overwrite)


def test_a_single_file_is_held_however_few_descriptors_are_left(tmp_path):
    dv.save(tmp_path / "state", {"t": ramp(2)})
    with open_without_holding_shards(tmp_path / "state") as file:
        dv.save(tmp_path / "state", {"t": -ramp(2)})
        assert_same(file["t"].read(), ramp(2))
