"""Another interpreter that runs what it is sent, and what the kernel says of shared memory."""

import ast
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import devferry as dv

MIB = 1 << 20


class OtherProcess:
    """Shares nothing with this process but two pipes. Its code sees os, pickle, np and dv."""

    def __init__(self, **env):
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | env,
        )
        self.pid = self.process.pid

    def start(self, code, **variables):
        pickle.dump((textwrap.dedent(code), variables), self.process.stdin)
        self.process.stdin.flush()

    def result(self):
        """Raises `EOFError` if the process has died."""
        error, value = pickle.load(self.process.stdout)
        if error is not None:
            raise error
        return value

    def __call__(self, code, **variables):
        """Sets the variables, runs `code`, and returns the value of a final expression."""
        self.start(code, **variables)
        return self.result()

    def stop(self):
        """Returns once all of its threads have stopped."""
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()


def segments(pid="self"):
    """The bytes of memory in each host segment that a process has open, by its inode."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if str(path.readlink()).startswith("/memfd:devferry"):
                status = path.stat()
                found[status.st_ino] = status.st_blocks * 512
    return found


def shared_bytes(pid="self"):
    return sum(segments(pid).values())


def descriptor_count(pid="self"):
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def _evaluate(code, scope):
    tree = ast.parse(code)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(tree, "<other process>", "exec"), scope)
    return eval(compile(ast.fix_missing_locations(ast.Expression(last)), "<last>", "eval"), scope)


def _serve():
    scope = {"os": os, "pickle": pickle, "np": np, "dv": dv, "MIB": MIB}
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while requests.peek(1):
        code, variables = pickle.load(requests)
        scope.update(variables)
        del variables
        try:
            reply = pickle.dumps((None, _evaluate(code, scope)))
        except Exception as error:
            reply = pickle.dumps((error, None))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve()
