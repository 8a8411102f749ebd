"""Starting real MPI ranks."""

import subprocess
import sys
from pathlib import Path

from processes import PATIENCE, started

# MPICH's default launcher and transports listen on every interface. The ones chosen here open no
# port.
MPIEXEC = Path(sys.executable).with_name("mpiexec.gforker")
ONE_MACHINE = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm"}


def launch(ranks, script, *arguments):
    """With `-m mpi4py`, an exception on one rank ends them all."""
    command = [MPIEXEC, "-n", ranks, sys.executable, "-m", "mpi4py", script, *arguments]
    return started(*command, env=ONE_MACHINE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def finish(ranks, script, *arguments):
    with launch(ranks, script, *arguments) as job:
        printed, _ = job.communicate(timeout=PATIENCE)
    assert job.returncode == 0, printed
    return printed
