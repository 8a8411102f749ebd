"""What a stage found, and how it is printed."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

# A broken build fails thousands of tests. The log has them all.
DETAILED_FAILURES, DETAIL_CHARACTERS, SUMMARIZED_FAILURES = 3, 2000, 4


@dataclass(frozen=True)
class Failure:
    """A test or benchmark case that failed, crashed or hung."""

    verdict: str  # FAILED, CRASHED or HUNG
    name: str
    cause: str
    details: str

    def __str__(self) -> str:
        return f"{self.verdict} {self.name}: {' '.join(self.cause.split())[:110]}"


@dataclass
class Report:
    """The results of one stage."""

    passed: int = 0
    failures: list[Failure] = field(default_factory=list)
    skips: Counter[str] = field(default_factory=Counter)
    unfinished: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tables: str = ""

    @property
    def verdict(self) -> str:
        """One word for the whole stage."""
        if self.failures:
            return "FAILED"
        if self.unfinished:
            return "UNFINISHED"
        return "passed" if self.passed else "skipped"

    def summary(self, name: str, seconds: float) -> str:
        """Return a few lines. Hangs and crashes come before other failures."""
        counts = f"{self.passed} passed, {len(self.failures)} failed, {self.skips.total()} skipped"
        failures = sorted(self.failures, key=lambda failure: failure.verdict == "FAILED")
        lines = [str(failure) for failure in failures[:SUMMARIZED_FAILURES]]
        if len(failures) > SUMMARIZED_FAILURES:
            lines.append(f"and {len(failures) - SUMMARIZED_FAILURES} more")
        if self.unfinished:
            lines.append(f"out of time: {'; '.join(self.unfinished)}")
        # Such a peer is not on the list of missing ones, and yet its tests did not run.
        lines += [reason for reason in self.skips if "without CUDA" in reason]
        head = f"{name:<12}{self.verdict:<11}{seconds:4.0f} s  {counts}"
        return "\n    ".join([head, *lines, *self.notes])

    def print_details(self, log: Path) -> None:
        """Print the first failures, and write everything to `log`."""
        skips = [f"skipped {count}: {reason}" for reason, count in self.skips.most_common()]
        failures = [f"--- {failure}\n{failure.details}" for failure in self.failures]
        log.write_text("\n".join([self.tables, *skips, *failures, ""]))
        lines = [self.tables, *skips]
        for failure in self.failures[:DETAILED_FAILURES]:
            lines += [f"--- {failure}", failure.details[-DETAIL_CHARACTERS:]]
        lines += [str(each) for each in self.failures[DETAILED_FAILURES:] if each.verdict == "HUNG"]
        for line in filter(None, lines):
            print(line.rstrip())
