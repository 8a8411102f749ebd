"""Starting other processes, waiting on them and leaving none behind."""

import contextlib
import ipaddress
import os
import subprocess
import time
from unittest import mock

import dask
import psutil
from distributed import Client, LocalCluster

# A timeout in seconds. Only a failing test waits this long.
PATIENCE = 300


def wait_until(condition):
    """Polls `condition`, and returns its first true result."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    return []


@contextlib.contextmanager
def started(*command, env=None, **options):
    """A running command. It and its descendants are killed when the block ends."""
    merged = {
        name: value for name, value in (os.environ | (env or {})).items() if value is not None
    }
    with subprocess.Popen(list(map(str, command)), env=merged, text=True, **options) as process:
        try:
            yield process
        finally:
            for member in family(process.pid) if process.poll() is None else []:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


@contextlib.contextmanager
def local_cluster(folder, workers):
    """The client of a Dask cluster on loopback."""
    # Dask edits this process's environment before it spawns a worker.
    with (
        mock.patch.dict(os.environ),
        # The cluster would give up on a killed worker that takes 15 seconds to come back.
        dask.config.set({"distributed.deploy.lost-worker-timeout": PATIENCE}),
        LocalCluster(
            host="127.0.0.1",
            threads_per_worker=1,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=str(folder),
            # Workers get a separate kernel cache, so a binary can reach them only in a pickle.
            env={"DEVFERRY_CACHE_DIR": str(folder / "kernels")},
            memory_limit=0,
            n_workers=workers,
        ) as cluster,
        Client(cluster, timeout=PATIENCE, set_as_default=False) as client,
    ):
        yield client


def assert_loopback_only(pid):
    """Checks that `pid` and its descendants use no address that another machine could reach.

    Returns the ports that they listen on.
    """
    ports = set()
    for member in family(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in member.net_connections("inet"):
                assert ipaddress.ip_address(connection.laddr.ip).is_loopback, connection
                if connection.status == psutil.CONN_LISTEN:
                    ports.add(connection.laddr.port)
    return ports
