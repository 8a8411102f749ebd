"""A pickled kernel includes its source and its binaries."""

import copy
import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest

import devferry as dv
from kernel_samples import check_traveller_with_records, check_travellers, travellers
from support import HELPERS, ROOT, keeps_binaries, run, run_python

SENDER = """
import pickle, sys
import devferry as dv
from devferry import lang as cuda

FACTOR = 3

@cuda.jit(device=True)
def times(x):
    return x * FACTOR

@cuda.jit
def kernel(a):
    a[cuda.grid(1)] = times(a[cuda.grid(1)])

@dv.vectorize(["intp(intp)"])
def ufunc(x):
    return times(x)

open("kernels.pickle", "wb").write(pickle.dumps((kernel, ufunc)))
"""

RECEIVER = """
kernel, ufunc = pickle.load(open("kernels.pickle", "rb"))
a = np.array([0.5, 1.5], "f4")
kernel[1, 2](a)
print(a.tolist(), ufunc([1, 2]).tolist())
"""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """Gives a function that switches to another empty cache, and returns its folder."""
    folders = (tmp_path / f"cache-{n}" for n in range(100))

    def switch():
        folder = next(folders)
        monkeypatch.setenv("DEVFERRY_CACHE_DIR", str(folder))
        return folder

    switch()
    return switch


def launched(kernel, device):
    """Launches the kernel, checks its results and returns its `cache_info()`."""
    a = dv.to_device([0, 1, 2, 3], device=device)
    kernel[1, 4](a)
    assert a.get().tolist() == [14, 15, 16, 17]
    return kernel.cache_info()


def test_everything_survives_two_round_trips(device):
    things = travellers()
    for dumps in (pickle.dumps, cloudpickle.dumps):
        stored = dumps(things)
        del things
        gc.collect()
        things = pickle.loads(stored)
        check_travellers(things, device)
    assert (things["declared"].__name__, things["declared"].__doc__) == (
        "declared",
        "Bumps each element.",
    )


@pytest.mark.parametrize("protocol", range(2, 6))
def test_signatures_and_device_functions_survive(protocol):
    things = copy.deepcopy(pickle.loads(pickle.dumps(travellers(), protocol)))
    with pytest.raises(TypeError, match=r"is void\(int64\[:\]\)"):
        things["declared"][1, 1](np.zeros(1))
    bump = things["function"]  # noqa: F841
    assert dv.vectorize("f8(f8)")("def f(x): return bump(x)")(0.5) == 14.5


def test_the_receiver_compiles_nothing(device, empty_cache):
    things = travellers()
    check_travellers(things, device)
    empty_cache()
    code = """
        from kernel_samples import check_travellers
        things = pickle.load(sys.stdin.buffer)
        check_travellers(things, sys.argv[1])
        del things["function"]
        print(sorted({tuple(each.cache_info()) for each in things.values()}))
    """
    env = {"PYTHONPATH": f"{HELPERS}:{':'.join(sys.path)}", "CC": "/nowhere/cc"}
    counts = [(0, 1), (0, 2)] if keeps_binaries(device) else [(1, 0), (2, 0)]
    assert run_python(code, device, stdin=pickle.dumps(things), env=env) == str(counts)


def test_another_back_end_recompiles_and_both_binaries_travel_on(device, empty_cache):
    first = "delayed:1" if device.backend == "cpu" else "cpu"
    kernel = travellers()["declared"]
    assert launched(kernel, first) == (1, 0)
    kernel = pickle.loads(pickle.dumps(kernel))
    assert launched(kernel, device) == (1, 0)
    empty_cache()
    kernel = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(kernel))))
    launched(kernel, first)
    assert launched(kernel, device) == ((0, 2) if keeps_binaries(device) else (1, 1))


def test_a_damaged_binary_is_rebuilt(device, empty_cache):
    kernel = travellers()["declared"]
    launched(kernel, device if keeps_binaries(device) else "cpu")
    rebuild, (*head, stored) = kernel.__reduce__()
    damaged = bytearray(stored)
    damaged[-100] ^= 1
    empty_cache()
    assert launched(rebuild(*head, bytes(damaged)), device) == (1, 0)


def test_a_ufunc_brings_a_binary_for_each_loop_and_layout_and_can_add_more(device, empty_cache):
    ufunc, a = travellers()["ufunc"], np.arange(12).reshape(3, 4)
    for values in (a, a[:, :3], a / 2):
        ufunc(values, device=device)
    empty_cache()
    ufunc = pickle.loads(pickle.dumps(ufunc))
    for values in (a, a[:, :3], a / 2, a.astype("f4")):
        assert ufunc(values, device=device).tolist() == (3 * (values + 14)).tolist()
    assert ufunc.cache_info() == ((1, 3) if keeps_binaries(device) else (4, 0))


