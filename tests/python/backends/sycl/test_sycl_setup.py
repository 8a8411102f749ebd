"""Finding Intel's runtime, and agreeing with dpctl's headers."""

import re
from pathlib import Path

import dpctl
import numpy as np
import pytest

import devferry as dv
import manual
from support import ROOT, run, run_python

UNSET = {"OCL_ICD_VENDORS": None, "OCL_ICD_FILENAMES": None, "ONEAPI_DEVICE_SELECTOR": None}
TRY_SYCL = """
try:
    print(dv.to_device([1, 2], device="sycl").get())
except dv.DeviceError as error:
    print(error)
"""


@pytest.mark.parametrize("first", ["dv.Device('sycl')", "dv.devices()", "import dpctl"])
def test_installing_the_packages_is_enough(first, tmp_path):
    code = f"""{first}{TRY_SYCL}
import ctypes, dpctl
print(dpctl.select_device_with_aspects(["usm_device_allocations"]).name == dv.Device("sycl").name)
print(ctypes.CDLL(None).getenv(b"OCL_ICD_VENDORS"), dv.Device("opencl:0").name.split("-")[0])
"""
    printed = run_python(code, env=UNSET | {"TMPDIR": str(tmp_path)})
    assert printed.splitlines() == [
        "[1 2]",
        "True",
        f"0 {dv.Device('opencl:0').name.split('-')[0]}",
    ]
    assert dv.Device("opencl:0").name != dv.Device("sycl").name
    assert list(tmp_path.glob("devferry*")) == []


def test_the_error_names_the_setting_where_dpctl_came_first():
    code = f"import dpctl\ndpctl.get_devices(){TRY_SYCL}"
    name, value = re.search(r"(OCL_\w+)=(\S+)", run_python(code, env=UNSET)).groups()
    assert run_python(code, env=UNSET | {name: value}) == "[1 2]"
    assert run_python(f"dv.devices(){TRY_SYCL}", env=UNSET | {name: value}) == "[1 2]"


def test_the_users_own_vendors_folder_is_respected(tmp_path):
    env = UNSET | {"OCL_ICD_VENDORS": str(tmp_path)}
    printed = run_python(TRY_SYCL, env=env)
    assert f"OCL_ICD_VENDORS={tmp_path} hides" in printed
    (tmp_path / "intel.icd").write_text(re.search(r"the line (\S+)\. ", printed)[1])
    assert run_python(TRY_SYCL, env=env) == "[1 2]"


def test_a_selector_that_hides_the_device_is_named():
    printed = run_python(TRY_SYCL, env=UNSET | {"ONEAPI_DEVICE_SELECTOR": "opencl:gpu"})
    assert "ONEAPI_DEVICE_SELECTOR=opencl:gpu" in printed


def test_without_dpctl_the_error_names_the_extra():
    assert "devferry[sycl]" in run_python(f"dv._core.set_package_roots([]){TRY_SYCL}")


@pytest.mark.parametrize(("parent", "child"), [("sycl", "opencl"), ("opencl", "sycl")])
def test_a_forked_child_refuses_the_drivers_that_both_back_ends_share(parent, child):
    code = f"""
        dv.zeros(4, "u1", device="{parent}")
        if os.fork() == 0:
            try:
                dv.zeros(4, "u1", device="{child}")
            except dv.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "spawn" in run_python(code, timeout=60)


def test_import_opens_nothing():
    maps = run_python("print(open('/proc/self/maps').read())")
    assert not re.search("libsycl|libOpenCL|dpctl", maps)


def test_a_failed_build_gives_the_log():
    source = "__kernel void broken(__global int* a) { a[0] = undeclared_name; }"
    kernel = dv.Kernel(source, "broken", "void(int32*)", language="opencl")
    with pytest.raises(dv.CompileError, match="undeclared_name"):
        kernel[1, 1](dv.zeros(1, "i4", device="sycl"))


def test_optimized_code_knows_that_a_kept_address_leads_into_its_shared_array():
    source = """
        __kernel void own_cell(__global long* a) {
          DV_SHARED long cells[3];
          const long own = a[get_local_id(0)];
          cells[own] = 100;
          DV_BARRIER();
          cells[own] += 5;
          if (own == 0) a[3] = cells[0];
        }
    """
    a = dv.to_device(np.array([2, 1, 0, 0]), device="sycl")
    dv.Kernel(source, "own_cell", "void(int64*)", language="opencl")[1, 3](a)
    assert a.get().tolist() == [2, 1, 0, 105]


def test_declarations_match_dpctls_headers():
    run(
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        f"-I{ROOT / 'src'}",
        f"-I{Path(dpctl.get_include()) / 'syclinterface'}",
        Path(__file__).with_name("declarations.cc"),
    )


PROGRAMS = {each: label for each, label in manual.programs().items() if each.page == "sycl.md"}
assert PROGRAMS  # pytest would skip a test that has no parameters.


@pytest.mark.parametrize("program", PROGRAMS, ids=PROGRAMS.values())
def test_the_page_of_the_docs_runs(program, tmp_path):
    program.check(tmp_path)
