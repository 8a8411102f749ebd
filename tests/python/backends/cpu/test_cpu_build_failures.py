"""A `cpu` kernel that cannot be built says why."""

import re
import tempfile

import pytest

import devferry as dv
from support import run_python


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The temporary folder, which must be left empty."""
    (folder := tmp_path / "scratch").mkdir()
    tempfile.gettempdir()  # Makes Python cache its own temporary folder before TMPDIR changes.
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("DEVFERRY_CACHE_DIR", str(tmp_path / "cache"))
    yield folder
    assert list(folder.iterdir()) == []


def store_seven():
    array = dv.zeros(1, "i4", device="cpu")
    dv.jit("def store(a): a[0] = 7")[1, 1](array)
    return array.item()


def test_no_room_for_the_source_or_the_library(scratch):
    """A limit on file size stands in for a full disk."""
    code = """
        import resource
        kernel, array = dv.jit("def store(a): a[0] = 7"), dv.zeros(1, "i4", device="cpu")
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        for limit in (0, 100, 1 << 16, most):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, most))
            try:
                kernel[1, 1](array)
            except dv.CompileError as error:
                print(repr(str(error)))
        print(array.item())
    """
    # Padding makes the library larger than the source.
    (padding := scratch.parent / "padding.c").write_text("char padding[1 << 17] = {1};")
    none, some, library, value = run_python(code, env={"CC": f"cc {padding}"}).splitlines()
    for message in (none, some):
        assert re.search(rf"cannot write {scratch}/.*kernel\.c: File too large.*TMPDIR", message)
    assert re.search("File too large|File size limit", library)
    assert value == "7"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("kill -9 $$", r"killed by signal 9 \(Killed\)"),
        ("echo so far; kill -15 $$", r"killed by signal 15 \(Terminated\)\nso far"),
        ("exit 3", "ended with status 3, and printed nothing"),
        ("exit 0", "wrote no library"),
        ('while [ "$1" != -o ]; do shift; done; : > "$2"', "wrote no library"),
        # The compiler's message is reported even if every file that it wrote is gone.
        ('rm -r "$TMPDIR"/*; echo No space left on device >&2; exit 1', "failed:\nNo space left"),
    ],
)
def test_a_compiler_that_fails(script, message, scratch, monkeypatch):
    (compiler := scratch.parent / "compiler").write_text(script)
    with monkeypatch.context() as patch:
        patch.setenv("CC", f"sh {compiler}")
        with pytest.raises(dv.CompileError, match=message):
            store_seven()
    assert store_seven() == 7


def test_a_missing_temporary_folder(scratch, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch / "absent"))
    with pytest.raises(dv.CompileError, match=r"absent.*No such file.*set TMPDIR"):
        store_seven()
