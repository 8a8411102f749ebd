"""These tests need `cuda:0`. Files named `test_double_*` need it to be the driver double's."""

import os

import pytest

from raw_cuda import RawCuda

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
