"""Real MPI ranks. What they check is in `mpi_ranks.py`."""

import functools

import numpy as np
import psutil
import pytest

import devferry as dv
from mpi_jobs import finish, launch
from processes import PATIENCE, assert_loopback_only, family, wait_until
from support import HELPERS, ROOT, assert_same

RANKS = HELPERS / "mpi_ranks.py"
SOLVER = ROOT / "examples" / "heat_mpi.py"
SHAPE = (7, 9, 11)


@pytest.fixture(scope="module")
def passed(targets, tmp_path_factory):
    """One launch serves all the checks."""
    cache = tmp_path_factory.mktemp("rank-caches")
    return finish(2, RANKS, "everyday", cache, *targets).splitlines()


@pytest.mark.parametrize(
    "check", ["arrays_go_out_of_band", "packed_keeps_aliasing", "send_and_recv", "refusals"]
)
def test_between_two_ranks(passed, check, place):
    assert f"{check} {place['device']} {place['kind']}" in passed


@pytest.mark.parametrize("spec", ["cpu", "opencl:0"])
def test_a_kernel_brings_its_binary(passed, spec):
    assert f"kernel_brings_its_binary {spec}" in passed


@pytest.mark.slow
def test_more_than_2_gib_arrive_whole():
    assert finish(2, RANKS, "huge").splitlines() == [f"{2**31 + 8} bytes, ending in 165"]


@functools.cache
def reference(steps):
    z, y, x = np.indices(SHAPE)
    u = np.pad(((3 * z + 5 * y + 7 * x) % 17).astype("f4"), 1)
    u[0] = 100
    for _ in range(steps):
        around = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
        around = around + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:]
        u[1:-1, 1:-1, 1:-1] += (around - 6 * u[1:-1, 1:-1, 1:-1]) / 256
    return u[1:-1, 1:-1, 1:-1]


def solver_options(folder, spec, steps):
    places = ["--checkpoints", folder, "--output", folder / "final.npy", "--device", spec]
    return [SOLVER, "--shape", *SHAPE, "--steps", steps, "--every", 4, *places]


def test_the_solver_matches_numpy_on_a_grid_of_ranks(tmp_path):
    printed = finish(4, *solver_options(tmp_path, "cpu", 6))
    assert "1 x 2 x 2 ranks" in printed
    assert_same(np.load(tmp_path / "final.npy"), reference(6))
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000006"]
    assert_same(dv.load(tmp_path / "step-00000006")["field"], reference(6))


@pytest.mark.parametrize(("spec", "before", "after"), [("cpu", 2, 3), ("opencl:0", 2, 1)])
def test_the_solver_restarts_on_other_ranks_after_one_is_killed(spec, before, after, tmp_path):
    with launch(before, *solver_options(tmp_path, spec, 10**9)) as job:
        wait_until(lambda: dv.CheckpointManager(tmp_path).latest() or job.poll() is not None)
        assert job.poll() is None, job.stdout.read()
        assert_loopback_only(job.pid)
        members = family(job.pid)
        psutil.Process(job.pid).children()[-1].kill()
        job.communicate(timeout=PATIENCE)
    wait_until(lambda: not any(map(is_alive, members)))

    step = dv.CheckpointManager(tmp_path).latest()
    printed = finish(after, *solver_options(tmp_path, spec, step + 5))
    assert f"resuming at step {step}\n" in printed
    assert_same(np.load(tmp_path / "final.npy"), reference(step + 5))
    assert [path.name for path in tmp_path.glob("step-*")] == [f"step-{step + 5:08}"]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
