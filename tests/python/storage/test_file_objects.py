"""Binary file objects, and the URLs that need no server."""

import gzip
import io
import os
import threading
import zipfile

import fsspec
import numpy as np
import pytest

import devferry as dv
from support import assert_same, noise, ramp, run_python

TREE = {"a": noise((3 << 20) + 1), "b": noise((700, 1000), "f4").T, "step": 7}


def assert_is_tree(loaded):
    assert loaded["step"] == 7
    assert_same(loaded["a"], TREE["a"])
    assert_same(loaded["b"], TREE["b"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("local") / "state.safetensors"
    dv.save(path, TREE, durable=False)
    return path.read_bytes()


@pytest.fixture
def memory():
    yield fsspec.filesystem("memory")
    fsspec.filesystem("memory").rm("/", recursive=True)


class Trickle(io.RawIOBase):
    """Takes and gives fewer bytes than it is asked to, as raw files may."""

    def __init__(self, data=b""):
        self.inner = io.BytesIO(data)
        self.seek, self.tell = self.inner.seek, self.inner.tell

    readable = writable = seekable = lambda self: True

    def readinto(self, out):
        return self.inner.readinto(memoryview(out)[:1_000_003])

    def write(self, data):
        return self.inner.write(data[:1_000_003])


def test_a_file_object_gets_the_bytes_of_a_file(data, device):
    file = io.BytesIO()
    dv.save(file, TREE)
    assert (file.getvalue(), file.closed) == (data, False)
    assert_is_tree(dv.load(file, device=device))
    again = io.BytesIO()
    dv.save(again, dv.load(file, device=device))
    assert_is_tree(dv.load(again))


def test_short_reads_and_writes(data):
    file = Trickle()
    dv.save(file, TREE)
    assert file.inner.getvalue() == data
    assert_is_tree(dv.load(Trickle(data)))


def test_a_pipe_can_be_written(data):
    reading, writing = os.pipe()
    received = []
    with open(reading, "rb") as source:
        with pytest.raises(ValueError, match="not seekable"):
            dv.load(source)
        thread = threading.Thread(target=lambda: received.append(source.read()))
        thread.start()
        with open(writing, "wb") as sink:
            dv.save(sink, TREE)
        thread.join()
    assert received == [data]


def test_a_checkpoint_starts_at_the_files_position(tmp_path):
    with (tmp_path / "both").open("a+b") as file:
        file.write(b"preamble")
        dv.save(file, TREE)
        file.seek(8)
        assert_is_tree(dv.load(file))
        assert file.tell() == 8
        with dv.open(file) as opened:
            assert_same(opened["b"][5].read(), TREE["b"][5])


def test_compressed_files_and_archives(tmp_path):
    with gzip.open(tmp_path / "state.gz", "wb") as file:
        dv.save(file, {"w": ramp(9)})
    with gzip.open(tmp_path / "state.gz") as file:
        assert_same(dv.load(file)["w"], ramp(9))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive, archive.open("in", "w") as file:
        dv.save(file, {"w": ramp(9)})
    assert_same(dv.load(f"zip://in::{tmp_path}/a.zip")["w"], ramp(9))


def test_an_array_that_changes_between_the_two_passes_is_reported():
    array = np.zeros(9 << 20, "u1")

    class Meddling(io.BytesIO):
        def write(self, data):
            array[-1] = 1
            return super().write(data)

    file = Meddling()
    with pytest.raises(dv.Error, match="changed while it was being saved"):
        dv.save(file, array)
    with pytest.raises(dv.FormatError):
        dv.load(file)


def test_damage_and_truncation(data):
    for position in (20, len(data) // 2, len(data) - 1):
        damaged = bytearray(data)
        damaged[position] ^= 1
        with pytest.raises(dv.FormatError):
            dv.load(io.BytesIO(damaged))
    file = io.BytesIO(data)
    with dv.open(file) as opened, pytest.raises(dv.FormatError, match="truncated while open"):
        file.truncate(1 << 20)
        opened["a"].read()


def test_wrong_files_are_explained(tmp_path):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        dv.save(Full(), TREE)
    with pytest.raises(TypeError, match="binary"):
        dv.save(io.StringIO(), TREE)
    with pytest.raises(ValueError, match="needs a path or a URL"):
        dv.save(io.BytesIO(), TREE, max_shard_size=10)
    dv.save(tmp_path, {"w": ramp(2)}, max_shard_size=10)
    with (tmp_path / "model.safetensors.index.json").open("rb") as file:
        with pytest.raises(dv.FormatError, match="pass its path"):
            dv.load(file)
        with pytest.raises(ValueError, match="not writable"):
            dv.save(file, TREE)


def test_exit_while_a_daemon_thread_saves():
    code = """
        import threading, time
        started = threading.Event()
        class Slow:
            def write(self, data):
                started.set()
                while True:
                    time.sleep(1e-4)
        threading.Thread(target=dv.save, args=(Slow(), 1), daemon=True).start()
        started.wait()
        class Lingering:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)
        lingering = Lingering()
        print("done")
    """
    assert run_python(code) == "done"


def test_any_file_system_of_fsspec(data, memory):
    def cancel(done, total):
        if done == total:
            raise KeyboardInterrupt

    dv.save("memory://run/state", TREE)
    with pytest.raises(KeyboardInterrupt):
        dv.save("memory://run/state", {"other": ramp(3)}, progress=cancel)
    assert memory.cat("/run", recursive=True, on_error="omit") == {"/run/state": data}
    assert_is_tree(dv.load("memory://run/state"))
    for _ in range(3):
        dv.save("memory://model", TREE, max_shard_size="3MB")
        assert_is_tree(dv.load("memory://model"))
        assert len(memory.ls("/model")) == 3


def test_a_file_url_is_a_local_file(tmp_path):
    dv.save(f"file://{tmp_path}/state", TREE)
    assert_is_tree(dv.load(f"file://{tmp_path}/state", mmap=True))


def test_a_url_without_fsspec_names_the_extra():
    code = """
        sys.modules["fsspec"] = None
        try:
            dv.load("memory://state")
        except ImportError as error:
            print(error)
    """
    assert "extra 'remote'" in run_python(code)
