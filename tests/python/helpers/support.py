"""Helpers that many tests use."""

import functools
import gc
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np

import devferry as dv

HELPERS = Path(__file__).resolve().parent
ROOT = HELPERS.parents[2]

PADDED = np.dtype(
    {"names": ["a", "b"], "formats": ["u1", "<f4"], "offsets": [1, 4], "itemsize": 12}
)
NESTED = np.dtype([("id", "<i2"), ("point", [("x", "<f4"), ("y", "<f8")]), ("rgb", "u1", (3,))])
NUMBERS = [
    *map(np.dtype, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]),
    *map(np.dtype, ["f2", "f4", "f8", "c8", "c16"]),
]
DTYPES = [
    *NUMBERS,
    *map(np.dtype, ["longdouble", "S5", "U3", "V7", "M8[ns]", "m8[s]"]),
    *map(np.dtype, [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]),
    PADDED,
    NESTED,
]

# Views of an array of shape (4, 5, 6), written so that they work for both NumPy and devferry.
VIEWS = {
    "whole": lambda a: a[...],
    "interior": lambda a: a[1:-1, 1:-1, 1:-1],
    "face": lambda a: a[:, :, 0],
    "stepped": lambda a: a[::2, 1::2, ::3],
    "reversed": lambda a: a[::-1, :, ::-1],
    "transposed": lambda a: a.T,
    "permuted": lambda a: a.transpose(1, 2, 0)[1:],
    "element": lambda a: a[1, 2, 3, ...],
    "empty": lambda a: a[:, 2:2],
}


class DlpackOnly:
    """Hides every protocol of an array but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def ramp(*shape, dtype="i4"):
    """0, 1, 2 and so on, in C order."""
    return np.arange(math.prod(shape)).astype(dtype).reshape(shape)


def noise(shape, dtype="u1", seed=0):
    """Writable elements made of random bytes."""
    dtype = np.dtype(dtype)
    nbytes = int(np.prod(shape)) * dtype.itemsize
    return np.ndarray(shape, dtype, bytearray(np.random.default_rng(seed).bytes(nbytes)))


def assert_same(actual, expected):
    """Checks shape, dtype and bits, ignoring padding. `actual` may be on a device."""
    actual = actual.get() if isinstance(actual, dv.Array) else actual
    assert isinstance(actual, np.ndarray)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.names:
        for name in expected.dtype.names:
            assert_same(actual[name], expected[name])
    elif actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual, expected)
        raise AssertionError("the values are equal, but their bits differ")


def assert_placed(obj, device, kind):
    assert (obj.device, obj.kind) == (device, kind)


def assert_handoff_passed(printed):
    """`printed` is the output of examples/handoff.py."""
    assert "GB/s" in printed
    assert "times sooner" in printed or "not shared: 'device' memory of" in printed
    assert "which compiled 0 programs" in printed
    assert [line.split()[0] for line in printed.splitlines() if line.endswith(": ok")] == [
        "values",
        "aliasing",
        "stencil",
    ]


def is_discrete(device):
    """Whether this OpenCL or SYCL device has its shared-host-memory shortcuts switched off."""
    chosen = os.environ.get(f"DEVFERRY_{device.backend.upper()}_DISCRETE", "").split(",")
    return "all" in chosen or str(device).rpartition(":")[2] in chosen


def host_can_reach(device, kind):
    if device.backend == "cpu" or kind == "host":
        return True
    return kind == "shared" and not (device.backend == "opencl" and is_discrete(device))


def has_address(device, kind):
    return kind != "device" or device.backend not in ("opencl", "delayed")


def keeps_binaries(device):
    """dpctl returns no binaries, so every process that uses `sycl` compiles its kernels."""
    return device.backend != "sycl"


def elsewhere(device):
    """A device that is not `device`, and has the kind "device"."""
    return dv.Device("delayed:1" if str(device) != "delayed:1" else "cpu")


@functools.cache
def _brake():
    # A `cpu` queue waits for each write to the delayed device in turn, so the delays add up.
    return dv.Queue("cpu"), dv.Buffer(1, device="delayed:1")


def late_event():
    """An event of a `cpu` queue, which is done only after some milliseconds."""
    brake, scratch = _brake()
    for _ in range(20):
        scratch.copy_from_host(b"x", queue=brake)
    return brake.record()


@functools.cache
def _spinner(backend):
    """A kernel that only takes time, and the argument that makes it take about 50 milliseconds."""
    if backend == "cuda":
        source = """__global__ void spin(long long cycles) {
            for (const long long start = clock64(); clock64() - start < cycles;) {}
        }"""
        return dv.Kernel(source, "spin", "void(int64)", language="cuda"), 100_000_000
    source = "__kernel void spin(long steps) { for (volatile long i = 0; i < steps; ++i) {} }"
    return dv.Kernel(source, "spin", "void(int64)", language="opencl"), 30_000_000


def stall(queue):
    """Holds `queue` back for some milliseconds, so that a missing wait gives wrong values.

    A CUDA or SYCL queue would wait for an event on its feeder thread, where other libraries cannot
    see it. So there a kernel holds the stream itself. `queue` may be another library's CUDA stream.
    """
    backend = queue.device.backend if isinstance(queue, dv.Queue) else "cuda"
    if backend in ("cuda", "sycl"):
        spin, amount = _spinner(backend)
        spin[1, 1, queue](amount)
    else:
        queue.wait(late_event())


def is_freed(reference):
    gc.collect()
    return reference() is None


def run(*command, env=None, cwd=None, stdin=None, timeout=300):
    """Runs a command, which must succeed, and returns what it printed.

    `env` overrides the current environment. A value of None removes that variable.
    """
    merged = {
        name: value for name, value in (os.environ | (env or {})).items() if value is not None
    }
    done = subprocess.run(
        [str(word) for word in command],
        env=merged,
        cwd=cwd,
        input=stdin,
        capture_output=True,
        timeout=timeout,
        check=False,
    )
    output, errors = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    assert done.returncode == 0, f"exit status {done.returncode}\n{output}\n{errors}"
    return output


def run_python(code, *arguments, **options):
    """Runs `code` in a new interpreter that has imported os, pickle, sys, np and dv."""
    prelude = "import os, pickle, sys\nimport numpy as np\nimport devferry as dv\n"
    return run(sys.executable, "-c", prelude + textwrap.dedent(code), *arguments, **options).strip()


def without_drivers(empty_folder):
    """An `env` for `run` in which OpenCL and the test back end have no devices."""
    return {"OCL_ICD_VENDORS": str(empty_folder), "DEVFERRY_TEST_BACKEND": None}
