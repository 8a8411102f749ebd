"""`scripts/check-gpu`, without its build."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from support import HELPERS, ROOT, run, run_python

SCRIPT = ROOT / "scripts" / "check-gpu"


def with_script(code, *arguments):
    """Runs `code` where the script's modules can be imported, and parses its output as JSON."""
    paths = [ROOT / "scripts", HELPERS, *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    return json.loads(run_python("import json\n" + textwrap.dedent(code), *arguments, env=env))


def run_as_stage(folder, tests, *, seconds=200, test_seconds=100):
    """Returns the summary of a stage with these tests, and the details of its failures."""
    (folder / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--devices')"
    )
    (folder / "test_sample.py").write_text(textwrap.dedent(tests))
    code = f"""
        import time
        from check_gpu.testing import Options, Suite, run_suites
        options = Options("cuda:0", time.monotonic() + {seconds}, {test_seconds})
        report = run_suites([Suite("sample", [sys.argv[1]])], options)
        print(json.dumps([report.summary("stage", 0), [f.details for f in report.failures]]))
    """
    return with_script(code, folder)


def test_it_fails_at_once_without_a_gpu():
    env = os.environ | {"CUDA_DOUBLE_DEVICES": "0", "PYTHON": sys.executable}
    done = subprocess.run(SCRIPT, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "finds no GPU" in done.stderr


def test_every_stage_is_documented():
    listed = run(SCRIPT, "--help", env={"PYTHON": sys.executable}).partition("stages:\n")[2]
    page = (ROOT / "docs" / "cuda.md").read_text()
    assert listed
    assert all(f"| `{line.split()[0]}` |" in page for line in listed.splitlines())


def test_a_hang_and_a_crash_are_named_and_later_tests_run(tmp_path):
    tests = """
        import ctypes, pytest
        def test_stuck():
            ctypes.PyDLL(None).sleep(1000)  # A C call that holds the GIL.
        def test_crash():
            ctypes.string_at(0)
        def test_skipped():
            pytest.skip("torch is not installed")
        def test_last():
            pass
    """
    summary, details = run_as_stage(tmp_path, tests, test_seconds=5)
    assert "1 passed, 2 failed, 1 skipped" in summary
    assert "HUNG (sample) test_sample::test_stuck" in summary
    assert "CRASHED (sample) test_sample::test_crash: Segmentation fault" in summary
    assert "line 4 in test_stuck" in details[0]


def test_a_kernel_fault_fails_only_its_own_test(tmp_path):
    tests = """
        import devferry as dv
        def test_fault():
            source = "__global__ void stray(int* a) { a[1 << 28] = 1; }"
            stray = dv.Kernel(source, "stray", "void(int32*)", language="cuda")
            stray[1, 1](dv.zeros(4, "i4", device="cuda:0"))
        def test_later():
            assert dv.zeros(1, "i4", device="cuda:0").item() == 0
    """
    summary, _ = run_as_stage(tmp_path, tests)
    assert "1 passed, 1 failed" in summary
    assert "FAILED (sample) test_sample::test_fault" in summary


@pytest.mark.parametrize(
    ("tests", "expected"),
    [
        ("import a_missing_module", "No module named 'a_missing_module'"),
        ("", "no test was found"),
        ("import atexit, os\ndef test_one(): atexit.register(os.abort)", "after test_one: Aborted"),
    ],
    ids=["import", "empty", "exit"],
)
def test_a_failure_outside_any_test_counts(tmp_path, tests, expected):
    summary, _ = run_as_stage(tmp_path, tests)
    assert summary.split()[1] == "FAILED"
    assert expected in summary


def test_a_stage_that_runs_out_of_time_does_not_pass(tmp_path):
    summary, _ = run_as_stage(tmp_path, "import time\ndef test_slow(): time.sleep(99)", seconds=1)
    assert summary.split()[1] == "UNFINISHED"


def test_slow_stages_leave_time_for_later_ones():
    spent = with_script("""
        from check_gpu.stages import STAGES, allowance
        spent = {}
        for total in (60, 500):
            spent[total] = []
            for index in range(len(STAGES)):
                spent[total].append(allowance(list(STAGES)[index:], total - sum(spent[total])))
        print(json.dumps(spent))
    """)
    for total, seconds in spent.items():
        assert sum(seconds) == pytest.approx(int(total))
        assert min(seconds) > int(total) / 20


def test_download_options_override_the_default_machine():
    default, other = with_script("""
        from check_gpu.wheels import with_defaults
        given = ["--platform", "manylinux2014_aarch64", "--python-version=3.13"]
        print(json.dumps([with_defaults([]), with_defaults(given)]))
    """)
    assert {"--python-version=3.12", "--platform=manylinux_2_28_x86_64"} <= set(default)
    assert other == ["--platform", "manylinux2014_aarch64", "--python-version=3.13"]
