"""CUDA copies, transfers, checkpoints and allocation, against the driver and other libraries."""

import argparse
import sys

from gpu_cases import allocation, checkpoints, converting, layouts, transfers
from gpu_cases.bench import Bench
from gpu_cases.libraries import DEVICE

import devferry as dv

SECTIONS = {
    "permutations": layouts.report_permutations,
    "transfers": transfers.report,
    "checkpoints": checkpoints.report,
    "narrow": layouts.report_narrow_layouts,
    "conversions": converting.report_conversions,
    "plans": converting.report_plans,
    "fills": layouts.report_fills,
    "allocation": allocation.report,
}


def main() -> None:
    """Print each section's table, if there is a GPU. Only an error or a wrong result fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender")
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    parser.add_argument("--verbose", action="store_true", help="name each case as it starts")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in arguments.sections:
        if name not in SECTIONS:
            parser.error(f"no section {name!r}; there are: {', '.join(SECTIONS)}")
    try:
        queue = dv.Queue(DEVICE)
    except dv.DeviceError as error:
        print(f"The GPU benchmark was not run: {error}")
        return

    bench = Bench(queue, arguments.rounds, arguments.folder, verbose=arguments.verbose)
    print(f"{queue.device.name}; {', '.join(bench.libraries)}")
    if bench.is_small:
        print("This is the driver double, with small arrays. Its figures say nothing about a GPU.")
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](bench)
    bench.print_targets()
    sys.exit(1 if bench.has_failed else 0)


if __name__ == "__main__":
    main()
