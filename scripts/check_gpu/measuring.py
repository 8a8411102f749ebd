"""Runs each section of the GPU benchmark in its own process, with a time limit for each case."""

import sys
import time
from collections.abc import Sequence

from check_gpu import ROOT
from check_gpu.children import POLL_SECONDS, Child, describe_exit
from check_gpu.report import Failure, Report
from check_gpu.testing import Options

BENCHMARK = [sys.executable, str(ROOT / "benchmarks" / "gpu.py"), "--verbose"]
# How the benchmark's lines start.
CASE, TARGET, FAILURE = "Measuring: ", "Target: ", "Failed: "


def _lines(output: str, prefix: str) -> list[str]:
    return [line.removeprefix(prefix) for line in output.splitlines() if line.startswith(prefix)]


def _watch(child: Child, options: Options) -> bool:
    """Wait for the child to end, or for the deadline. Returns False if one case takes too long."""
    cases, since = 0, time.monotonic()
    while child.wait(POLL_SECONDS) is None and (now := time.monotonic()) < options.deadline:
        if (started := len(_lines(child.output, CASE))) > cases:
            cases, since = started, now
        if now - since > options.test_seconds + (0 if cases else 60):
            return False
    return True


def _run_section(section: str, options: Options, report: Report) -> None:
    child = Child([*BENCHMARK, section])
    if hung := not _watch(child, options):
        child.dump_stacks()
    status, output = child.status, child.output
    child.stop()

    cases, errors = _lines(output, CASE), _lines(output, FAILURE)
    name = f"({section}) {cases[-1] if cases else 'starting'}"
    report.failures += [Failure("FAILED", f"({section})", error, output) for error in errors]
    if hung:
        report.failures.append(Failure("HUNG", name, "stopped at the time limit", output))
    elif status is None:
        report.unfinished.append(name)
    elif status < 0 or not (errors or (status == 0 and cases)):
        report.failures.append(Failure("CRASHED", name, describe_exit(status), output))
    else:
        report.passed += len(cases) - len(errors)
        shown = [line for line in output.splitlines() if not line.startswith((CASE, TARGET))]
        report.tables += "\n".join(filter(None, shown)) + "\n\n"
    report.notes += _lines(output, TARGET)


def run_benchmark(sections: Sequence[str], options: Options) -> Report:
    """Run the sections one at a time, so that each has the GPU to itself."""
    report = Report()
    for section in sections:
        if time.monotonic() < options.deadline:
            _run_section(section, options, report)
        else:
            report.unfinished.append(section)
    return report
