"""The programs under examples/."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import devferry as dv
from support import (
    NESTED,
    ROOT,
    assert_handoff_passed,
    assert_same,
    noise,
    ramp,
    run,
    without_drivers,
)

HANDOFF = ROOT / "examples" / "handoff.py"


def test_handoff_needs_no_arguments_and_no_driver(tmp_path):
    assert_handoff_passed(run(sys.executable, HANDOFF, env=without_drivers(tmp_path)))


def test_handoff_takes_a_file_and_a_device(device, tmp_path):
    np.save(tmp_path / "input.npy", ramp(5, 6, 7))
    printed = run(sys.executable, HANDOFF, tmp_path / "input.npy", device)
    assert_handoff_passed(printed)
    assert f"in the worker, on {device}" in printed
    assert "840 bytes" in printed


@pytest.mark.parametrize(
    "host",
    [np.float32(1), ramp(2, 9, dtype=">i2").T, noise(5, "u1,f8")],
    ids=["scalar", "big-endian-fortran", "records"],
)
def test_handoff_takes_unusual_arrays(host, tmp_path):
    np.save(tmp_path / "input.npy", host)
    assert_handoff_passed(run(sys.executable, HANDOFF, tmp_path / "input.npy"))


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """The folder of the C++ examples, built against an installed library."""
    tmp_path = tmp_path_factory.mktemp("cpp")
    # The development environment has its own CMake and Ninja.
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    staged, prefix, build = tmp_path / "staged", tmp_path / "prefix", tmp_path / "build"
    library = ROOT / "build" / "dev"
    run("cmake", "--install", library, "--component", "library", "--prefix", staged, env=env)
    staged.rename(prefix)  # An installation may be moved.
    source = ROOT / "examples" / "cpp"
    run("cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", env=env)
    run("cmake", "--build", build, env=env)
    return build


def test_cpp_example_runs_on_each_target(build, targets):
    for device in targets:
        if device.backend != "delayed":  # The installed library has no test back end.
            assert run(build / "transpose", device) == f"{device}: 2 5 3 6\n"


def test_cpp_and_python_read_each_other_s_checkpoints(build, tmp_path):
    path = tmp_path / "state.safetensors"
    assert run(build / "resume", path) == "step 1\n"
    state = dv.load(path, trust_code=True)
    state["update"][4, 1](state["weights"])
    assert_same(state["weights"], np.full(4, 2, "f4"))

    triple = dv.jit("void(float32[:])")(triple_each)
    records, values = noise(3, NESTED.newbyteorder()), (2**70, -0.0, np.int8(3), {5: "é"})
    notes = {"tail": state["weights"][2:], "records": records, "values": values}
    dv.save(path, state | {"update": triple, "notes": notes})
    assert run(build / "resume", path) == "step 2\n"
    state = dv.load(path, trust_code=True)
    assert state["notes"]["tail"].get().tolist() == [6, 6]
    assert_same(state["notes"]["records"], records)
    assert repr(state["notes"]["values"]) == repr(values)


def triple_each(a):
    a[dv.lang.grid(1)] *= 3
