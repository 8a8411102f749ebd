"""Stores kernels pickled by this version, which every later version must load and run.

usage: python write_kernel_fixtures.py ../../fixtures/kernels/VERSION.pickle

It refuses a file that exists: stored pickles are never rewritten.
"""

import os
import pickle
import sys
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent


def main(path):
    # Compiled under a relative name, so that the stored kernels name no folder of this machine.
    samples = {}
    os.chdir(FOLDER)
    exec(compile(Path("kernel_samples.py").read_text(), "kernel_samples.py", "exec"), samples)
    things = samples["travellers"]()
    samples["check_travellers"](things, "cpu")
    things["records"] = samples["traveller_with_records"]()
    things["records"](np.zeros(1, [("id", "u1"), ("weight", "f2")]), (7, 10), None)
    with path.open("xb") as file:
        pickle.dump(things | {"reduction": samples["reduce_blocks"]}, file, protocol=4)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
