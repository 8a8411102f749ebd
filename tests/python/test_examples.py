"""The programs under examples/."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from support import ROOT, assert_handoff_passed, noise, ramp, run, without_drivers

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


def test_cpp_example_builds_against_the_installed_library(targets, tmp_path):
    # The development environment has its own CMake and Ninja.
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    staged, prefix, build = tmp_path / "staged", tmp_path / "prefix", tmp_path / "build"
    library = ROOT / "build" / "dev"
    run("cmake", "--install", library, "--component", "library", "--prefix", staged, env=env)
    staged.rename(prefix)  # An installation may be moved.
    source = ROOT / "examples" / "cpp"
    run("cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", env=env)
    run("cmake", "--build", build, env=env)
    for device in targets:
        if device.backend != "delayed":  # The installed library has no test back end.
            assert run(build / "transpose", device) == f"{device}: 2 5 3 6\n"
