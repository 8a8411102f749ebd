"""Sharded models, their index files, and folders that stand for a model."""

import json

import pytest
import safetensors.numpy
from checkpoint_files import flip

import devferry as dv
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
