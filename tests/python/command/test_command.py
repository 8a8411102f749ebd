"""The `devferry` command."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import devferry as dv
from checkpoint_files import entry, flip, join
from devferry._command import main
from support import ramp, run, without_drivers


@pytest.fixture
def command(capsys):
    def call(*arguments):
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return (
            status,
            json.loads(printed.out) if "--json" in arguments else printed.out,
            printed.err,
        )

    return call


@pytest.fixture
def path(tmp_path):
    path, weights = tmp_path / "state.safetensors", ramp(300, 4, dtype="f4")
    tree = {"model": {"w": weights, "row": weights[1]}, "step": [7], "k": dv.jit("def f(a): pass")}
    dv.save(path, tree, metadata={"run": "a"})
    return path


def test_it_is_installed_and_says_why_a_back_end_is_missing(tmp_path):
    printed = run(Path(sys.executable).with_name("devferry"), "info", env=without_drivers(tmp_path))
    present, missing = printed.split("MISSING")
    assert "\ncpu " in present
    assert "install a driver" in next(
        line for line in missing.splitlines() if line.startswith("opencl")
    )


def test_info(command, targets):
    status, report, _ = command("--json", "info")
    kinds = {device["spec"]: tuple(device["kinds"]) for device in report["devices"]}
    assert status == 0
    assert kinds.items() >= {str(device): device.kinds for device in targets}.items()


def test_inspect(command, path):
    status, printed, _ = command("inspect", path)
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert (status, lines[1]) == (0, "metadata run: a")
    assert "with checksums" in lines[0]
    assert lines[3:8] == [
        "model dict of 2",
        "w float32 (300, 4) 4.7 KiB cpu",
        "row float32 (4,) 16 B cpu view of model.w from byte 16, strides (4,)",
        "step list of 1",
        "0 7",
    ]
    assert lines[8].startswith("k kernel")
    nodes = {node["name"]: node for node in command("inspect", path, "--json")[1]["tree"]}
    assert (nodes["model.w"]["shape"], nodes["model.w"]["nbytes"]) == ([300, 4], 4800)
    assert nodes["model.row"]["shares"] == nodes["model.w"]["shares"] == "model.w"


def test_inspect_shows_what_cannot_be_loaded(command, path):
    path.write_bytes(join({"q": entry("F4", [2, 4], 0, 4)}, bytes(4)))
    assert command("inspect", path)[1].split()[-6:] == ["q", "F4", "(2,", "4)", "4", "B"]


def test_verify(command, path):
    status, printed, errors = command("verify", path)
    assert (status, "every checksum matches" in printed, errors) == (0, True, "")
    flip(path, -1)
    status, report, errors = command("verify", "--json", path)
    assert (status, report["ok"]) == (1, False)
    assert "'k' is damaged" in report["error"] in errors
    safetensors.numpy.save_file({"t": ramp(2)}, path)
    assert "no checksums" in command("verify", path)[1]
    assert command("verify", "--json", path)[1]["checksums"] is False


def test_exit_codes(command, path):
    assert command("verify", path.with_name("absent"))[0] == 3
    assert command("bench", "--device", "cpu:7")[0] == 3
    assert command("bench", "--device", "cpu:x")[0] == 2
    np.save(path.with_name("a.npy"), ramp(1))
    assert command("inspect", path.with_name("a.npy"))[0] == 1
    for arguments in ([], ["inspect"], ["bench", "--size", "0"]):
        with pytest.raises(SystemExit, match="2"):
            command(*arguments)


def test_names_are_printed_as_text(command, path):
    name = "é\x1b[2J\n\x9b\u202e"
    dv.save(path, {name: ramp(1), "text": name}, metadata={name: name})
    flip(path, -1)
    for arguments in (["inspect"], ["verify"]):
        printed = "".join(command(*arguments, path)[1:])
        assert r"é\x1b[2J" in printed
        assert printed.replace("\n", "").isprintable()
    assert command("inspect", "--json", path)[1]["metadata"] == {name: name}
    printed = run(
        sys.executable, "-m", "devferry", "inspect", path, env={"PYTHONIOENCODING": "ascii"}
    )
    assert r"\xe9\x1b[2J\n" in printed


def test_bench(command, device):
    status, report, _ = command("bench", "--json", "--size", "1", "--device", device)
    assert (status, {result["device"] for result in report["results"]}) == (0, {str(device)})
    rates = report["results"][0]["bytes_per_second"]
    assert list(rates) == ["upload", "download", "copy", "transpose"]
    assert min(rates.values()) > 0
    assert "DOWNLOAD" in command("bench", "--size", "1", "--device", "cpu")[1]


def test_long_work_shows_a_bar_only_on_a_terminal():
    code = """
import time
from devferry._command.terminal import progress_bar
with progress_bar("verifying", "B") as advance:
    time.sleep(0.7)
    advance(1, 2)
"""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run([sys.executable, "-c", code], stderr=theirs, check=True)
    os.close(theirs)
    assert b"verifying:  50%" in os.read(ours, 4096)
    os.close(ours)
    piped = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert piped.stderr == b""
