"""Times the cases, and prints their tables and how they stand against the targets."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from harness import Contender, figure, print_table, race

import devferry as dv
from gpu_cases.libraries import RawDriver, find_libraries


@dataclass(frozen=True)
class Target:
    """devferry should reach `factor` times the speed of the contender `baseline`."""

    subject: str
    factor: float
    baseline: str


@dataclass(frozen=True)
class Race:
    """Contenders that each do `amount` of work, in the unit of their table."""

    amount: float
    contenders: Mapping[str, Contender]


class Bench:
    """What the sections share.

    scripts/check-gpu reads the lines that start with "Measuring:", "Failed:" and "Target:".
    """

    def __init__(self, queue: dv.Queue, rounds: int, folder: str | None, *, verbose: bool) -> None:
        """Find the peers. The driver double has none, and gets small arrays."""
        self.rounds, self.folder, self.verbose = rounds, folder, verbose
        self.driver = RawDriver(queue)
        self.is_small = self.driver.is_double
        self.libraries = find_libraries(queue, peers=not self.driver.is_double)
        self.ours = self.libraries["devferry"]
        self.has_failed = False
        self._rows: list[tuple[str, dict[str, float], Sequence[Target]]] = []
        self._ratios: dict[Target, dict[str, float]] = defaultdict(dict)

    def measure(self, label: str, prepare: Callable[[], Race], *targets: Target) -> None:
        """Time one case and add its row. A failure is printed, and the other cases still run."""
        if self.verbose:
            print(f"Measuring: {label}", flush=True)
        try:
            case = prepare()
            for contender in case.contenders.values():  # Compiles kernels and fills caches.
                contender.reset()
                contender.run()
            seconds = race(case.contenders, rounds=self.rounds, cold=False)
        except Exception as error:
            self.has_failed = True
            traceback.print_exc()
            print(f"Failed: {label}: {error!r}", flush=True)
            return
        self._rows.append((label, {name: case.amount / s for name, s in seconds.items()}, targets))
        for target in targets:
            ratios = self._ratios[target]
            if target.baseline in seconds:
                ratios[label] = seconds[target.baseline] / seconds["devferry"]

    def print_table(self, title: str) -> None:
        """Print the rows, and start again. A peer's cell has its speed, then devferry's ratio."""
        names = list(dict.fromkeys(name for _, speeds, _ in self._rows for name in speeds))
        rows = [
            [label, *(_cell(name, speeds, targets) for name in names)]
            for label, speeds, targets in self._rows
        ]
        print_table(f"{title} (devferry's ratio; ! misses a target)", ["Case", *names], rows)
        self._rows = []

    def print_targets(self) -> None:
        """Print a line for each target."""
        for target, ratios in self._ratios.items():
            goal = f"Target: {target.subject} at {target.factor:g} x {target.baseline}"
            if not ratios:
                print(f"{goal}: not measured, for lack of {target.baseline}")
                continue
            missed = sum(ratio < target.factor for ratio in ratios.values())
            verdict = f"MISSED in {missed} of {len(ratios)}" if missed else "met"
            worst = min(ratios, key=ratios.__getitem__)
            print(f"{goal}: {verdict}; lowest {ratios[worst]:.2f}, {worst}")


def _cell(name: str, speeds: Mapping[str, float], targets: Sequence[Target]) -> str:
    if name == "devferry" or name not in speeds:
        return figure(speeds.get(name))
    ratio = speeds["devferry"] / speeds[name]
    is_missed = any(target.baseline == name and ratio < target.factor for target in targets)
    return f"{figure(speeds[name])} ({ratio:.2f}{'!' if is_missed else ''})"
