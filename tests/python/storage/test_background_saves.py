"""`save_async` and `CheckpointManager`, in one process."""

import concurrent.futures
import ctypes
import gc
import io
import os
import signal
import subprocess
import sys
import textwrap
import threading

import fsspec
import numpy as np
import pytest
import torch

import devferry as dv
from processes import PATIENCE, started, wait_until
from support import assert_same, noise, ramp, run_python
from thread_ranks import cut, on_ranks
from write_restoring_fixtures import training_state

PRELUDE = "import os, sys, threading, time\nimport numpy as np\nimport devferry as dv\n"


class Gate:
    """A `progress` that holds a save back until it is opened."""

    def __init__(self):
        self.reached, self._opened = threading.Event(), threading.Event()

    def __call__(self, done, total):
        self.reached.set()
        assert self._opened.wait(PATIENCE)

    def open(self):
        self._opened.set()


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()


def outcome(code, *arguments):
    """The exit status, and all that the program printed."""
    command = sys.executable, "-c", PRELUDE + textwrap.dedent(code), *arguments
    with started(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        printed, _ = process.communicate(timeout=PATIENCE)
    return process.returncode, printed


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 100}], ids=["file", "folder"])
def test_it_writes_what_save_writes(options, tmp_path):
    base = ramp(4, 6)
    tree = training_state() | {
        "views": [base, base.T, base[1:, ::-2], np.broadcast_to(ramp(3), (2, 3)), ramp(0, 2)],
        "odd": [ramp(5, 4)[::-1, ::2], ramp(3, dtype=">f4"), ramp(2, 1, 3).transpose(1, 2, 0)],
        "thin": torch.ones(2, 1, 3, 3).to(memory_format=torch.channels_last),
        "points": torch.ones(2, 3, 1, 1).to(memory_format=torch.channels_last),
        "flipped": np.asfortranarray(ramp(3, 4))[::-1],
        "kernel": dv.jit("def f(a): pass"),
    }
    dv.save(tmp_path / "now", tree, metadata={"a": "b"}, **options)
    future = dv.save_async(tmp_path / "later", tree, metadata={"a": "b"}, **options)
    assert isinstance(future, concurrent.futures.Future)
    assert not future.cancel()
    assert future.result() is None

    def contents(path):
        return (
            [file.read_bytes() for file in sorted(path.iterdir())] if options else path.read_bytes()
        )

    assert contents(tmp_path / "later") == contents(tmp_path / "now")


def test_file_objects_and_urls_work_too(tmp_path):
    file, url = io.BytesIO(), f"memory://{tmp_path.name}/a"
    for place in (file, url):
        dv.save_async(place, {"a": ramp(5)}).result()
        assert_same(dv.load(place)["a"], ramp(5))
    fsspec.filesystem("memory").rm(url)


def test_a_local_file_is_committed_while_another_thread_keeps_the_gil(tmp_path):
    libc, path = ctypes.PyDLL(None), tmp_path / "a"  # Its calls do not release the GIL.
    name, interval = os.fsencode(path), sys.getswitchinterval()
    sys.setswitchinterval(PATIENCE)
    try:
        future = dv.save_async(path, noise(32 << 20))
        for _ in range(60_000):
            if (is_missing := libc.access(name, os.F_OK)) == 0:
                break
            libc.usleep(1000)
        assert not is_missing
        assert not future.done()  # That needs the GIL.
    finally:
        sys.setswitchinterval(interval)
    future.result()


def test_a_third_save_waits_for_one_of_two(gate, tmp_path):
    futures = [dv.save_async(tmp_path / name, ramp(3), progress=gate) for name in "ab"]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        third = pool.submit(dv.save_async, tmp_path / "c", ramp(3))
        assert not concurrent.futures.wait([third], 0.2).done
        gate.open()
        assert [future.result() for future in [*futures, third.result()]] == [None] * 3


def test_snapshots_reuse_their_memory(tmp_path):
    code = """
        import psutil, resource
        array = np.ones(64 << 20, "u1")
        def faults_of_a_save(size):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            future = dv.save_async(sys.argv[1], array[:size], durable=False)
            faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
            future.result()
            return faults
        faults_of_a_save(None)
        before = psutil.Process().memory_info().rss
        print(min(faults_of_a_save(None) for _ in range(3)))
        for mebibytes in range(4, 64, 4):
            faults_of_a_save(mebibytes << 20)
        print((psutil.Process().memory_info().rss - before) >> 20)
    """
    faults, growth = map(
        int, run_python(code, tmp_path / "a", env={"DEVFERRY_NUM_THREADS": "1"}).split()
    )
    assert faults < 16  # Fresh memory would take 32 at the least.
    assert growth < 100


