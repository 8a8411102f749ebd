"""Missing CUDA components and failing drivers. Each case runs in its own process."""

import pickle
import shutil
import textwrap

import pytest

import devferry as dv
from double_process import on_double
from raw_cuda import DOUBLE_FOLDER

MISSING = """
    assert "cuda" not in {device.backend for device in dv.devices()}
    assert dv.empty(1, "u1").device.backend != "cuda"
    print(cause(dv.DeviceError, lambda: dv.Device("cuda:0")))
"""


def test_no_driver(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # Hides a real driver.
    message = on_double(MISSING, tmp_path)
    assert "libcuda.so.1" in message
    assert "install the NVIDIA driver" in message


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"FAIL": "cuInit=34"}, "is the CUDA toolkit's stub"),
        ({"DEVICES": 0}, "finds no GPU"),
        ({"FAIL": "cuInit=999"}, "cannot start: CUDA_ERROR_UNKNOWN"),
        ({"VERSION": 11080}, "525 or newer"),
    ],
)
def test_an_unusable_driver(settings, expected):
    assert expected in on_double(MISSING, **settings)


def test_importing_opens_no_driver_and_listing_creates_no_context():
    on_double("""
        assert "libcuda" not in open("/proc/self/maps").read()
        assert {"cuda:0", "cuda:1"} <= set(map(str, dv.devices()))
        assert RawCuda().count("cuDevicePrimaryCtxRetain") == 0
    """)


def test_out_of_memory_is_recoverable():
    code = """
        pool = dv.Pool("cuda:0")
        dv.Buffer(6 << 20, allocator=pool)
        held = dv.Buffer(3 << 20, allocator=pool)  # Fits only once the pool has trimmed itself.
        print(cause(dv.OutOfMemoryError, lambda: dv.Buffer(7 << 20, device="cuda:0")))
        for kind in ("shared", "host"):
            assert kind in cause(MemoryError, lambda: dv.Buffer(9 << 20, device="cuda", kind=kind))
        assert_same(dv.to_device(ramp(9), device="cuda:0"), ramp(9))
    """
    message = on_double(code, MEMORY=8 << 20)
    assert "cuda:0 is out of memory: cannot allocate 7340032 bytes" in message
    assert "of 8388608 free" in message


def test_a_failed_transfer_is_reported_and_spoils_only_its_target():
    message = on_double("""
        spoiled, sound = (dv.to_device(ramp(9), device="cuda:0") for _ in range(2))
        with RawCuda().failing("cuMemcpyAsync", 999):
            print(cause(dv.DeviceError, lambda: spoiled.set(ramp(9))))
        cause(dv.DeviceError, spoiled.get)
        assert_same(sound, ramp(9))
    """)
    assert "cuda:0: a transfer failed: CUDA_ERROR_UNKNOWN" in message


@pytest.mark.parametrize("queue", ["None", "dv.Queue('cuda:0')"])
@pytest.mark.parametrize(
    ("call", "work"),
    [
        ("cuMemcpyAsync", "array.set(-ramp(600, 1000), queue=queue)"),
        ("cuLaunchKernel", "bump[1, 1, queue](array)"),
        ("cuLaunchKernel", "dv.copy(array, other.T, queue=queue)"),
        ("cuMemHostAlloc", "array[::-1].set(-ramp(1000, 600).T, queue=queue)"),
        ("cuMemAlloc_v2", "array[:, ::2].set(-ramp(600, 500), queue=queue)"),
    ],
)
def test_refused_work_leaves_its_destination_intact(call, work, queue):
    on_double(f"""
        queue, bump = {queue}, dv.jit("def bump(a): a[0, 0] += 1")
        array = dv.to_device(ramp(600, 1000), device="cuda:0", kind="device")
        other = dv.zeros((1000, 600), "i4", device="cuda:0")
        def work():
            {work}
            queue and queue.synchronize()
        with RawCuda().failing("{call}", 2):
            assert "memory" in cause(dv.Error, work).lower()
        assert_same(array, ramp(600, 1000))
        queue and queue.synchronize()
    """)


def test_everything_is_given_back():
    on_double("""
        def work():
            queue = dv.Queue("cuda:1")
            for kind in queue.device.kinds:
                dv.to_device(ramp(50, 60), queue=queue, kind=kind).T.copy(order="C", queue=queue)
            queue.synchronize()
            return [RawCuda().count(f"live_{what}") for what in ("allocations", "streams")]
        assert work() == work() == work()
        assert RawCuda().count("live_events") < 16
    """)


