"""Runs tests in worker processes, and replaces a worker that hangs, crashes or loses its GPU."""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from check_gpu.children import POLL_SECONDS, Child, Settings, describe_exit
from check_gpu.report import Failure, Report

# The machine's own pytest plugins are left out, because some import large libraries or set limits.
PYTEST = [
    *(sys.executable, "-m", "pytest", "-p", "check_gpu.plugin", "-p", "hypothesispytest"),
    *("-p", "no:cacheprovider", "--continue-on-collection-errors"),
    *("--quiet", "--no-summary", "--tb=short"),
]
SETTINGS = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    # Streams that share a connection to the GPU run in turn, which would hide a missing wait.
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
}
# pytest's statuses for success, failed tests, an early stop and no tests.
ORDERLY_STATUSES = {0, 1, 2, 5}


@dataclass(frozen=True)
class Suite:
    """Tests that share their environment variables. Each worker takes a share of them."""

    name: str
    arguments: Sequence[str]
    settings: Settings = field(default_factory=dict)
    workers: int = 1


@dataclass(frozen=True)
class Options:
    """What applies to every suite of a stage."""

    targets: str
    deadline: float
    test_seconds: float
    match: str = ""


class Worker:
    """One share of a suite, run by as many successive processes as it takes."""

    def __init__(self, suite: Suite, index: int, journal: Path, options: Options) -> None:
        self.suite, self.journal, self.options = suite, journal, options
        self.command = [
            *PYTEST,
            *suite.arguments,
            f"--devices={options.targets}",
            f"--journal={journal}",
            f"--share={index}/{suite.workers}",
            f"--match={options.match}",
        ]
        self.passed = 0
        self.skips: dict[str, str] = {}
        self.failures: dict[str, Failure] = {}
        self.is_done = False
        self.offset = 0
        journal.touch()
        self.start()

    def start(self) -> None:
        self.child = Child(self.command, {**SETTINGS, **self.suite.settings})
        self.last_event = time.monotonic()
        self.left: int | None = None  # Tests not yet started, once they have been collected.
        self.test: str | None = None  # The last one that this process started.
        self.is_in_test = False

    def fail(self, verdict: str, test: str, cause: str, details: str) -> None:
        name = f"{test.rpartition('.py::')[0].rpartition('/')[2]}::{test.partition('::')[2]}"
        name = f"({self.suite.name}) {name if '.py::' in test else test}"
        self.failures[test] = Failure(verdict, name, cause, details)

    def read_journal(self) -> None:
        with self.journal.open("rb") as file:
            file.seek(self.offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self.offset += sum(map(len, lines))
        for entry in map(json.loads, lines):
            self.last_event = time.monotonic()
            self.is_in_test = entry["event"] == "started"
            match entry["event"]:
                case "collected":
                    self.left = entry["count"]
                case "started":
                    self.test, self.left = entry["test"], (self.left or 0) - 1
                case "passed":
                    self.passed += 1
                case "skipped":
                    self.skips[entry["test"]] = entry["cause"]
                case "failed":
                    self.fail("FAILED", entry["test"], entry["cause"], entry["details"])

    @property
    def activity(self) -> str:
        """The test that is running, or what the process is doing between tests."""
        if self.test is None:
            return "starting pytest"
        return self.test if self.is_in_test else f"after {self.test.rpartition('::')[2]}"

    def poll(self) -> None:
        """Read what has happened, and replace the process if it has ended early or hangs."""
        status = self.child.status
        self.read_journal()
        # Collection imports the tests' libraries, so it gets longer than a test.
        limit = self.options.test_seconds + (60 if self.left is None else 0)
        if status is None:
            if time.monotonic() - self.last_event < limit:
                return
            self.child.dump_stacks()
            self.fail("HUNG", self.activity, f"stopped after {limit:g} s", self.stacks())
        elif (
            self.is_in_test or status not in ORDERLY_STATUSES or (self.left != 0 and not self.test)
        ):
            self.fail("CRASHED", self.activity, describe_exit(status), self.stacks())
        self.child.stop()
        if self.left and self.test:
            self.start()
        else:
            self.is_done = True

    def stacks(self) -> str:
        """Return the output, without the frames and module list that say nothing about the test."""
        noise = ("/_pytest/", "/pluggy/", "Extension modules:")
        lines = self.child.output.splitlines()
        return "\n".join(line for line in lines if not any(word in line for word in noise))


def _add_results(
    report: Report, suite: Suite, workers: Sequence[Worker], *, is_whole: bool
) -> None:
    # Every worker reports a file that cannot be collected, so results are merged by name.
    failures = {test: failure for each in workers for test, failure in each.failures.items()}
    skips = {test: reason for each in workers for test, reason in each.skips.items()}
    passed = sum(each.passed for each in workers)
    report.passed += passed
    report.failures += failures.values()
    report.skips.update(skips.values())
    if late := [each for each in workers if not each.is_done]:
        stuck = min(late, key=lambda each: each.last_event)
        seconds = time.monotonic() - stuck.last_event
        left = sum(each.left or 0 for each in late)
        count = "all" if any(each.left is None for each in late) else left
        report.unfinished.append(
            f"{suite.name}, {seconds:.0f} s into {stuck.activity.rpartition('::')[2]}, "
            f"with {count} more tests to run"
        )
    elif is_whole and not (passed or failures or skips):
        report.failures.append(Failure("FAILED", suite.name, "no test was found", ""))


def run_suites(suites: Sequence[Suite], options: Options) -> Report:
    """Run all the suites at once, until they end or the deadline passes."""
    report = Report()
    with tempfile.TemporaryDirectory(prefix="check-gpu-") as folder:
        teams = [
            [Worker(suite, i, Path(folder, f"{n}-{i}"), options) for i in range(suite.workers)]
            for n, suite in enumerate(suites)
        ]
        busy = [worker for team in teams for worker in team]
        while busy and time.monotonic() < options.deadline:
            time.sleep(POLL_SECONDS)
            for worker in busy:
                worker.poll()
            busy = [worker for worker in busy if not worker.is_done]
        for suite, team in zip(suites, teams, strict=True):
            _add_results(report, suite, team, is_whole=not options.match)
        for worker in busy:
            worker.child.stop()
    return report
