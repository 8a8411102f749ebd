"""Collective saves on real ranks, under `mpiexec` and gloo."""

import os

import pytest

import devferry as dv
from mpi_jobs import finish, launch
from processes import PATIENCE
from rank_faults import STAGES, check_step
from support import HELPERS

FAULTS = HELPERS / "rank_faults.py"


@pytest.mark.parametrize(("saving", "loading"), [("objects", "objects"), ("named", "like")])
def test_fsdp2_with_adamw_resumes_exactly_on_other_ranks(on_gloo, saving, loading, tmp_path):
    saved, _ = on_gloo(2, "train_and_save", tmp_path, saving)
    for size in (1, 3):
        assert on_gloo(size, "resume", tmp_path, loading) == [saved] * size


def test_fsdp2_with_tensor_parallelism_resumes_without_it_and_back(on_gloo, tmp_path):
    saved, *_ = on_gloo(4, "train_and_save", tmp_path, "objects", [2, 2])
    assert on_gloo(3, "resume", tmp_path, "objects") == [saved] * 3
    saved, *_ = on_gloo(3, "train_and_save", tmp_path, "objects")
    assert on_gloo(4, "resume", tmp_path, "objects", [2, 2]) == [saved] * 4


def test_every_placement_of_a_dtensor(on_gloo, tmp_path):
    assert on_gloo(4, "every_placement", tmp_path) == [None] * 4


def test_failures_interruptions_and_other_collectives_under_gloo(on_gloo, tmp_path):
    on_gloo(3, "everyday", tmp_path)
    for name, step in {
        "beside": 5,
        "half-0/step-00000008": 8,
        "half-1/step-00000008": 8,
        "last": 9,
    }.items():
        check_step(tmp_path / name, step)


def test_failures_interruptions_and_other_collectives_under_mpi(tmp_path):
    assert finish(3, FAULTS, "everyday_under_mpi", tmp_path) == ""
    assert finish(2, FAULTS, "leave_in_flight", tmp_path / "exit") == ""
    for name, step in {"beside": 5, "half-0": 8, "half-1": 8, "last": 9, "exit": 4}.items():
        check_step(tmp_path / name, step)


def test_fsdp2_over_tensor_parallelism_with_uneven_rows(on_gloo, tmp_path):
    assert on_gloo(6, "uneven_rows_in_two_dimensions", tmp_path) == [True] * 6


def test_every_survivor_hears_of_a_killed_rank_while_the_others_live_on(on_gloo, tmp_path):
    assert on_gloo(6, "survive_rank_2", tmp_path) == ["Error", "Error", None, *["Error"] * 3]


def check_after_a_kill(folder, victim, stage):
    # Once rank 0 has heard from all, it commits, unless the launcher ends it first.
    possible = (
        [1, 2]
        if (victim, stage) in ((1, "after 4"), (1, "before 5"))
        else [2 if stage == "before 5" else 1]
    )
    manager = dv.CheckpointManager(folder, keep=1)
    assert manager.latest() in possible
    for step in manager.steps():
        check_step(manager.path(step), step)
    if manager.latest() == 1:
        with pytest.raises((dv.FormatError, FileNotFoundError)):
            dv.load(manager.path(2))
    manager.save(3, {}).result()
    assert (os.listdir(folder), len(os.listdir(manager.path(3)))) == (["step-00000003"], 2)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("stage", STAGES)
def test_a_rank_that_is_killed_under_gloo(on_gloo, stage, victim, tmp_path):
    outcomes = on_gloo(2, "kill_during_step_2", tmp_path, victim, stage)
    assert (outcomes[victim], outcomes[1 - victim]) == (None, "Error")
    check_after_a_kill(tmp_path, victim, stage)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("stage", ["before 1", "in the write", "after 4", "before 5"])
def test_a_rank_that_is_killed_under_mpi(stage, victim, tmp_path):
    """These stages leave different things in the folder. The launcher takes seconds for each."""
    with launch(2, FAULTS, "kill_during_step_2", tmp_path, victim, stage) as job:
        assert "Killed" in job.communicate(timeout=PATIENCE)[0]
    check_after_a_kill(tmp_path, victim, stage)
