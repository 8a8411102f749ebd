"""Real ranks of `torch.distributed` on loopback, which run the functions of `torch_ranks.py`.

PyTorch takes seconds to import, so one process does that and forks the ranks of every job.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from processes import PATIENCE, started


@contextlib.contextmanager
def gloo_jobs():
    """Gives `run(size, function, *arguments)`, which returns each rank's result.

    That is None for a rank that was killed. A rank that raises fails the test.
    """
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with started(
        sys.executable, __file__, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:

        def run(size, function, *arguments):
            print(
                json.dumps([size, function, *arguments], default=str), file=server.stdin, flush=True
            )
            outcomes = json.loads(server.stdout.readline())
            assert not (errors := [one["error"] for one in outcomes if "error" in one]), "\n".join(
                errors
            )
            return [one["result"] for one in outcomes]

        yield run


def _be_rank(folder, rank, size, function, arguments):
    import torch.distributed as dist

    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        outcome = {"result": function(*arguments)}
    except BaseException:
        outcome = {"error": traceback.format_exc()}
    Path(folder, str(rank)).write_text(json.dumps(outcome))


def _outcome(process, path):
    process.join(PATIENCE)
    if process.exitcode == -signal.SIGKILL:
        return {"result": None}
    if process.exitcode != 0:
        process.kill()
        return {"error": f"a rank hung or crashed, with status {process.exitcode}"}
    return json.loads(path.read_text())


def _serve():
    import torch_ranks

    for line in sys.stdin:
        size, name, *arguments = json.loads(line)
        with tempfile.TemporaryDirectory() as folder:
            ranks = [
                multiprocessing.get_context("fork").Process(
                    target=_be_rank,
                    args=(folder, rank, size, getattr(torch_ranks, name), arguments),
                )
                for rank in range(size)
            ]
            for process in ranks:
                process.start()
            outcomes = [_outcome(p, Path(folder, str(rank))) for rank, p in enumerate(ranks)]
        print(json.dumps(outcomes), flush=True)


if __name__ == "__main__":
    _serve()
