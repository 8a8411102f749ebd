"""Each way to install gives a package that works outside the checkout. `make test-install`."""

import os
import shutil
import sys

import pytest

from support import ROOT, assert_handoff_passed, run

pytestmark = pytest.mark.install

BUILD_TIMEOUT = 1800
CHECK = """
import pathlib, sys
import devferry as dv

package = pathlib.Path(dv.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert any("class Array" in stub.read_text() for stub in package.glob("*.pyi"))
assert all(device.backend != "delayed" for device in dv.devices())
"""


def from_checkout(python, _):
    run(python, "-m", "pip", "install", ".", cwd=ROOT, timeout=BUILD_TIMEOUT)


def from_wheel(python, folder):
    run(python, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT, timeout=BUILD_TIMEOUT)
    (wheel,) = folder.glob("devferry-*.whl")
    run(python, "-m", "pip", "install", wheel)


def from_git(python, _):
    run(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}", timeout=BUILD_TIMEOUT)


@pytest.mark.parametrize("install", [from_checkout, from_wheel, from_git])
def test_installed_package_runs_the_example_and_has_stubs(install, tmp_path):
    run(os.environ.get("DEVFERRY_TEST_PYTHON", sys.executable), "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    install(python, tmp_path)
    shutil.copy(ROOT / "examples" / "handoff.py", tmp_path)
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": None}}
    run(python, "-c", CHECK, **outside)
    assert_handoff_passed(run(python, "handoff.py", **outside))
