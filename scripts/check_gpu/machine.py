"""The GPUs and the other libraries that this machine has."""

import importlib.metadata
import json
import sys
import time
from dataclasses import dataclass

from check_gpu import children

# Each peer's module, and the distributions that may provide it.
PEERS = {
    "torch": ["torch"],
    "cupy": ["cupy", "cupy-cuda13x", "cupy-cuda12x"],
    "jax": ["jax-cuda13-plugin", "jax-cuda12-plugin"],
    "numba.cuda": ["numba-cuda"],
    "cuda.bindings": ["cuda-bindings"],
    "cuda.core": ["cuda-core"],
    "rmm": ["rmm", "rmm-cu13", "rmm-cu12"],
    "safetensors": ["safetensors"],
}

PROBE_SECONDS = 60
PROBE = """
import ctypes, json, sys

try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError as error:
    sys.exit(f"there is no NVIDIA driver: {error}")
count, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
if code != 0 or count.value == 0:
    sys.exit(f"the NVIDIA driver finds no GPU (CUDA error {code})")
driver.cuDriverGetVersion(ctypes.byref(version))
driver.cuDeviceGetName(name, len(name), 0)
is_double = hasattr(driver, "cudaDoubleCount")
print(json.dumps([count.value, name.value.decode(), version.value, is_double]))
"""


@dataclass(frozen=True)
class Gpus:
    """What the driver reports."""

    count: int
    name: str
    version: int
    is_double: bool

    @property
    def targets(self) -> str:
        """The value of pytest's `--devices`."""
        return ",".join(["cpu", *(f"cuda:{index}" for index in range(min(self.count, 2)))])

    def __str__(self) -> str:
        if self.is_double:
            return "the driver double, which is not a GPU"
        return (
            f"{self.count} x {self.name}, CUDA {self.version // 1000}.{self.version % 1000 // 10}"
        )


def find_gpus() -> Gpus:
    """Ask the driver, in a child process. Exits if there is no GPU."""
    status, output = children.run([sys.executable, "-c", PROBE], time.monotonic() + PROBE_SECONDS)
    if status is None:
        sys.exit(f"check-gpu: the NVIDIA driver did not start within {PROBE_SECONDS} s")
    if status != 0:
        sys.exit(f"check-gpu: {output.strip()}")
    return Gpus(*json.loads(output.splitlines()[-1]))


def refuse_editable_install() -> None:
    """Exit if an import hook would hide the new build."""
    for installed in importlib.metadata.distributions(name="devferry"):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            sys.exit(
                f"check-gpu: {sys.executable} has an editable devferry, which would be tested in "
                "place of the new build; set PYTHON to another interpreter"
            )


def installed_peers() -> dict[str, str]:
    """Map the module of each installed peer to its distribution and version."""
    return {
        module: f"{name} {found.version}"
        for module, names in PEERS.items()
        for name in names
        for found in importlib.metadata.distributions(name=name)
    }


def describe_peers() -> str:
    """Return two lines: the peers that are installed, and those that are not."""
    installed = installed_peers()
    missing = [module for module in PEERS if module not in installed]
    return (
        f"peers: {', '.join(installed.values()) or 'none'}\n"
        f"missing peers: {', '.join(missing) or 'none'}"
    )


def preload_peers() -> None:
    """Start importing the peers, so that a cold disk does not use up the first test's time."""
    for module in installed_peers():
        children.Child([sys.executable, "-c", f"import {module}"])
