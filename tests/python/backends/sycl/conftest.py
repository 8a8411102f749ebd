"""These tests need `sycl:0`, dpctl and dpnp. `make test-sycl` installs them."""


def pytest_ignore_collect(config):
    return "sycl" not in config.getoption("devices") or None
