"""NVIDIA's own NVRTC, from its wheel, compiles every kind of generated kernel.

Nothing here can run the cubins.
"""

import importlib.metadata
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernel_layouts import LAYOUTS, REALIGNED
from raw_cuda import DOUBLE_FOLDER, compile_with
from support import HELPERS, ROOT, run, run_python

SETUP = f"""
sys.path.append({str(HELPERS)!r})
from raw_cuda import RawCuda
device, architecture = sys.argv[1:]
"""
REPORT = """
libraries = [line for line in open("/proc/self/maps") if "libnvrtc.so" in line]
assert libraries and all("/nvidia/cu13/lib/" in line for line in libraries), libraries
print(RawCuda().count(f"real_cubins_{architecture}"))
"""


@pytest.fixture(params=[("cuda:0", "sm_80"), ("cuda:1", "sm_90")], ids=lambda pair: pair[1])
def count_cubins(request, tmp_path):
    shutil.copy(DOUBLE_FOLDER / "libcuda.so.1", tmp_path)
    env = {
        "LD_LIBRARY_PATH": str(tmp_path),
        "CUDA_DOUBLE_COMPILE_ONLY": "1",
        "DEVFERRY_CACHE_DIR": str(tmp_path / "cache"),
    }
    return lambda code: int(run_python(SETUP + code + REPORT, *request.param, env=env))


def test_copy_kernels(count_cubins):
    """The back end compiles them, and the double checks each cubin's architecture and entry."""
    code = """
from kernel_layouts import LAYOUTS, copy_layout
for name in LAYOUTS:
    copy_layout(name, device, check=False)
"""
    assert count_cubins(code) == len(LAYOUTS)


def test_fill_kernels(count_cubins):
    code = """
for dtype in ("f4", "S3", "c16"):
    array = dv.empty((90, 70), dtype, device=device)
    array.fill(123)
    array[:, ::3].fill(123)
"""
    assert count_cubins(code) >= 3


def real_nvrtc():
    wheel = importlib.metadata.distribution("nvidia-cuda-nvrtc")
    return wheel.locate_file("nvidia/cu13/lib/libnvrtc.so.13")


def test_realigning_kernels_move_wide_words_in_registers(tmp_path):
    code = """
from kernel_layouts import REALIGNED, copy_layout
for name in REALIGNED:
    copy_layout(name, device, check=False)
"""
    run_python(SETUP + code, "cuda:1", "sm_90", env={"CUDA_DOUBLE_KEEP_SOURCES": str(tmp_path)})
    sources = [path.read_text() for path in tmp_path.iterdir()]
    assert len(sources) == len(REALIGNED)
    for source in sources:
        ptx = compile_with(real_nvrtc(), source, ["--gpu-architecture=compute_90"], "PTX").decode()
        assert re.search(r"ld\.global\.v4\.[bu]32", ptx)
        assert re.search(r"st\.global\.v4\.[bu]32", ptx)
        assert ".local" not in ptx


def test_every_conversion_stays_in_registers(tmp_path):
    code = """
from conversions import PAIRS, kernel_for
array = dv.zeros(16, "u1", device=device)
kernel_for(PAIRS)[1, 1](array, array, 0, 0)
"""
    run_python(SETUP + code, "cuda:1", "sm_90", env={"CUDA_DOUBLE_KEEP_SOURCES": str(tmp_path)})
    (source,) = (path.read_text() for path in tmp_path.iterdir())
    ptx = compile_with(real_nvrtc(), source, ["--gpu-architecture=compute_90"], "PTX").decode()
    assert "cvt.rn.f32.u64" in ptx
    assert ".local" not in ptx


def test_converting_and_fused_kernels_stay_in_registers(tmp_path):
    code = """
def convert(to, of, shape, axes):
    src = dv.empty(shape, of, device=device).transpose(*axes)
    dv.copy(dv.empty(src.shape, to, device=device), src, casting="unsafe")
convert("bfloat16", "f4", (4096,), (0,))
convert("f2", "f8", (256, 128), (1, 0))
convert("f4", "u1", (4096, 3), (1, 0))
convert("u1", "f4", (3, 4096), (1, 0))
for to in ("f4", "i2"):
    src, dst = (dv.empty((2, 8), dtype, device=device) for dtype in ("f4", to))
    dv.plan([(dst[0], src[1]), (dst[1], src[0])], casting="unsafe")
"""
    run_python(SETUP + code, "cuda:1", "sm_90", env={"CUDA_DOUBLE_KEEP_SOURCES": str(tmp_path)})
    sources = [path.read_text() for path in tmp_path.iterdir()]
    assert len(sources) == 6
    for source in sources:
        ptx = compile_with(real_nvrtc(), source, ["--gpu-architecture=compute_90"], "PTX").decode()
        assert re.search(r"(ld|st)\.global\.(v4\.[buf]32|v2\.[bu]64)", ptx)
        assert ".local" not in ptx


def test_a_misaligned_conversion(count_cubins):
    code = """
src = dv.empty(90, [("tag", "u1"), ("value", ">c16")], device=device)["value"]
dv.copy(dv.empty(90, "f2", device=device), src, casting="unsafe")
"""
    assert count_cubins(code) == 1


def test_a_refusal_brings_the_log(count_cubins):
    code = """
array = dv.zeros(4, "i4", device=device)
source = "__global__ void twice(int* a) { a[threadIdx.x] *= FACTOR; }"
def launch(*options):
    dv.Kernel(source, "twice", "void(int32*)", language="cuda", options=options)[1, 4](array)
launch("-DFACTOR=2")
try:
    launch()
    raise AssertionError("it compiled")
except dv.CompileError as error:
    assert 'identifier "FACTOR" is undefined' in str(error), error
"""
    assert count_cubins(code) == 1


@pytest.fixture(scope="module")
def user_kernels(tmp_path_factory):
    """The options and source of each kernel that these parts of the conformance suite run."""
    folder = tmp_path_factory.mktemp("sources")
    parts = ["kernel_programs", "kernel_differential", "kernel_launch", "vectorize"]
    parts += ["kernel_intrinsics", "kernel_signatures", "kernel_views"]
    files = [
        ROOT / "tests" / "python" / "conformance" / "kernels" / f"test_{part}.py" for part in parts
    ]
    env = {"CUDA_DOUBLE_KEEP_SOURCES": str(folder)}
    run(sys.executable, "-m", "pytest", "-pno:cacheprovider", "--devices=cuda:0", *files, env=env)
    texts = [path.read_text() for path in sorted(folder.iterdir())]
    return [(text.split("\n")[0].split()[1:], text) for text in texts]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_user_kernels(user_kernels, architecture):
    def build(kernel):
        options = [option.replace("sm_80", architecture) for option in kernel[0]]
        assert f"--gpu-architecture={architecture}" in options
        return compile_with(real_nvrtc(), kernel[1], options)[:4]

    everything = "".join(source for _, source in user_kernels)
    words = ["dv_atomic_cas_f64", "dv_in_bounds", "DV_MATH32(erf", "dv_atomic_dec_u64", "DV_FENCE("]
    words += ["dv_bf16_from_f64", "dv_load_f64_shared", "extern __shared__", "dv_atanh_c64"]
    assert [word for word in words if word not in everything] == []
    with ThreadPoolExecutor(2) as threads:
        assert set(threads.map(build, user_kernels)) == {b"\x7fELF"}
