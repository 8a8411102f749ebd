"""Run numba-cuda's own tests, from its installed wheel, with Numba's names mapped to devferry's.

The suite is all of `cudapy` and `doc_examples`, and the files of `cudadrv` that test device arrays
and records. A test passes only if all its subtests do. A pass that neither calls a kernel or ufunc
nor makes a devferry array is "vacuous", and is not counted.
"""

import argparse
import faulthandler
import importlib
import importlib.metadata
import inspect
import json
import multiprocessing
import os
import re
import tempfile
import time
import traceback
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

PATTERNS = ["cudapy/test_*", "doc_examples/test_*", "cudadrv/test_*array*", "cudadrv/test_*record*"]
OUTCOMES = ["pass", "vacuous", "skip", "xfail", "value", "fail", "internals", "crash", "timeout"]
# Assertions about exceptions, warnings, text and classes. Any other may mean wrong data.
NOT_ABOUT_VALUES = re.compile(
    r"not raised|not triggered|not found in|unexpectedly found|does not match \"|Regex|an instance"
    r"|process failed"
)


class Result(NamedTuple):
    test: str
    outcome: str
    exception: str = ""
    message: str = ""

    @property
    def cause(self) -> str:
        """The message without the details that differ between tests that need the same feature."""
        place = r"^\S+\.py(:\d+)+:? *(in \S+: )?"
        details = r"(?<=source of) '\w+'|(?<=kernel) '\w+'|(?<=argument) \d+|, not [(\[].*| \{.*"
        return f"{self.exception}: {re.sub(f'{place}|{details}', '', self.message)}"[:130]


def describe(test: str, error: BaseException) -> Result:
    while type(error).__name__ == "Undefined" and error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    files = [Path(f.filename).as_posix() for f in traceback.extract_tb(error.__traceback__)]
    if type(error).__name__ == "Skipped":  # From pytest.
        outcome = "skip"
    elif any("/numba/" in file and not re.search(r"/tests/|/testing\.py", file) for file in files):
        outcome = "internals"
    elif isinstance(error, AssertionError) and not NOT_ABOUT_VALUES.search(str(error)):
        outcome = "value"
    else:
        outcome = "fail"
    return Result(test, outcome, type(error).__name__, lines[0][:400] if lines else "")


class Recorder(unittest.TestResult):
    """Collects whatever keeps one test from passing."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.problems: list[Result] = []

    def addError(self, test: object, err: Any) -> None:
        self.problems.append(describe(self.name, err[1]))

    addFailure = addError

    def addSubTest(self, test: object, subtest: object, err: Any) -> None:
        if err:
            self.addError(test, err)

    def addSkip(self, test: object, reason: str) -> None:
        self.problems.append(Result(self.name, "skip", "", reason))

    def addExpectedFailure(self, test: object, err: Any) -> None:
        self.problems.append(describe(self.name, err[1])._replace(outcome="xfail"))

    def addUnexpectedSuccess(self, test: object) -> None:
        self.problems.append(Result(self.name, "xfail", "", "unexpected success"))


def work(module: str, done: int, folder: Path, options: argparse.Namespace) -> None:
    """In a child process, list a module's tests and run all but the first `done` of them."""
    os.chdir(folder)
    with open("log", "w") as log:
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
    faulthandler.dump_traceback_later(options.timeout, exit=True, file=2)
    import numba_names

    numba_names.install(options.device, options.numba_types)
    loaded = importlib.import_module(f"numba.cuda.tests.{module}")
    tests = {
        f"{module}.{name}.{method}": case(method)
        for name, case in vars(loaded).items()
        if isinstance(case, type) and issubclass(case, unittest.TestCase)
        if case.__module__ == loaded.__name__
        for method in unittest.defaultTestLoader.getTestCaseNames(case)
    }
    for name, function in vars(loaded).items():  # A few are written for pytest.
        if name.startswith("test_") and inspect.isfunction(function):
            tests[f"{module}.{name}"] = unittest.FunctionTestCase(function)
    (folder / "tests").write_text(json.dumps(list(tests)))
    for name, test in list(tests.items())[done:]:
        faulthandler.dump_traceback_later(options.timeout, exit=True, file=2)
        numba_names.state.used_devferry = False
        recorder = Recorder(name)
        unittest.TestSuite([test]).run(recorder)
        success = Result(name, "pass" if numba_names.state.used_devferry else "vacuous")
        # Wrong data in one subtest must not hide behind another's missing feature.
        result = min(recorder.problems, key=lambda each: each.outcome != "value", default=success)
        with open(folder / "results", "a") as results:
            print(json.dumps(result), file=results)
    os._exit(0)  # Threads that a test left running must not hold the process.


