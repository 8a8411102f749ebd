"""The packages that the check needs, and `--download`. This file also runs on Python 3.6."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from check_gpu import ROOT

WHEELS = ROOT / "build" / "check-gpu-wheels"

# pip does not infer the older manylinux tags from a newer one.
PLATFORMS = [*(f"manylinux_2_{n}_x86_64" for n in range(28, 16, -1)), "manylinux2014_x86_64"]
DEFAULT_OPTIONS = {"--python-version": ["3.12"], "--platform": PLATFORMS}

# pip evaluates markers for the Python that runs it, so it can miss what an older one needs.
BACKPORTS = ["exceptiongroup", "tomli", "typing-extensions"]


def requirements() -> "list[str]":
    """Return what building, importing and testing devferry need, except CMake and the compiler."""
    project = (ROOT / "pyproject.toml").read_text()
    lists = re.findall(r"^(?:requires|dependencies) = \[(.*?)\]$", project, re.M | re.S)
    for_tests = ["pytest>=8", "hypothesis", "cloudpickle", "ml_dtypes>=0.7"]
    return [*re.findall(r'"([^"]+)"', " ".join(lists)), *for_tests]


def with_defaults(options: "list[str]") -> "list[str]":
    """Add each default that `options` does not override."""
    given = {option.partition("=")[0] for option in options}
    missing = [name for name in DEFAULT_OPTIONS if name not in given]
    return [f"{name}={value}" for name in missing for value in DEFAULT_OPTIONS[name]] + options


def download(options: "list[str]") -> int:
    """Fill `WHEELS`, and return pip's exit status. Each wheel replaces its other versions."""
    WHEELS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WHEELS.parent) as folder:
        pip = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", folder]
        status = subprocess.call([*pip, *with_defaults(options), *requirements(), *BACKPORTS])
        if status != 0:
            return status
        for wheel in list(Path(folder).glob("*.whl")):
            for old in list(WHEELS.glob(wheel.name.partition("-")[0] + "-*.whl")):
                old.unlink()
            wheel.rename(WHEELS / wheel.name)
    size = sum(wheel.stat().st_size for wheel in WHEELS.iterdir())
    print(f"check-gpu: {WHEELS.relative_to(ROOT)} holds {size / 2**20:.0f} MiB")
    return 0


if __name__ == "__main__":
    sys.exit(download(sys.argv[1:]))
