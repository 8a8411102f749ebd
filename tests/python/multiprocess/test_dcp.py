"""The plug-in for `torch.distributed.checkpoint`, and the folders of its Hugging Face writer."""

import argparse
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import devferry as dv
from checkpoint_files import flip
from devferry._command import main
from devferry.interop.torch import StorageReader, StorageWriter
from thread_ranks import rank_files
from torch_ranks import model_state

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saving", "loading"), [("dcp", "dcp"), ("dcp async", "like"), ("named", "dcp")]
)
def test_training_resumes_exactly_through_the_plug_in(on_gloo, saving, loading, tmp_path):
    folder = (
        tmp_path / "a" / "b" if "dcp" in saving else tmp_path
    )  # PyTorch's writers make parents.
    saved, _ = on_gloo(2, "train_and_save", folder, saving)
    for size in (1, 3):
        assert on_gloo(size, "resume", folder, loading) == [saved] * size


def test_a_failed_save_keeps_the_old_one_and_the_next_clears_its_files(on_gloo, tmp_path):
    on_gloo(2, "fail_in_the_plug_in", tmp_path)
    assert len(rank_files(tmp_path)) == 2
    assert_equal(dv.load(tmp_path, framework="torch"), model_state() | {"step": 4})


def test_values_are_stored_plainly_and_tensors_in_any_layout(tmp_path):
    def state(value):
        return {
            "view": torch.full((4, 6), value).T[::2],
            "nested": [{"lr": value / 8, "betas": (value, 0.5)}, [torch.full((), value)]],
            "none": None if value else 1,
            "empty": torch.ones(0, 3),
        }

    dcp.save(state(3), storage_writer=StorageWriter(tmp_path))
    assert dv.load(tmp_path)["nested"][0] == {"lr": 3 / 8, "betas": (3, 0.5)}
    dcp.load(target := state(0), storage_reader=StorageReader(tmp_path))
    assert target.pop("none") is None
    assert_equal(target, {name: value for name, value in state(3).items() if name != "none"})


def test_the_stager_takes_a_snapshot(tmp_path):
    state = {
        "w": torch.nn.Parameter(torch.ones(1 << 20)),
        "b": torch.ones(3, 2).bfloat16().T,
        "history": [1],
    }
    staged = StorageWriter(tmp_path).stage(state)
    state["w"].detach().zero_()
    state["b"].zero_()
    state["history"].append(2)
    assert_equal(
        staged, {"w": torch.ones(1 << 20), "b": torch.ones(2, 3).bfloat16(), "history": [1]}
    )


def test_a_pickle_that_could_run_code_needs_trust(tmp_path):
    state = {"size": torch.Size([2]), "options": argparse.Namespace(a=1)}
    dcp.save(state, storage_writer=StorageWriter(tmp_path))
    dcp.load(target := {"size": None}, storage_reader=StorageReader(tmp_path))
    assert type(target["size"]) is torch.Size
    with pytest.raises(dcp.CheckpointException, match="trust_code=True"):
        dcp.load({"options": None}, storage_reader=StorageReader(tmp_path))
    dcp.load(
        target := dict.fromkeys(state), storage_reader=StorageReader(tmp_path, trust_code=True)
    )
    assert target == state
    with pytest.raises(TypeError, match="load it through StorageReader"):
        dv.load_into(tmp_path, dict.fromkeys(state))


def test_the_reader_takes_any_checkpoint_converts_and_verifies(tmp_path):
    class OneBuffer(dcp.DefaultLoadPlanner):
        buffer = torch.empty(3)

        def resolve_tensor(self, item):
            return self.buffer

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).copy_(tensor)

    path, state = (
        tmp_path / "file",
        {"a": torch.arange(3.0), "b": torch.ones(3), "pair": (torch.ones(1), 2)},
    )
    dv.save(path, state)
    for planner in (None, OneBuffer()):
        target = {"a": torch.zeros(3).double(), "b": torch.zeros(3), "pair": None}
        dcp.load(target, storage_reader=StorageReader(path), planner=planner)
        assert_equal(target, state | {"a": state["a"].double()})
    flip(path, path.stat().st_size - 1)
    with pytest.raises(dcp.CheckpointException, match="checksum"):
        dcp.load(target, storage_reader=StorageReader(path))


@pytest.fixture(scope="module")
def written_by_torch(on_gloo, tmp_path_factory):
    on_gloo(3, "save_for_hugging_face", folder := tmp_path_factory.mktemp("hugging-face"))
    return folder


def test_a_folder_of_the_hugging_face_writer_loads_and_exports(written_by_torch, tmp_path, capsys):
    assert_equal(dv.load(written_by_torch, framework="torch"), model_state())
    target = dv.Shard(torch.zeros(3, 2), shape=(7, 5), offset=(2, 1))
    dv.load_into(written_by_torch, {"rows": target}, strict=False)
    assert_equal(target.local, model_state()["rows"][2:5, 1:3])

    for command in ("inspect", "verify"):
        assert main([command, str(written_by_torch)]) == 0
    assert "in 3 shards" in capsys.readouterr().out
    assert main(["export", str(written_by_torch), str(tmp_path)]) == 0
    assert_equal(safetensors.torch.load_file(tmp_path / "model.safetensors"), model_state())
    assert dv.open(tmp_path).metadata == {"format": "pt"}


@pytest.mark.parametrize("fault", ["leave a hole", "overlap"])
def test_a_missing_or_extra_file_of_that_writer_is_found(fault, written_by_torch, tmp_path):
    shutil.copytree(written_by_torch, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "shard-00002-model-00001-of-00002.safetensors"
    if fault == "overlap":
        shutil.copy(path, tmp_path / path.name.replace("00002-model", "00004-model"))
    else:
        path.unlink()
    with pytest.raises(dv.FormatError, match=f"shards of '.*' {fault}"):
        dv.load(tmp_path)


def test_a_folder_is_never_given_a_second_format_that_hides_the_first(written_by_torch, tmp_path):
    assert main(["export", str(written_by_torch), str(written_by_torch)]) == 2
    state = {"w": torch.ones(2)}
    dcp.save(state, checkpoint_id=tmp_path / "theirs")
    with pytest.raises(dcp.CheckpointException, match="choose another folder"):
        dcp.save(state, storage_writer=StorageWriter(tmp_path / "theirs"))
    with pytest.raises(dv.FormatError, match=r"only torch\.distributed\.checkpoint reads"):
        dv.load(tmp_path / "theirs")
    dcp.save(state, storage_writer=StorageWriter(tmp_path / "ours"))
    dcp.save(state, checkpoint_id=tmp_path / "ours")
    with pytest.raises(dv.FormatError, match="may be newer"):
        dv.load(tmp_path / "ours")


def test_load_into_gives_a_fresh_optimizer_the_state_that_the_plug_in_wrote(tmp_path):
    def build():
        model = torch.nn.Linear(2, 2)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    run = build()
    run["model"](torch.ones(2)).sum().backward()
    run["optimizer"].step()
    run["optimizer"].param_groups[0]["lr"] = np.cos(1)
    dcp.save(run, storage_writer=StorageWriter(tmp_path))
    fresh = dv.load_into(tmp_path, build())
    assert_equal(
        fresh["optimizer"].state[fresh["model"].weight], run["optimizer"].state[run["model"].weight]
    )
    assert fresh["optimizer"].param_groups[0]["lr"] == np.cos(1)
