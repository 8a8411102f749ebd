"""Builds devferry, then tests and measures it on this machine's NVIDIA GPUs."""

import argparse
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from check_gpu import building, children, machine
from check_gpu.report import Report
from check_gpu.stages import STAGES, allowance
from check_gpu.testing import Options

# This leaves time to stop the workers and print the summary within ten minutes.
DEFAULT_SECONDS = 560


def parse_arguments() -> argparse.Namespace:
    purposes = {"build": "the build and one kernel, which every run starts with"}
    purposes |= {name: stage.purpose for name, stage in STAGES.items()}
    parser = argparse.ArgumentParser(
        prog="check-gpu",
        usage="%(prog)s [OPTION...] [STAGE...]\n       %(prog)s --download [PIP_OPTION...]",
        description=__doc__,
        epilog="\n".join(["stages:", *(f"  {name:<13}{text}" for name, text in purposes.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all of them")
    parser.add_argument(
        "--seconds",
        type=float,
        default=DEFAULT_SECONDS,
        help="the time limit for the whole run (default: %(default)s)",
    )
    parser.add_argument(
        "--test-seconds",
        type=float,
        metavar="SECONDS",
        help="the time limit for each test or benchmark case (default: 30 to 150, by stage)",
    )
    parser.add_argument("--match", default="", metavar="REGEX", help="run only matching tests")
    parser.add_argument(
        "--logs",
        type=Path,
        default=building.FOLDER / "logs",
        metavar="FOLDER",
        help="where to write each stage's full log (default: build/check-gpu/logs)",
    )
    arguments = parser.parse_intermixed_args()
    for name in arguments.stages:
        if name not in purposes:
            parser.error(f"no stage {name!r}; there are: {', '.join(purposes)}")
    try:
        re.compile(arguments.match)
    except re.error as error:
        parser.error(f"--match is not a regular expression: {error}")
    return arguments


class Check:
    """One run of the script."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.start = time.monotonic()
        self.deadline = self.start + arguments.seconds
        self.gpus = machine.find_gpus()
        self.names = [name for name in STAGES if name in (arguments.stages or STAGES)]
        self.reports: dict[str, Report] = {}
        self.summaries: list[str] = []

    def run_stage(self, name: str, work: Callable[[], Report]) -> None:
        start = time.monotonic()
        print(f"\n== {name} (at {start - self.start:.0f} s) ==")
        report = self.reports[name] = work()
        children.stop_all()
        self.arguments.logs.mkdir(parents=True, exist_ok=True)
        report.print_details(self.arguments.logs / f"{name}.log")
        self.summaries.append(report.summary(name, time.monotonic() - start))
        print(self.summaries[-1])

    def run(self) -> None:
        print(f"{self.gpus}; Python {sys.version.split()[0]}\n{machine.describe_peers()}")
        machine.preload_peers()
        self.run_stage("build", partial(building.build, self.deadline))
        if self.reports["build"].verdict != "passed":
            return
        for index, name in enumerate(self.names):
            stage, now = STAGES[name], time.monotonic()
            options = Options(
                self.gpus.targets,
                now + allowance(self.names[index:], self.deadline - now),
                self.arguments.test_seconds or stage.test_seconds,
                self.arguments.match,
            )
            self.run_stage(name, partial(stage.run, options))

    def summarize(self) -> bool:
        """Print the summary, and return whether every stage ran to its end without a failure."""
        names = ["build", *self.names]
        verdicts = {name: report.verdict for name, report in self.reports.items()}
        bad = [name for name in names if verdicts.get(name) not in ("passed", "skipped")]
        print("\n== summary ==", machine.describe_peers(), *self.summaries, sep="\n")
        print(f"logs: {self.arguments.logs}")
        if bad:
            print(f"to repeat what failed or did not finish: scripts/check-gpu {' '.join(bad)}")
        verdict = "FAILED" if "FAILED" in verdicts.values() else "UNFINISHED" if bad else "passed"
        print(f"check-gpu: {verdict} in {time.monotonic() - self.start:.0f} s on {self.gpus}")
        return not bad


def main() -> int:
    arguments = parse_arguments()
    # By default JAX takes three quarters of the GPU's memory, and other processes need some.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        check = Check(arguments)
        machine.refuse_editable_install()
        try:
            check.run()
        except KeyboardInterrupt:
            print("\ninterrupted")
    finally:
        children.stop_all()
    return 0 if check.summarize() else 1


if __name__ == "__main__":
    sys.exit(main())
