"""The programs under examples/, and the C++ programs of each release."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import devferry as dv
from releases import RELEASES, read_files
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


def test_loaders_feed_a_trainer():
    printed = run(sys.executable, ROOT / "examples" / "image_batches.py")
    assert "40 batches from 2 loaders on cpu" in printed
    assert "last batch: intact" in printed


@pytest.mark.parametrize(
    "command", ["resume_torch.py", "resume_torch.py --unfused", "resume_flax.py"]
)
def test_training_resumes_bit_for_bit_in_a_new_process(command):
    name, *options = command.split()
    printed = run(sys.executable, ROOT / "examples" / name, *options, env={"HF_HUB_OFFLINE": "1"})
    uninterrupted, resumed = (line.split()[1] for line in printed.splitlines())
    assert (resumed, len(resumed)) == (uninterrupted, 64)


def cmake(*arguments):
    # The development environment has its own CMake and Ninja.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run("cmake", *arguments, env={"PATH": path})


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Where the library is installed."""
    folder = tmp_path_factory.mktemp("library")
    library, staged = ROOT / "build" / "dev", folder / "staged"
    cmake("--install", library, "--component", "library", "--prefix", staged)
    return staged.rename(folder / "prefix")  # An installation may be moved.


def build_project(files, prefix, folder):
    for name, text in files.items():
        (folder / name).write_text(text)
    cmake("-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    cmake("--build", folder / "build")
    return folder / "build"


def distinct_examples():
    """The C++ examples as they are now, and as each release had them if that differs."""
    editions = {"current": read_files(ROOT / "examples" / "cpp")}
    for release in RELEASES:
        if (files := read_files(release / "examples")) not in editions.values():
            editions[release.name] = files
    return [pytest.param(files, id=name) for name, files in editions.items()]


@pytest.fixture(scope="module", params=distinct_examples())
def build(request, prefix, tmp_path_factory):
    """The folder of the C++ examples, built against the installed library."""
    return build_project(request.param, prefix, tmp_path_factory.mktemp("cpp"))


DECLARATIONS_PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(declarations LANGUAGES CXX)
find_package(devferry {version} REQUIRED)
add_executable(declarations declarations.cpp)
target_link_libraries(declarations PRIVATE devferry::devferry)
"""


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_released_cpp_declaration_compiles_and_links(release, prefix, tmp_path):
    files = {
        "CMakeLists.txt": DECLARATIONS_PROJECT.format(version=release.name),
        "declarations.cpp": read_files(release)["declarations.cpp"],
    }
    assert run(build_project(files, prefix, tmp_path) / "declarations") == ""


def test_cpp_example_runs_on_each_target(build, targets):
    for device in targets:
        if device.backend != "delayed":  # The installed library has no test back end.
            assert run(build / "transpose", device) == f"{device}: 2 5 3 6\n"


def test_a_cpp_worker_writes_to_its_parents_array(build):
    if (build / "worker").exists():  # The first release had no such example.
        assert run(build / "worker") == "the worker wrote 1 2 3 4\n"
    else:
        assert "worker" not in (build.parent / "CMakeLists.txt").read_text()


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


@pytest.mark.parametrize("build", distinct_examples()[:1], indirect=True)
def test_cpp_and_python_see_the_fields_of_each_other_s_records(build, tmp_path):
    path = tmp_path / "records.safetensors"
    assert run(build / "records", path) == "id: int16 at 0\nrgb: uint8[3] at 2\n"
    assert dv.load(path).dtype == [("id", "i2"), ("rgb", "u1", (3,))]
    dv.save(path, np.zeros(2, [("when", ">M8[s]"), ("tags", "U2", (2, 3))]))
    assert run(build / "records", path) == "when: datetime64[s] at 0\ntags: U2[2, 3] at 8\n"


def triple_each(a):
    a[dv.lang.grid(1)] *= 3
