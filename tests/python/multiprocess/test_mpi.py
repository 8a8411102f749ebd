"""Real MPI ranks. What they check is in `mpi_ranks.py`."""

import functools
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import devferry as dv
from processes import PATIENCE, assert_loopback_only, family, started, wait_until
from support import HELPERS, ROOT, assert_same

RANKS = HELPERS / "mpi_ranks.py"
SOLVER = ROOT / "examples" / "heat_mpi.py"
SHAPE = (7, 9, 11)

# MPICH's default launcher and transports listen on every interface. The ones chosen here open no
# port.
MPIEXEC = Path(sys.executable).with_name("mpiexec.gforker")
ONE_MACHINE = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm"}


def launch(ranks, script, *arguments):
    """With `-m mpi4py`, an exception on one rank ends them all."""
    command = [MPIEXEC, "-n", ranks, sys.executable, "-m", "mpi4py", script, *arguments]
    return started(*command, env=ONE_MACHINE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def finish(ranks, script, *arguments):
    with launch(ranks, script, *arguments) as job:
        printed, _ = job.communicate(timeout=PATIENCE)
    assert job.returncode == 0, printed
    return printed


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
    assert len(list(tmp_path.glob("step-*"))) == 4  # Only the last checkpoint is kept.


@pytest.mark.parametrize(("spec", "before", "after"), [("cpu", 2, 3), ("opencl:0", 2, 1)])
def test_the_solver_restarts_on_other_ranks_after_one_is_killed(spec, before, after, tmp_path):
    with launch(before, *solver_options(tmp_path, spec, 10**9)) as job:
        wait_until(lambda: (tmp_path / "latest.safetensors").exists() or job.poll() is not None)
        assert job.poll() is None, job.stdout.read()
        assert_loopback_only(job.pid)
        members = family(job.pid)
        psutil.Process(job.pid).children()[-1].kill()
        job.communicate(timeout=PATIENCE)
    wait_until(lambda: not any(map(is_alive, members)))

    # A rank that dies during a later checkpoint leaves partial files. A restart must ignore them.
    step = dv.load(tmp_path / "latest.safetensors")["step"]
    for later, rank in itertools.product((step + 4, step + 8), range(before - 1)):
        (tmp_path / f"step-{later}-rank-{rank}.safetensors").write_bytes(b"unfinished")

    printed = finish(after, *solver_options(tmp_path, spec, step + 5))
    assert f"resuming at step {step}, which {before} ranks saved" in printed
    assert_same(np.load(tmp_path / "final.npy"), reference(step + 5))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
