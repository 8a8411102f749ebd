"""`devferry export`. The safetensors package is the oracle."""

import json
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import devferry as dv
from checkpoint_files import entry, flip, join, split
from devferry._command import main
from support import assert_same, noise, ramp

WEIGHTS = ramp(5, 4, dtype="f4") / 7
MODEL = {"ids": ramp(3, dtype="u1"), "embed": WEIGHTS, "head": WEIGHTS.T, "none": ramp(0, 2)}


@pytest.fixture
def source(tmp_path):
    tree = {"model": MODEL, "other": [np.float64(1), np.array(2.5)], "k": dv.jit("def f(a): pass")}
    dv.save(tmp_path / "state", tree, metadata={"run": "a"})
    return tmp_path / "state"


def export(*arguments):
    return main(["export", *map(str, arguments)])


def assert_holds(path, expected):
    tensors = {}
    for file in path.glob("*.safetensors") if path.is_dir() else [path]:
        tensors |= safetensors.numpy.load_file(file)
        assert b"devferry" not in file.read_bytes()
    assert tensors.keys() == expected.keys() == dv.load(path).keys()
    for name, array in expected.items():
        assert_same(tensors[name], array)


def test_every_array_becomes_a_tensor_of_its_own(source, tmp_path, capsys):
    assert export(source, tmp_path / "out.safetensors") == 0
    expected = {f"model.{name}": array for name, array in MODEL.items()}
    assert_holds(tmp_path / "out.safetensors", expected | {"other.1": np.array(2.5)})
    assert split(tmp_path / "out.safetensors")[0]["__metadata__"] == {"run": "a", "format": "pt"}
    assert (
        "5 tensors, 171 B in 1 file\nleft out, because they are not arrays: other.0, k"
        in capsys.readouterr().out
    )


def test_one_branch_loses_its_prefix(source, tmp_path):
    assert export(source, tmp_path / "out", "--select", "model", "--dtype", "bfloat16") == 0
    halves = {name: MODEL[name].astype(ml_dtypes.bfloat16) for name in ("embed", "head")}
    assert_holds(tmp_path / "out", MODEL | halves)
    assert export(source, tmp_path / "out", "--select", "model.ids") == 0
    assert_holds(tmp_path / "out", {"model.ids": MODEL["ids"]})


def test_shards_and_one_file_replace_each_other(source, tmp_path, capsys):
    folder = tmp_path / "out"
    for options, files in [
        (["--max-shard-size", "90"], 2),
        ([], 1),
        (["--max-shard-size", "1KB"], 1),
    ]:
        assert export(source, folder, "--select", "model", "--json", *options) == 0
        assert json.loads(capsys.readouterr().out)["files"] == files
        assert len(os.listdir(folder)) == files + bool(options)
        assert_holds(folder, MODEL)


def test_one_file_beside_an_exported_index_is_the_model(source, tmp_path):
    """That is the state after a kill, when either is replacing the other."""
    assert export(source, tmp_path / "out", "--max-shard-size", "90") == 0
    safetensors.numpy.save_file({"w": ramp(2)}, tmp_path / "out" / "model.safetensors")
    assert list(dv.load(tmp_path / "out")) == ["w"]


def test_tensors_larger_than_what_is_held_at_once(tmp_path):
    array = noise((4099, 4507), "u4")
    dv.save(
        tmp_path / "state",
        {"small": ramp(3, dtype="i8"), "a": array, "b": array[:9].T},
        durable=False,
    )
    assert export(tmp_path / "state", tmp_path / "out") == 0
    assert_holds(tmp_path / "out", {"small": ramp(3, dtype="i8"), "a": array, "b": array[:9].T})


def test_elements_of_less_than_a_byte_keep_their_dtype(tmp_path):
    (tmp_path / "in").write_bytes(join({"q": entry("F4", [2, 3], 0, 3)}, b"abc"))
    assert export(tmp_path / "in", tmp_path / "out.safetensors", "--dtype", "float16") == 0
    header, data = split(tmp_path / "out.safetensors")
    assert (header["q"], data) == (entry("F4", [2, 3], 0, 3), b"abc")


def test_failures_write_nothing(source, tmp_path, capsys):
    dv.save(tmp_path / "wide", {"z": ramp(2, dtype="c16")})
    dv.save(tmp_path / "model", {"step": 7}, max_shard_size=1)
    flip(source, split(source)[0]["model.embed"]["data_offsets"][0] - len(split(source)[1]))
    for arguments, status, message in [
        ([source, tmp_path / "out"], 1, "'model.embed' is damaged"),
        ([source, tmp_path / "out", "--select", "modle"], 2, "nothing named 'modle'"),
        ([source, tmp_path / "out", "--dtype", "int8"], 2, "floating-point"),
        ([source, tmp_path / "out.safetensors", "--max-shard-size", "1GB"], 2, "names a file"),
        ([tmp_path / "model", tmp_path / "model"], 2, "would replace its source"),
        ([tmp_path / "wide", tmp_path / "out"], 2, "'z': safetensors has no dtype complex128"),
    ]:
        assert export(*arguments) == status
        assert message in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["model", "state", "wide"]
    assert export(source, tmp_path / "out", "--no-verify") == 0