def test_other_damage_is_a_format_error():
    rebuild, (*head, stored) = travellers()["inferred"][2, 3].__reduce__()
    for position in range(len(stored)):
        flipped = stored[:position] + bytes([stored[position] ^ 4]) + stored[position + 1 :]
        for damaged in (flipped, stored[:position]):
            with pytest.raises(dv.FormatError):
                rebuild(*head, damaged)
    with pytest.raises(dv.FormatError, match=r"version 2.*upgrade"):
        rebuild(*head, stored[:8] + b"\2" + stored[9:])


def test_a_kernel_from_main_needs_no_source_file(tmp_path):
    script = tmp_path / "sender.py"
    script.write_text(SENDER)
    run(sys.executable, script, cwd=tmp_path)
    script.unlink()
    assert run_python(RECEIVER, cwd=tmp_path) == "[1.5, 4.5] [3, 6]"


def test_a_kernel_from_an_ipython_cell(tmp_path):
    code = """
        from IPython.core.interactiveshell import InteractiveShell
        InteractiveShell.instance().run_cell(sys.stdin.read()).raise_error()
    """
    cell = f"%env A_MAGIC=1\nimport asyncio\nawait asyncio.sleep(0)\n{SENDER}"
    run_python(code, stdin=cell.encode(), cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)})
    assert run_python(RECEIVER, cwd=tmp_path) == "[1.5, 4.5] [3, 6]"


def test_the_disk_cache_is_used_and_repaired(empty_cache):
    folder = empty_cache()
    assert launched(travellers()["declared"], "cpu") == (1, 0)
    assert launched(travellers()["declared"], "cpu") == (0, 1)
    (entry,) = folder.glob("*/*")
    for damaged in (entry.read_bytes()[:-1] + b"?", entry.read_bytes()[:200], b""):
        entry.write_bytes(damaged)
        assert launched(travellers()["declared"], "cpu") == (1, 0)
        assert launched(travellers()["declared"], "cpu") == (0, 1)


def test_the_disk_cache_is_private(empty_cache):
    folder = empty_cache()
    launched(travellers()["declared"], "cpu")
    assert {path.stat().st_mode & 0o77 for path in (folder, *folder.rglob("*"))} == {0}
    next(folder.iterdir()).chmod(0o777)
    assert launched(travellers()["declared"], "cpu") == (1, 0)


def test_an_unusable_cache_is_passed_over(empty_cache):
    empty_cache().write_text("not a folder")
    assert launched(travellers()["declared"], "cpu") == (1, 0)


def test_processes_fill_the_cache_at_once(empty_cache):
    folder = empty_cache()
    code = """
        a = dv.to_device([0, 1, 2, 3], device="cpu")
        pickle.load(sys.stdin.buffer)[1, 4](a)
        print(a.get().tolist())
    """
    stored = pickle.dumps(travellers()["declared"])
    with ThreadPoolExecutor(4) as pool:
        printed = set(pool.map(lambda _: run_python(code, stdin=stored), range(4)))
    assert printed == {"[14, 15, 16, 17]"}
    assert len(list(folder.glob("*/*"))) == 1
    assert launched(travellers()["declared"], "cpu") == (0, 1)


def test_without_a_compiler_the_error_says_so(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(dv.CompileError, match="no C compiler was found"):
        launched(travellers()["declared"], "cpu")


def test_cpu_kernels_work_after_fork():
    code = """
        kernel = pickle.load(sys.stdin.buffer)
        a, b = dv.to_device([0, 1], device="cpu"), dv.to_device([0.5, 1], device="cpu")
        kernel[2, 1](a)
        if os.fork() == 0:
            kernel[2, 1](a)
            kernel[2, 1](b)
            print(a.get().tolist(), b.get().tolist(), flush=True)
            os._exit(0)
        os.wait()
    """
    stored = pickle.dumps(travellers()["inferred"])
    assert run_python(code, stdin=stored) == "[28, 29] [14.5, 15.0]"


STORED = ROOT / "tests" / "fixtures" / "kernels"


@pytest.mark.parametrize("version", sorted({"0.1.0", *(path.stem for path in STORED.glob("*"))}))
def test_kernels_that_earlier_versions_stored_still_run(device, version):
    things = pickle.loads((STORED / f"{version}.pickle").read_bytes())
    check_travellers(things, device)
    sums = dv.zeros(1, "i8", device=device)
    things["reduction"][1, 64](np.arange(100), sums)
    assert sums.item() == 4950
    halves = dv.zeros(2, "f2", device=device)  # A type that the first version lacked.
    things["inferred"][1, 2](halves)
    assert halves.get().tolist() == [14, 14]
    if version != "0.1.0":
        check_traveller_with_records(things["records"], device)
