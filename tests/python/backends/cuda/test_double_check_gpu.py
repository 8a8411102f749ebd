"""`scripts/check-gpu`, without its build."""

import os
import subprocess
import sys

from support import ROOT


def test_check_gpu_fails_at_once_without_a_gpu():
    env = os.environ | {"CUDA_DOUBLE_DEVICES": "0", "PYTHON": sys.executable}
    done = subprocess.run(ROOT / "scripts" / "check-gpu", env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "finds no GPU" in done.stderr
