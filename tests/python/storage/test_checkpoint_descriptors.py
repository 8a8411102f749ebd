"""Saving to a path that names an open file descriptor, such as /dev/fd/3."""

import contextlib
import fcntl
import os
import pty
import subprocess
import sys
import tempfile

import pytest

import devferry as dv
from support import assert_same, ramp


@pytest.fixture(params=["linked", "unlinked", "nameless", "in memory"])
def file(request, tmp_path):
    with contextlib.ExitStack() as stack:
        if request.param == "in memory":
            yield stack.enter_context(open(os.memfd_create("state"), "r+b", 0))
        elif request.param == "nameless":
            yield stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=tmp_path))
        else:
            opened = stack.enter_context((tmp_path / "state").open("w+b", 0))
            if request.param == "unlinked":
                (tmp_path / "state").unlink()
            yield opened


@pytest.mark.parametrize("folder", ["/proc/self/fd", "/dev/fd", f"/proc/{os.getpid()}/fd"], ids=len)
@pytest.mark.parametrize("linked", [False, True])
def test_an_empty_file_is_written_itself(file, folder, linked, tmp_path):
    path = f"{folder}/{file.fileno()}"
    if linked:
        (tmp_path / "far").symlink_to(path)
        (path := tmp_path / "near").symlink_to("far")
    names = sorted(tmp_path.iterdir())
    dv.save(path, {"w": ramp(5)})
    assert_same(dv.load(path)["w"], ramp(5))
    assert sorted(tmp_path.iterdir()) == names
    dv.save(tmp_path / "ordinary", {"w": ramp(5)})
    assert file.read() == (tmp_path / "ordinary").read_bytes()


def test_what_a_file_holds_is_not_put_at_risk(file):
    path = f"/dev/fd/{file.fileno()}"
    dv.save(path, 1)
    with pytest.raises(ValueError, match=r"not empty.*truncate it"):
        dv.save(path, 2)
    assert dv.load(path) == 1
    file.truncate(0)
    dv.save(path, 2)
    assert dv.load(path) == 2


def test_a_failure_leaves_the_file_empty(file):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dv.save(f"/dev/fd/{file.fileno()}", ramp(5), progress=interrupt)
    assert file.read() == b""


def test_standard_output(file):
    code = "import devferry; devferry.save('/dev/stdout', 'saved')"
    subprocess.run([sys.executable, "-c", code], stdout=file, check=True)
    assert dv.load(f"/dev/fd/{file.fileno()}") == "saved"


def test_descriptors_that_cannot_take_a_file():
    ends = [*os.pipe(), *pty.openpty(), os.open(os.devnull, os.O_WRONLY)]
    for end in ends:
        with pytest.raises(ValueError, match="not a regular file"):
            dv.save(f"/dev/fd/{end}", 1)
    for end in ends:
        os.close(end)
    with pytest.raises(FileNotFoundError):
        dv.save(f"/dev/fd/{ends[0]}", 1)
    with open(os.memfd_create("sealed", os.MFD_ALLOW_SEALING)) as sealed:
        fcntl.fcntl(sealed, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
        with pytest.raises(PermissionError):
            dv.save(f"/dev/fd/{sealed.fileno()}", 1)
        assert sealed.read() == ""


def test_a_name_in_an_open_folder_is_replaced_as_any_other(tmp_path):
    folder = os.open(tmp_path, os.O_RDONLY)
    for value in (1, 2):
        dv.save(f"/dev/fd/{folder}/state", value)
    os.close(folder)
    assert (os.listdir(tmp_path), dv.load(tmp_path / "state")) == (["state"], 2)