def run_module(module: str, options: argparse.Namespace) -> list[Result]:
    """Run a module, and after a crash or hang go on with its next test in a new process."""
    results: list[Result] = []
    while True:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "results").touch()
            (folder / "tests").write_text("null")
            child = multiprocessing.Process(
                target=work, args=(module, len(results), folder, options)
            )
            child.start()
            child.join()
            lines = (folder / "results").read_text().splitlines()
            results += [Result(*json.loads(line)) for line in lines]
            tests = json.loads((folder / "tests").read_text())
            log = (folder / "log").read_text(errors="replace")
        if tests is None:
            raise RuntimeError(f"could not list the tests of {module}:\n{log}")
        if len(results) < len(tests):
            outcome = "timeout" if "Timeout (" in log else "crash"
            results.append(Result(tests[len(results)], outcome, outcome, f"exit {child.exitcode}"))
        if len(results) == len(tests):
            return results


def row(label: str, results: list[Result]) -> str:
    counts = Counter(each.outcome for each in results)
    return f"{label:48}{len(results):6}" + "".join(f"{counts[o] or '.':>10}" for o in OUTCOMES)


def summarize(results: list[Result]) -> None:
    print(row("all", results), "\n\nCauses of failure")
    failed = [each for each in results if each.outcome not in ("pass", "vacuous", "skip", "xfail")]
    causes = Counter("Numba's internals" if r.outcome == "internals" else r.cause for r in failed)
    for cause, count in causes.most_common():
        print(f"{count:6}  {cause}")
    print("\nFailed assertions on values")
    for each in results:
        if each.outcome == "value":
            print(f"  {each.test}: {each.message}")
    print(f"\n{sum(each.outcome == 'pass' for each in results)} of {len(results)} tests pass")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="run only modules whose names contain one")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="modules to run at once")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each test")
    parser.add_argument("--output", default=os.devnull, help="a file for one line per test")
    parser.add_argument(
        "--numba-types", action="store_true", help="keep Numba's types where lang has its own"
    )
    options = parser.parse_args()

    wheel = importlib.metadata.distribution("numba-cuda")
    root = Path(str(wheel.locate_file("numba_cuda/numba/cuda/tests")))
    paths = {path for pattern in PATTERNS for path in root.glob(f"{pattern}.py")}
    modules = sorted(f"{path.parent.name}.{path.stem}" for path in paths)
    modules = [name for name in modules if any(part in name for part in options.filters or [""])]
    if not modules:
        parser.error("no module matches")

    # Numba must not run anything itself, even where there is a GPU.
    os.environ.update(NUMBA_DISABLE_CUDA="1", NUMBA_ENABLE_CUDASIM="0")
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["numba.cuda.tests.support", "pytest"])
    print(f"numba-cuda {wheel.version} on {options.device}")
    print(f"{'':48}{'tests':>6}" + "".join(f"{outcome:>10}" for outcome in OUTCOMES))
    start = time.monotonic()
    results: list[Result] = []
    with open(options.output, "w") as output, ThreadPoolExecutor(options.jobs) as pool:
        batches = pool.map(lambda module: run_module(module, options), modules)
        for module, batch in zip(modules, batches, strict=True):
            print(row(module, batch), flush=True)
            output.writelines("\t".join(each) + "\n" for each in batch)
            output.flush()
            results += batch
    summarize(results)
    print(f"{time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
