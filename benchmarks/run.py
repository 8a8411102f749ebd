"""Run every benchmark, or those named: `python benchmarks/run.py [NAME ...] [--OPTION ...]`."""

import argparse
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
NOT_BENCHMARKS = {"harness", "numba_names", "numba_suite", "run"}


def main() -> None:
    """Give each benchmark a process of its own, and pass on the options."""
    available = sorted({path.stem for path in FOLDER.glob("*.py")} - NOT_BENCHMARKS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(available))
    arguments, options = parser.parse_known_args()
    for name in arguments.names:
        if name not in available:
            parser.error(f"no benchmark {name!r}; there are: {', '.join(available)}")
    for name in arguments.names or available:
        command = [sys.executable, str(FOLDER / f"{name}.py"), *options]
        if subprocess.run(command, check=False).returncode != 0:
            sys.exit(f"benchmark {name} failed")


if __name__ == "__main__":
    main()
