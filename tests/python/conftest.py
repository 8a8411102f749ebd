"""Chooses the target devices. A test's argument names decide which of them it runs on.

``device``    every target, as a ``Device``
``other``     every target again, so that with ``device`` it gives every ordered pair
``place``     every target in each of its kinds, as keywords: ``dv.zeros(3, "i4", **place)``
``queue``     a new ``Queue`` on ``device``

A target that is missing ends the run. It is never skipped.
"""

import os

# Drivers read these when they open, and child processes inherit them. PoCL shows two devices, and
# the second is driven as a discrete GPU would be.
os.environ.setdefault("POCL_DEVICES", "pthread pthread")
os.environ.setdefault("DEVFERRY_OPENCL_DISCRETE", "1")
os.environ.setdefault("DEVFERRY_TEST_BACKEND", "1")
os.environ.pop("DEVFERRY_DEVICE", None)

import pytest
from hypothesis import HealthCheck, settings

import devferry as dv
from raw_cuda import RawCuda

pytest.register_assert_rewrite("support")

DEFAULT_TARGETS = "cpu,opencl:0,opencl:1,delayed:0"
TARGETS = pytest.StashKey[list]()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "thorough", settings.get_profile("seeded"), derandomize=False, max_examples=1000
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--devices",
        default=DEFAULT_TARGETS,
        metavar="SPEC,...",
        help=f"the targets of the conformance suite (default: {DEFAULT_TARGETS})",
    )


def pytest_configure(config):
    # By default, pytest only warns about an exception in a thread or a finalizer.
    for name in ("PytestUnhandledThreadExceptionWarning", "PytestUnraisableExceptionWarning"):
        config.addinivalue_line("filterwarnings", f"error::pytest.{name}")


def pytest_report_header(config):
    return f"devferry targets: {config.getoption('devices')}"


def pytest_sessionstart(session):
    specs = session.config.getoption("devices").split(",")
    if not any("sycl" in spec for spec in specs):
        # Intel's runtime, if it is installed, is slow to load, and this run does not need it.
        os.environ.setdefault("OCL_ICD_VENDORS", "/etc/OpenCL/vendors")
    try:
        session.config.stash[TARGETS] = [dv.Device(spec.strip()) for spec in specs]
    except (dv.DeviceError, ValueError) as error:
        raise pytest.UsageError(f"a target is missing (see `make build`): {error}") from None


def pytest_generate_tests(metafunc):
    for name in ("device", "other"):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, metafunc.config.stash[TARGETS], ids=str)
    if "place" in metafunc.fixturenames:
        places = [
            pytest.param({"device": device, "kind": kind}, id=f"{device}-{kind}")
            for device in metafunc.config.stash[TARGETS]
            for kind in device.kinds
        ]
        metafunc.parametrize("place", places)


@pytest.fixture(scope="session", autouse=True)
def _own_kernel_cache(tmp_path_factory):
    os.environ["DEVFERRY_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernel-cache"))


@pytest.fixture(scope="session")
def targets(pytestconfig):
    return pytestconfig.stash[TARGETS]


@pytest.fixture
def queue(device):
    queue = dv.Queue(device)
    yield queue
    queue.synchronize()


@pytest.fixture(autouse=True)
def _forget_default_placement():
    yield
    dv.set_default()


@pytest.fixture(scope="session")
def _cuda_double(targets):
    driver = RawCuda() if any(device.backend == "cuda" for device in targets) else None
    return driver if driver and driver.is_double else None


@pytest.fixture(autouse=True)
def _break_no_cuda_rule(_cuda_double):
    """A destructor cannot report a failed driver call, so check the double's violation count."""
    before = _cuda_double and _cuda_double.count("violations")
    yield
    if _cuda_double:
        assert _cuda_double.count("violations") == before, _cuda_double.last_violation()
