"""Builds devferry into `build/check-gpu`, without a network, and puts it on `PYTHONPATH`."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from check_gpu import ROOT, children
from check_gpu.report import Failure, Report
from check_gpu.wheels import WHEELS, requirements

FOLDER = ROOT / "build" / "check-gpu"
# Kept between runs, because reinstalling their headers would make the build start again.
REQUIREMENTS = FOLDER / "requirements"
PACKAGE = FOLDER / "package"

PIP_INSTALL = [sys.executable, "-m", "pip", "install", "--no-index", "--disable-pip-version-check"]

# Without a context or NVRTC, this gives one error where the tests would give thousands.
FIRST_KERNEL = """
import sys
import devferry as dv

assert dv.__path__[0].startswith(sys.argv[1]), f"another devferry was imported: {dv.__path__}"
array = dv.zeros(1, "i4", device="cuda:0")
dv.jit("def store(a): a[0] = 7")[1, 1](array)
assert array.item() == 7
"""


class _Stopped(Exception):
    """A step has failed or run out of time, and the report says so."""


class _Build:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.report = Report()

    def step(self, name: str, command: Sequence[str | Path], remedy: str = "") -> str:
        status, output = children.run(command, self.deadline)
        if status == 0:
            return output
        if status is None:
            self.report.unfinished.append(f"{name}; the next run continues the build")
        else:
            lines = output.strip().splitlines() or [children.describe_exit(status)]
            errors = [line for line in lines if "error" in line.lower()]
            self.report.failures.append(Failure("FAILED", name, (errors or lines[-1:])[0], output))
            self.report.notes += filter(None, [remedy])
        raise _Stopped

    def supply_requirements(self) -> None:
        """Install those that the interpreter lacks, or has in an unsuitable version."""
        plan = FOLDER / "plan.json"
        links = [f"--find-links={WHEELS}"] if WHEELS.is_dir() else []
        self.step(
            "finding the requirements",
            [*PIP_INSTALL, "--quiet", "--dry-run", f"--report={plan}", *links, *requirements()],
            "where there is a network, run `scripts/check-gpu --download`, and bring "
            f"{WHEELS.relative_to(ROOT)} along",
        )
        missing = [
            each["download_info"]["url"] for each in json.loads(plan.read_bytes())["install"]
        ]
        if missing:
            self.step(
                "installing the requirements",
                [*PIP_INSTALL, "--no-deps", "--upgrade", f"--target={REQUIREMENTS}", *missing],
            )

    def compile(self) -> None:
        # CMake would prefer the interpreter's own nanobind to one in REQUIREMENTS.
        nanobind = self.step("finding nanobind", [sys.executable, "-m", "nanobind", "--cmake_dir"])
        settings = {
            "build-dir": FOLDER / "cmake",
            "cmake.define.nanobind_DIR": nanobind.splitlines()[-1],
            "cmake.define.DEVFERRY_TESTS": "ON",
            "cmake.define.CMAKE_DISABLE_FIND_PACKAGE_GTest": "ON",
        }
        options = [f"--config-settings={name}={value}" for name, value in settings.items()]
        options += ["--no-deps", "--no-build-isolation", f"--target={PACKAGE}"]
        self.step("compiling", [*PIP_INSTALL, *options, ROOT])


def _prepare_folder() -> None:
    """Keep an earlier build only if it had the same interpreter and requirements."""
    stamp = FOLDER / "built-with"
    identity = "\n".join([str(ROOT), sys.executable, sys.version, *requirements()])
    if not stamp.exists() or stamp.read_text() != identity:
        shutil.rmtree(FOLDER, ignore_errors=True)
    shutil.rmtree(PACKAGE, ignore_errors=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    stamp.write_text(identity)


def build(deadline: float) -> Report:
    """Bring the build up to date, and run one kernel with it."""
    _prepare_folder()
    paths = [str(PACKAGE), str(REQUIREMENTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ["DEVFERRY_CACHE_DIR"] = str(PACKAGE / "kernel-cache")
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(len(os.sched_getaffinity(0))))
    work = _Build(deadline)
    try:
        work.supply_requirements()
        work.compile()
        work.step("the first kernel", [sys.executable, "-c", FIRST_KERNEL, PACKAGE])
    except _Stopped:
        return work.report
    return Report(passed=1)
