"""These tests need `cuda:0`. Files named `test_double_*` need it to be the driver double's."""

import os
import sys
import types

import pytest

from raw_cuda import RawCuda
from raw_library import StandInStream

# By default JAX takes three quarters of the GPU's memory when it starts.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

pytest.register_assert_rewrite("cuda_peers")


def pytest_ignore_collect(config):
    return "cuda" not in config.getoption("devices") or None


@pytest.fixture
def cuda():
    """The driver, with the first GPU's primary context current."""
    driver = RawCuda()
    with driver.context():
        yield driver


@pytest.fixture(params=["torch", "cupy"])
def library(request, monkeypatch):
    """A stand-in for the few functions by which devferry finds that library's current stream."""
    library = types.SimpleNamespace(current=StandInStream(0), name=request.param)
    modules = {
        "torch": {
            "torch.cuda": {
                "is_initialized": lambda: True,
                "current_stream": lambda *_: library.current,
            },
            "torch.version": {"hip": None},
        },
        "cupy": {"cupy.cuda": {"get_current_stream": lambda *_: library.current}},
    }
    for name, contents in modules[request.param].items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**contents))
    return library
