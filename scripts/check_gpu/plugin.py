"""A pytest plugin that runs one worker's share of the tests, and keeps a journal of them.

The journal has a JSON object on each line. A worker that replaces one that died reads it, and
leaves out the tests that have been started.
"""

import json
import re
import zlib
from collections.abc import Generator
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, required=True)
    parser.addoption("--share", default="0/1", help="INDEX/COUNT")
    parser.addoption("--match", default="", help="a regular expression for the tests' names")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Journal(config.getoption("journal")))


def gpu_is_usable() -> bool:
    """Return False after a kernel fault, which spoils every later test of this process."""
    from raw_cuda import LEGACY_STREAM, CudaError, RawCuda

    driver = RawCuda()
    try:
        for ordinal in range(min(driver.get("cuDeviceGetCount"), 2)):
            with driver.context(ordinal):
                driver.cuStreamSynchronize(LEGACY_STREAM)
    except CudaError:
        return False
    return True


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.reports: list[pytest.TestReport] = []

    def write(self, event: str, **fields: object) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"event": event, **fields}) + "\n")

    def write_result(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if isinstance(report.longrepr, tuple):
            cause = report.longrepr[2].removeprefix("Skipped: ")
        elif crash := getattr(report.longrepr, "reprcrash", None):
            cause = crash.message
        else:
            cause = report.longreprtext.strip().rpartition("\n")[2]
        details = f"{report.longreprtext}\n{report.capstderr}" if report.failed else ""
        self.write(report.outcome, test=report.nodeid, cause=cause, details=details)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.write_result(report)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        index, count = map(int, config.getoption("share").split("/"))
        entries = map(json.loads, self.path.read_text().splitlines())
        started = {entry["test"] for entry in entries if entry["event"] == "started"}
        items[:] = [
            item
            for item in items
            if zlib.crc32(item.nodeid.encode()) % count == index
            and item.nodeid not in started
            and re.search(config.getoption("match"), item.nodeid)
        ]
        # If time runs out, the tests that are left should be those that use only the host.
        items.sort(key=lambda item: "cuda" not in item.nodeid)
        self.write("collected", count=len(items))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self.reports.clear()
        self.write("started", test=item.nodeid)
        result = yield
        worst = max(self.reports, key=lambda report: (report.failed, report.skipped))
        self.write_result(worst)
        if worst.failed and not gpu_is_usable():
            item.session.shouldstop = "the GPU is unusable in this process"
        return result
