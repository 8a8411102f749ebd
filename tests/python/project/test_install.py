"""Each way to install gives a package that works outside the checkout.

`make test-install` runs these tests, on the sdist and the wheel that `make wheel` leaves in dist/.
"""

import os
import re
import shutil
import sys
import sysconfig
import tarfile
import zipfile

import pytest

from support import ROOT, assert_handoff_passed, run, without_drivers

pytestmark = pytest.mark.install

BUILD_TIMEOUT = 1800
EXTENSION = "devferry/_core" + sysconfig.get_config_var("EXT_SUFFIX")
CHECK = """
import pathlib, sys
import devferry as dv

package = pathlib.Path(dv.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert any("class Array" in stub.read_text() for stub in package.glob("*.pyi"))
assert all(device.backend != "delayed" for device in dv.devices())
"""


def distribution(pattern):
    found = list((ROOT / "dist").glob(pattern))
    assert len(found) == 1, f"expected one dist/{pattern}, found {found}; run `make wheel`"
    return found[0]


@pytest.fixture
def sdist():
    return distribution("devferry-*.tar.gz")


@pytest.fixture
def wheel():
    return distribution("devferry-*-manylinux*.whl")


def tracked_files(*paths):
    return set(run("git", "ls-files", *paths, cwd=ROOT).splitlines())


def new_environment(folder, interpreter):
    run(interpreter, "-m", "venv", folder / "venv")
    return folder / "venv" / "bin" / "python"


def install_from_source(source, folder, **options):
    python = new_environment(folder, os.environ.get("DEVFERRY_TEST_PYTHON", sys.executable))
    # --no-cache-dir stops pip from reusing a wheel that it built in an earlier run.
    run(python, "-m", "pip", "install", "--no-cache-dir", source, timeout=BUILD_TIMEOUT, **options)
    return python


def assert_package_works(python, folder):
    shutil.copy(ROOT / "examples" / "handoff.py", folder)
    env = {"PYTHONPATH": None}
    # This variable would add the test back end's device, if the package contained that back end.
    run(python, "-c", CHECK, cwd=folder, env=env | {"DEVFERRY_TEST_BACKEND": "1"})
    assert_handoff_passed(run(python, "handoff.py", cwd=folder, env=env))
    (folder / "no-drivers").mkdir()
    env |= without_drivers(folder / "no-drivers")
    assert_handoff_passed(run(python, "handoff.py", cwd=folder, env=env))


def test_sdist_holds_the_tracked_files_and_nothing_else(sdist):
    with tarfile.open(sdist) as archive:
        files = {member.name.partition("/")[2] for member in archive if not member.isdir()}
    assert files == {"PKG-INFO"} | {name for name in tracked_files() if not name.startswith(".")}


def test_wheel_holds_the_package_and_licences_and_nothing_else(wheel):
    """If the extension linked a driver, auditwheel would bundle it and this test would fail."""
    with zipfile.ZipFile(wheel) as archive:
        files = {member.filename for member in archive.infolist() if not member.is_dir()}
    metadata = {name for name in files if ".dist-info/" in name}
    package = {name.removeprefix("python/") for name in tracked_files("python")}
    assert files - metadata == package | {EXTENSION}
    licences = {name.partition("/licenses/")[2] for name in metadata if "/licenses/" in name}
    assert licences == tracked_files("LICENSE", "licenses")


def test_auditwheel_agrees_with_the_tag_of_the_wheel(wheel):
    report = " ".join(run("auditwheel", "show", wheel).split())
    verdict = re.search(r'is consistent with the following platform tag: "(manylinux\w+)"', report)
    assert verdict, report
    assert verdict[1] in wheel.name


def test_extension_in_the_wheel_is_stripped(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        sections = run("readelf", "--sections", "--wide", archive.extract(EXTENSION, tmp_path))
    assert ".dynsym" in sections
    assert ".symtab" not in sections
    assert ".debug_" not in sections


def test_install_from_the_wheel(wheel, tmp_path):
    # The wheel fits only the Python version that built it, so DEVFERRY_TEST_PYTHON does not apply.
    python = new_environment(tmp_path, sys.executable)
    run(python, "-m", "pip", "install", "--only-binary=:all:", wheel)
    assert_package_works(python, tmp_path)


def test_install_from_the_sdist(sdist, tmp_path):
    assert_package_works(install_from_source(sdist, tmp_path), tmp_path)


def test_install_from_the_checkout(tmp_path):
    # pip builds a checkout in place, so ccache must make paths relative to the checkout.
    python = install_from_source(".", tmp_path, cwd=ROOT, env={"CCACHE_BASEDIR": str(ROOT)})
    assert_package_works(python, tmp_path)


def test_install_from_a_git_url(tmp_path):
    assert_package_works(install_from_source(f"git+{ROOT.as_uri()}", tmp_path), tmp_path)