@pytest.mark.parametrize("second", [dv.save, dv.save_async])
def test_saves_to_one_path_commit_in_the_order_of_their_calls(second, gate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path)
    first = dv.save_async("a", {"n": 1}, progress=gate)
    monkeypatch.chdir("/")
    dv.save(tmp_path / "other", {})  # Another path need not wait.
    threading.Timer(0.1, gate.open).start()
    future = second(tmp_path / "link" / "a", {"n": 2})
    concurrent.futures.wait([first, future or first])
    assert dv.load(tmp_path / "a") == {"n": 2}


def test_a_callback_may_save(tmp_path):
    later = concurrent.futures.Future()
    future = dv.save_async(tmp_path / "a", 1, progress=lambda *_: dv.save(tmp_path / "a", 0))
    future.add_done_callback(lambda _: later.set_result(dv.save_async(tmp_path / "a", 2)))
    later.result(PATIENCE).result(PATIENCE)
    assert dv.load(tmp_path / "a") == 2


def test_a_failure_is_in_the_future_and_keeps_the_old_file(tmp_path, capfd):
    dv.save(tmp_path / "a", 1)
    future = dv.save_async(tmp_path / "a", 2, progress=lambda *_: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            future.result()
    assert isinstance(dv.save_async(tmp_path / "no" / "a", 2).exception(), FileNotFoundError)
    with pytest.raises(TypeError, match="cannot save 'x'"):
        dv.save_async(tmp_path / "a", {"x": object()})
    del future
    gc.collect()
    assert (dv.load(tmp_path / "a"), capfd.readouterr().err) == (1, "")


def test_a_failure_whose_future_was_dropped_is_printed_at_once(tmp_path, capfd):
    dv.save_async(tmp_path / "no" / "a", 1)
    assert "No such file" in wait_until(lambda: capfd.readouterr().err)


@pytest.mark.parametrize(
    "call",
    [
        "main()",
        "main(); sys.exit(0)",
        "import atexit; atexit.register(main)",
        "threading.Timer(0.1, main).start()",
        "import multiprocessing as mp; mp.get_context('fork').Process(target=main).start()",
    ],
)
def test_exit_waits_and_reports_what_nobody_asked_for(call, tmp_path):
    code = f"""
        kept = []
        def main():
            dv.save_async(sys.argv[1] + "/a", np.arange(3), progress=lambda *_: time.sleep(0.1))
            kept.append(dv.save_async(sys.argv[1] + "/no/b", 1))
        {call}
    """
    status, printed = outcome(code, tmp_path)
    assert_same(dv.load(tmp_path / "a"), np.arange(3))
    assert (status, len(printed.splitlines())) == (0, 1), printed
    assert f"the background save to '{tmp_path}/no/b' failed" in printed


def test_a_forked_child_neither_waits_for_a_save_nor_disturbs_it(tmp_path):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        folder, array, go = sys.argv[1], np.arange(1 << 20), threading.Event()
        hold = lambda *_: go.wait()
        futures = [dv.save_async(f"{folder}/{n}", array, progress=hold) for n in "ab"]
        if os.fork() == 0:
            try:
                futures[0].result()
            except dv.Error as error:
                print(error)
            dv.save_async(f"{folder}/a", array + 1).result()
            sys.exit()
        assert os.wait()[1] == 0
        go.set()
    """
    assert outcome(code, tmp_path) == (
        0,
        "this save goes on in the process that this one was forked from\n",
    )
    for name in "ab":
        assert_same(dv.load(tmp_path / name), np.arange(1 << 20))


@pytest.mark.parametrize(
    "wait", ["futures[0].result()", "dv.save_async(sys.argv[1], 3)", "dv.save(sys.argv[1], 3)"]
)
def test_ctrl_c_ends_a_wait_but_not_the_saves(wait, tmp_path):
    code = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        go = threading.Event()
        futures = [dv.save_async(sys.argv[1], n, progress=lambda *_: go.wait()) for n in (1, 2)]
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            {wait}
        finally:
            go.set()
    """
    status, printed = outcome(code, tmp_path / "a")
    assert (status, printed.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")
    assert dv.load(tmp_path / "a") == 2


@pytest.fixture(params=["path", "url", "open file"])
def folder(request, tmp_path):
    url = f"memory://{tmp_path.name}/runs/a"
    yield {"path": tmp_path / "runs" / "a", "url": url, "open file": fsspec.open(url)}[
        request.param
    ]
    if request.param != "path":
        fsspec.filesystem("memory").rm(url, recursive=True)


def test_a_manager_keeps_the_highest_steps(folder):
    array = ramp(3)
    with dv.CheckpointManager(folder, keep=2) as manager:
        assert (manager.steps(), manager.latest()) == ([], None)
        for step in (0, 9, 10, np.int64(10**9)):
            array[:] = step
            future = manager.save(step, {"a": array})
    assert future.done()
    manager = dv.CheckpointManager(folder, keep=2)
    assert (manager.steps(), manager.latest()) == ([10, 10**9], 10**9)
    assert dv.load(manager.path(10))["a"].get().tolist() == [10] * 3

    # A job that went back to an earlier step loses neither that nor the later ones.
    for step in (4, 5, 5):
        manager.save(step, {"a": step}).result()
        assert manager.steps() == [step, 10, 10**9]


def test_a_manager_lists_no_partial_step_and_clears_only_its_own_litter(tmp_path):
    litter = "rank-00000-of-00002.0123456789ab.safetensors"
    names = [
        f"step-00000003/{litter}",
        f"step-00000004/{litter}",
        "step-00000004/notes",
        "step-5/a",
        "step-00000006",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with dv.CheckpointManager(tmp_path, keep=1) as manager:
        assert manager.steps() == []
        manager.save(1, {})
    assert [(tmp_path / name).exists() for name in names] == [False, False, True, True, True]
    assert not (tmp_path / "step-00000003").exists()


@pytest.mark.parametrize(
    "call",
    [lambda m: m.save(3, {}), lambda m: m.wait(), lambda m: m.latest(), lambda m: m.__exit__(None)],
    ids=["save", "wait", "latest", "exit"],
)
def test_a_failed_step_deletes_nothing_and_raises_from_the_next_call(call, tmp_path, capfd):
    manager = dv.CheckpointManager(tmp_path, keep=1)
    manager.save(1, {})
    manager.path(2).touch()
    concurrent.futures.wait([manager.save(2, {})])
    with pytest.raises(NotADirectoryError):
        call(manager)
    assert manager.steps() == [1]
    assert isinstance(manager.save(2, {}).exception(), NotADirectoryError)
    manager.save(4, {}).result()  # The future has told of that failure.
    assert (manager.steps(), capfd.readouterr().err) == ([4], "")


def test_ranks_stay_in_step_if_only_one_has_asked_for_a_failure(tmp_path):
    def work(group):
        manager = dv.CheckpointManager(tmp_path, group=group)
        future = manager.save(1, {"a": group.rank})
        if group.rank == 0:
            future.exception()
        with pytest.raises(
            (dv.Error, ValueError)[group.rank], match=("skipped this step", "differs")[group.rank]
        ):
            manager.save(2, {}).result()
        manager.save(3, {"w": cut(ramp(4), group.rank, 2)}).result()
        return manager.steps()

    assert on_ranks(2, work) == [[3], [3]]


def test_a_manager_explains_wrong_arguments(tmp_path):
    for keep, error in ((0, ValueError), (1.5, TypeError)):
        with pytest.raises(error, match="keep"):
            dv.CheckpointManager(tmp_path, keep=keep)
    for step, error in ((-1, ValueError), ("1", TypeError), (None, TypeError)):
        with pytest.raises(error, match="step"):
            dv.CheckpointManager(tmp_path).save(step, {})
    with pytest.raises(TypeError, match="a path or a URL"):
        dv.CheckpointManager(io.BytesIO())


def test_ranks_that_never_ask_their_futures_recover_from_one_failure(tmp_path):
    def work(group):
        raised = []
        with dv.CheckpointManager(tmp_path, group=group) as manager:
            for step in range(1, 7):
                try:
                    manager.save(step, {"a": object() if (step, group.rank) == (2, 1) else step})
                except TypeError:
                    raised.append(step)
        return raised, manager.steps()

    assert on_ranks(2, work) == [([3], [1, 4, 5, 6]), ([2], [1, 4, 5, 6])]


def test_a_step_that_is_a_link_to_another_run_is_never_deleted(tmp_path):
    first, second = (dv.CheckpointManager(tmp_path / name, keep=1) for name in "ab")
    first.save(1, {"a": ramp(3)}).result()
    (tmp_path / "b").mkdir()
    second.path(1).symlink_to(first.path(1))
    second.save(2, {}).result()
    assert_same(dv.load(first.path(1))["a"], ramp(3))


def test_an_orphan_that_was_forked_during_a_save_does_not_hold_the_folder(tmp_path):
    code = """
        import signal
        began = threading.Event()
        hold = lambda *_: (began.set(), time.sleep(300))
        dv.save_async(sys.argv[1], np.ones(3), max_shard_size=100, progress=hold)
        began.wait()
        if os.fork() == 0:
            print("forked", flush=True)
            sys.stdin.read()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    command = sys.executable, "-c", PRELUDE + textwrap.dedent(code), tmp_path
    with started(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert (parent.stdout.readline(), parent.wait()) == ("forked\n", -signal.SIGKILL)
        dv.save_async(tmp_path, {"a": 1}, max_shard_size=100).result(PATIENCE)