def without_nvrtc(code, folder):
    shutil.copy(DOUBLE_FOLDER / "libcuda.so.1", folder)
    (folder / "libnvrtc.so.12").touch()  # Hides a real NVRTC from the loader.
    hide = "os.environ['CUDA_HOME'] = os.devnull; dv._core.set_package_roots([])\n"
    return on_double(hide + textwrap.dedent(code), folder, VERSION=12040)


def test_without_nvrtc_a_kernel_needs_its_binary(tmp_path):
    """The binary was built under another driver version, and for an older GPU than cuda:1."""
    source = "def bump(a):\n    a[grid(1)] += 1\n"
    kernel = dv.jit(source)
    kernel[1, 4](dv.zeros(4, "i4", device="cuda:0"))
    code = f"""
        kernel = pickle.loads({pickle.dumps(kernel)!r})
        for device in ("cuda:0", "cuda:1"):
            array = dv.to_device(ramp(4), device=device)
            kernel[1, 4](array)
            assert_same(array, ramp(4) + 1)
        assert [RawCuda().count("cubin_loads"), RawCuda().count("ptx_loads")] == [1, 1]
        print(cause(dv.CompileError, lambda: kernel[1, 4](dv.zeros(4, "f4", device="cuda:0"))))
    """
    assert "pip install 'devferry[cuda]'" in without_nvrtc(code, tmp_path)


@pytest.mark.parametrize("queued", [False, True])
def test_a_kernel_fault_is_sticky(queued):
    message = on_double(f"""
        source = "__global__ void stray(int* a) {{ a[64] = 1; }}"
        stray = dv.Kernel(source, "stray", "void(int32*)", language="cuda")
        array, bystander = (dv.zeros(4, "i4", device="cuda:0") for _ in range(2))
        queue = dv.Queue("cuda:0")
        if {queued}:
            stray[1, 1, queue](array)
        print(cause(dv.DeviceError, queue.synchronize if {queued} else lambda: stray[1, 1](array)))
        for later in (bystander.get, lambda: dv.Buffer(8, device="cuda:0")):
            assert "until this process exits" in cause(dv.DeviceError, later)
    """)
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in message
    assert "a kernel has faulted" in message


def test_without_nvrtc_copies_are_still_right(tmp_path):
    code = """
        host = noise((40, 50, 60), "i2")
        for view in VIEWS.values():
            src = view(dv.to_device(host, device="cuda:0"))
            for target in ("cuda:0", "cuda:1"):
                dst, expected = dv.zeros(host.shape, "i2", device=target), np.zeros_like(host)
                dv.copy(view(dst), src)
                view(expected)[...] = view(host)
                assert_same(dst, expected)
                assert_same(src.copy(order="F", device=target), view(host))
        assert RawCuda().count("cuLaunchKernel") == RawCuda().count("violations") == 0
    """
    without_nvrtc(code, tmp_path)


@pytest.mark.parametrize(("newest_target", "refusals"), [(86, 0), (90, 1)])
def test_ptx_stands_in_for_the_cubin(newest_target, refusals):
    code = f"""
        cuda = RawCuda()
        with cuda.failing("cuModuleLoadData", 209, count={refusals}):
            turned = dv.to_device(ramp(70, 80), device="cuda:1").T.copy(order="C")
        assert_same(turned, ramp(70, 80).T)
        assert (cuda.count("ptx_loads"), cuda.count("cubin_loads")) == (1, 0)
    """
    on_double(code, NEWEST_TARGET=newest_target)


def test_pitches_above_the_drivers_limit():
    code = """
        array = dv.to_device(ramp(6, 4096), device="cuda:0")
        array[:, :2048] = -ramp(6, 2048)
        assert_same(array[:, :2048], -ramp(6, 2048))
        assert RawCuda().count("cuMemcpy2DAsync_v2") == 0
    """
    on_double(code, MAX_PITCH=4096)


def test_gpus_that_are_not_peers():
    code = """
        assert_same(dv.to_device(ramp(9), device="cuda:0").copy(device="cuda:1"), ramp(9))
        assert RawCuda().count("cuCtxEnablePeerAccess") == 0
    """
    on_double(code, PEER_ACCESS=0)


def test_managed_memory_without_concurrent_access_is_kept_from_the_host():
    code = """
        array = dv.to_device(ramp(30, 40), device="cuda:0", kind="shared")
        array.buffer.prefetch()
        assert_same(array.T.copy(order="C"), ramp(30, 40).T)
        assert_same(pickle.loads(pickle.dumps(array, 5)), ramp(30, 40))
        print(cause(Exception, lambda: np.asarray(array)))
    """
    assert ".get()" in on_double(code, CONCURRENT_MANAGED=0)
