"""Child processes that may hang, even inside the driver, without making this process wait."""

import contextlib
import os
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from check_gpu import ROOT

POLL_SECONDS = 0.05

# Changes to the environment. None removes a variable.
Settings = Mapping[str, str | None]

_running: set["Child"] = set()


def _isolate() -> None:
    os.setpgrp()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class Child:
    """A command in its own process group.

    It prints to a file, because a process that cannot be killed would keep a pipe open.
    """

    def __init__(self, command: Sequence[str | Path], settings: Settings | None = None) -> None:
        merged = {**os.environ, "PYTHONFAULTHANDLER": "1", **(settings or {})}
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={name: value for name, value in merged.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            preexec_fn=_isolate,
        )
        _running.add(self)

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._process.poll()

    @property
    def output(self) -> str:
        """What it has printed so far."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait(self, seconds: float) -> int | None:
        """Wait at most `seconds` for it to end, and return `status`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(seconds, 0))
        return self.status

    def dump_stacks(self) -> None:
        """Make a Python child print its threads' stacks and abort. This needs no GIL."""
        self._process.send_signal(signal.SIGABRT)
        self.wait(1)

    def stop(self) -> None:
        """End it and whatever it started. A process that survives SIGKILL is left behind."""
        if self not in _running:
            return
        _running.remove(self)
        # SIGTERM comes first so that Ninja stops its compilers, which have their own groups.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
            self.wait(0.25)


def stop_all() -> None:
    """Stop every child that has not been stopped yet."""
    for child in list(_running):
        child.stop()


def run(command: Sequence[str | Path], deadline: float) -> tuple[int | None, str]:
    """Return a command's status and output. The status is None if it was stopped at `deadline`."""
    child = Child(command)
    status = child.wait(deadline - time.monotonic())
    child.stop()
    return status, child.output


def describe_exit(status: int) -> str:
    """Put an exit status into words."""
    return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or str(status)
