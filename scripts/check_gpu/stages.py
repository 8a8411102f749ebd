"""The stages that follow the build, the most telling first."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

from check_gpu import ROOT
from check_gpu.machine import installed_peers
from check_gpu.measuring import run_benchmark
from check_gpu.report import Report
from check_gpu.testing import Options, Suite, run_suites

CUDA_TESTS = ROOT / "tests" / "python" / "backends" / "cuda"
CONFORMANCE = "tests/python/conformance"
# Each worker has its own CUDA context, and they take turns on the GPU.
WORKERS = max(1, min(len(os.sched_getaffinity(0)) // 2, 8))


@dataclass(frozen=True)
class Stage:
    """`reserved_seconds` is the time that earlier stages must leave for this one."""

    purpose: str
    reserved_seconds: int
    test_seconds: int
    run: Callable[[Options], Report]


def _files(*names: str) -> list[str]:
    return [str(CUDA_TESTS / f"test_cuda_{name}.py") for name in names]


def _tests(*suites: Suite) -> Callable[[Options], Report]:
    return functools.partial(run_suites, suites)


def _torch(name: str, allocator: str | None) -> Suite:
    """PyTorch chooses its allocator when it is imported, so each one needs its own process."""
    settings = {"PYTORCH_CUDA_ALLOC_CONF": allocator, "PYTORCH_ALLOC_CONF": None}
    return Suite(name, [*_files("torch", "programs"), "-k", "torch"], settings)


def _cupy(name: str, keywords: str) -> Suite:
    return Suite(name, [*_files("cupy", "programs"), "-k", keywords])


def _other_peers() -> Suite:
    """`make test` requires NVIDIA's clients, so their tests cannot skip themselves."""
    has_clients = installed_peers().keys() >= {"numba.cuda", "cuda.bindings", "cuda.core"}
    return Suite("others", _files("libraries") + (_files("clients") if has_clients else []))


_PEER_FILES = _files("programs", "torch", "cupy", "jax", "libraries", "clients")
_SHARING_FILES = [*_files("sharing"), f"{CONFORMANCE}/exchange/test_sharing.py"]
_DRIVER_FILES = sorted(
    {str(each) for each in CUDA_TESTS.glob("test_cuda_*.py")} - {*_PEER_FILES, *_SHARING_FILES}
)
_OTHER_CONFORMANCE = [
    CONFORMANCE,
    f"--ignore={CONFORMANCE}/copies",
    f"--ignore={_SHARING_FILES[1]}",
]

# Asking for more managed memory than is free can hang a GPU. One test asks for a petabyte, and only
# the check that it tests keeps that request from the driver.
_SAFE = ["-k", "not ipython and not (test_past_the_cap and cuda and shared)"]

STAGES = {
    "libraries": Stage(
        "unsynchronized PyTorch, CuPy and JAX programs, and the other peers",
        60,
        60,
        _tests(
            _torch("PyTorch", None),
            _cupy("CuPy", "cupy and not async_pool"),
            Suite("JAX", _files("jax")),
            _other_peers(),
        ),
    ),
    "ordering": Stage(
        "streams, contexts and exchange, against the raw driver",
        40,
        30,
        _tests(Suite("driver", _DRIVER_FILES, workers=min(WORKERS, 3))),
    ),
    "allocators": Stage(
        "the programs again, with expandable segments, cudaMallocAsync and CuPy's async pool",
        40,
        60,
        _tests(
            _torch("expandable segments", "expandable_segments:True"),
            _torch("cudaMallocAsync", "backend:cudaMallocAsync"),
            _cupy("CuPy async pool", "async_pool"),
        ),
    ),
    "sharing": Stage(
        "memory that is shared between processes, some of which are killed",
        30,
        60,
        _tests(Suite("sharing", _SHARING_FILES, workers=min(WORKERS, 4))),
    ),
    "copies": Stage(
        "the conformance tests of copies, which cover every copy kernel",
        30,
        90,
        _tests(Suite("copies", [f"{CONFORMANCE}/copies", *_SAFE], workers=WORKERS)),
    ),
    "benchmark": Stage(
        "benchmarks/gpu.py, with its targets",
        120,
        60,
        functools.partial(
            run_benchmark,
            [
                "permutations",
                "transfers",
                "checkpoints",
                "narrow",
                "conversions",
                "plans",
                "fills",
                "allocation",
            ],
        ),
    ),
    "conformance": Stage(
        "the rest of the conformance suite",
        60,
        150,
        _tests(
            Suite(
                "conformance",
                [*_OTHER_CONFORMANCE, *_SAFE],
                workers=WORKERS,
            )
        ),
    ),
}


def allowance(names: list[str], seconds_left: float) -> float:
    """Return how long the first of these stages may take.

    It gets what the others have not reserved. If time is too short for that, all of them shrink in
    proportion.
    """
    own, *later = (STAGES[name].reserved_seconds for name in names)
    return max(seconds_left - sum(later), seconds_left * own / (own + sum(later)))
