"""A save replaces its file completely or not at all. The C++ tests add a failing device."""

import errno
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import devferry as dv
from support import assert_same, noise, ramp, run_python

LARGE = 70 << 20  # Large enough for one progress report between the first and the last.


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "state.safetensors"
    dv.save(path, np.array([1, 2, 3]))
    return path


def assert_untouched(path):
    assert dv.load(path).get().tolist() == [1, 2, 3]
    assert os.listdir(path.parent) == [path.name]


def start_saver(path, code):
    prelude = f"import os, sys, numpy as np, devferry as dv\npath = {str(path)!r}\n"
    return subprocess.Popen([sys.executable, "-c", prelude + code], stdout=subprocess.PIPE)


def test_a_saver_killed_halfway(path):
    kill = "lambda done, _: done and os.kill(os.getpid(), 9)"
    code = f"dv.save(path, np.ones({LARGE}, 'u1'), progress={kill})"
    with start_saver(path, code) as saver:
        assert saver.wait() == -signal.SIGKILL
    assert dv.load(path).get().tolist() == [1, 2, 3]
    dv.save(path, np.array([1, 2, 3]))
    assert_untouched(path)


def test_savers_killed_at_any_moment_leave_no_pile(path):
    code = """
dv.save(path, np.array([1, 2, 3]), durable=False)
print("saving", flush=True)
while True:
    dv.save(path, np.array([1, 2, 3]), durable=False)
"""
    for delay in range(6):
        with start_saver(path, code) as saver:
            assert saver.stdout.readline() == b"saving\n"
            time.sleep(delay / 300)
            saver.kill()
            assert saver.wait() == -signal.SIGKILL
        assert dv.load(path).get().tolist() == [1, 2, 3]
        assert len(os.listdir(path.parent)) <= 2
    dv.save(path, np.array([1, 2, 3]))
    assert_untouched(path)


@pytest.mark.parametrize("moment", [0, 64 << 20, LARGE])
def test_an_exception_from_progress_abandons_the_save(moment, path):
    def interrupt(done, _):
        if done == moment:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dv.save(path, np.zeros(LARGE, "u1"), durable=False, progress=interrupt)
    assert_untouched(path)


def test_ctrl_c_stops_a_save_between_chunks(path):
    """The callback is a C function, so it sends the signal and leaves `save` to notice it."""
    code = f"""
        import ctypes, functools, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        send = functools.partial(ctypes.CDLL(None).kill, os.getpid(), signal.SIGINT)
        try:
            dv.save(sys.argv[1], np.zeros({LARGE}, "u1"), progress=send)
        except KeyboardInterrupt:
            print("stopped")
    """
    assert run_python(code, path) == "stopped"
    assert_untouched(path)


def test_no_room_for_the_file(path):
    """A limit on file size stands in for a full disk."""
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

        def limit_later(done, total):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

        for nbytes, progress in [(2 << 20, None), (900_000, limit_later)]:
            try:
                dv.save(sys.argv[1], np.ones(nbytes, "u1"), progress=progress)
            except OSError as error:
                print(error.errno, error.filename)
    """
    assert run_python(code, path).splitlines() == [f"{errno.EFBIG} {path}"] * 2
    assert_untouched(path)


def test_modes(path):
    old_mask = os.umask(0o027)
    try:
        dv.save(path.with_name("new"), 1)
        assert stat.S_IMODE(path.with_name("new").stat().st_mode) == 0o640
        for mode in (0o600, 0o666, 0o444):
            path.chmod(mode)
            dv.save(path, mode)
            assert (stat.S_IMODE(path.stat().st_mode), dv.load(path)) == (mode, mode)
    finally:
        os.umask(old_mask)


def test_saving_over_the_source_of_the_data(path):
    host = noise(1 << 20)
    dv.save(path, {"w": host})
    mapped = np.memmap(path, "u1", "r")[-host.nbytes :]
    with dv.open(path) as before:
        dv.save(path, {"w": mapped[::-1]})
        assert_same(before["w"].read(), host)
    assert_same(dv.load(path)["w"], host[::-1])


def test_a_symbolic_link_is_followed_and_kept(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    for link, target in [("latest", path.name), ("dangling", "not-yet")]:
        os.symlink(target, link)
        dv.save(link, link)
        assert (os.readlink(link), dv.load(target)) == (target, link)


def test_paths_that_cannot_be_replaced(path):
    with pytest.raises(FileNotFoundError):
        dv.save(path.parent / "absent" / "state", 1)
    with pytest.raises(FileNotFoundError):
        dv.save("", 1)
    with pytest.raises(IsADirectoryError):
        dv.save(path.parent, 1)
    os.mkfifo(path.with_name("pipe"))
    with pytest.raises(ValueError, match="not a regular file"):
        dv.save(path.with_name("pipe"), 1)
    longest = path.with_name("x" * 255)
    dv.save(longest, 1)
    assert dv.load(longest) == 1


def test_savers_and_readers_at_once(path):
    def save_often(value):
        for _ in range(30):
            dv.save(path, np.full(50_000, value), durable=False)

    save_often(0)
    with ThreadPoolExecutor(4) as threads:
        savers = [threads.submit(save_often, value) for value in range(4)]
        is_last = False
        while not is_last:
            is_last = all(saver.done() for saver in savers)
            assert np.ptp(dv.load(path).get()) == 0
    assert [saver.exception() for saver in savers] == [None] * 4
    assert os.listdir(path.parent) == [path.name]


def test_an_array_that_changes_meanwhile_still_gives_a_sound_file(path):
    host, saved = ramp(1 << 21), threading.Event()

    def churn():
        while not saved.is_set():
            np.add(host, 1, out=host)

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        dv.save(path, host, durable=False)
    finally:
        saved.set()
        thread.join()
    assert dv.load(path).shape == host.shape
