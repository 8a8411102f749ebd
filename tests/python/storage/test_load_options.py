"""`load` with `framework="numpy"`, `select`, `dtype`, `mmap` and `verify`, and the disk's paths."""

import ctypes
import json
import mmap
import os
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import devferry as dv
from checkpoint_files import evict, flip, join, split
from devferry._command import main
from support import NESTED, assert_same, noise, ramp, run, run_python

MIB = 1 << 20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def test_arrays_keep_their_order_of_axes_and_their_ties(path):
    last = ramp(2, 4, 5, 3).transpose(0, 3, 1, 2)
    records = noise((3, 2), NESTED).T
    tree = {
        "w": last,
        "same": last,
        "part": last[1, :, ::2],
        "gaps": ramp(6, 4)[::2].T,
        "r": records,
    }
    dv.save(path, tree)
    loaded = dv.load(path, framework="numpy")
    for name, array in tree.items():
        assert_same(loaded[name], array)
        assert loaded[name].flags.writeable
        assert name == "gaps" or loaded[name].strides == array.strides
    assert loaded["gaps"].flags.f_contiguous
    assert loaded["same"] is loaded["w"]
    assert np.shares_memory(loaded["part"], loaded["w"])
    assert dv.load(path)["w"].strides == np.ascontiguousarray(last).strides
    assert dv.load(path, framework="numpy", select="same")["same"].strides == last.strides


def test_select(path):
    layers = [{"w": ramp(2) + i, "n": i} for i in range(11)]
    dv.save(path, {"model": {"layers": layers, "flat.name": ramp(3)}, "step": 7, "none": {}})

    def selected(names):
        return repr(dv.load(path, select=names, framework="numpy"))

    assert selected("step") == "{'step': 7}"
    assert selected(["model.layers.1", "none"]) == repr(
        {"model": {"layers": {1: layers[1]}}, "none": {}}
    )
    assert selected(["model.layers.", "model.layers.2.n"]) == repr({"model": {"layers": layers}})
    assert selected("model.flat") == repr({"model": {"flat.name": ramp(3)}})
    assert selected([]) == "{}"
    with pytest.raises(ValueError, match=r"nothing named 'mod', 'step\.x'"):
        dv.load(path, select=["mod", "step.x", "step"])
    with pytest.raises(TypeError, match="select"):
        dv.load(path, select=5)


def test_select_does_not_expand_a_broadcast_view(path):
    row = ramp(1000)
    dv.save(path, {"row": row, "all": np.broadcast_to(row, (10**6, 1000))})
    assert dv.load(path, select="all")["all"].buffer.nbytes == row.nbytes


def test_ties_survive_another_view_between_them(path):
    weights = ramp(4, dtype="f4")
    dv.save(path, [weights, weights.view("i4"), weights])
    first, _, last = dv.load(path, dtype="f2", framework="numpy")
    assert first is last


def test_select_reads_nothing_else(path):
    big = noise((64, MIB // 16))
    dv.save(path, {"big": big, "row": big[2], "kernel": dv.jit("def f(a): pass")})
    flip(path, 3 * MIB)
    reports = []
    row = dv.load(path, select="row", progress=lambda *report: reports.append(report))["row"]
    assert_same(row, big[2])
    assert (row.buffer.nbytes, reports[-1]) == (big[2].nbytes, (big[2].nbytes,) * 2)


@pytest.mark.parametrize("framework", [None, "numpy"])
def test_dtype_converts_only_floating_point_arrays(framework, path):
    weights = np.random.default_rng(0).normal(size=(5, 7)).astype("f4").T
    floats = {"w": weights, "tied": weights.T[1:], "half": ramp(3, dtype=">f2")}
    mixed = ramp(4, dtype="f8")
    others = {"ids": ramp(4), "z": ramp(2, dtype="c8"), "bits": mixed.view("u8")}
    dv.save(path, floats | others | {"mixed": mixed, "lr": 0.1})
    loaded = dv.load(path, dtype="bfloat16", framework=framework)
    for name, array in (floats | {"mixed": mixed}).items():
        assert_same(loaded[name], array.astype(ml_dtypes.bfloat16))
    for name, array in others.items():
        assert_same(loaded[name], array)
    assert np.shares_memory(np.asarray(loaded["w"]), np.asarray(loaded["tied"]))
    assert loaded["lr"] == 0.1
    with pytest.raises(TypeError, match="floating-point"):
        dv.load(path, dtype="int8", framework=framework)


def test_mmap_gives_read_only_arrays_over_the_file(path):
    weights = ramp(300, 4)
    dv.save(path, {"w": dv.to_device(weights, device="opencl"), "a": weights, "b": weights[::-1]})
    with dv.using(device="opencl"):
        loaded = dv.load(path, mmap=True)
    assert_same(loaded["b"], weights[::-1])
    assert (loaded["w"].device, loaded["w"].buffer.readonly) == (dv.Device("cpu"), True)
    array = dv.load(path, mmap=True, framework="numpy")["a"]
    assert not array.flags.writeable
    flip(path, -4)
    assert loaded["a"].get()[-1, -1] == array[-1, -1] == 1199 ^ 0xFF
    dv.save(path, {})
    assert array[0, 1] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"mmap": True, "dtype": "f2"},
        {"mmap": True, "device": "opencl"},
        {"mmap": True, "like": [0]},
        {"like": [0], "framework": "numpy"},
        {"framework": "tensorflow"},
        {"framework": "numpy", "device": "opencl"},
        {"framework": "numpy", "kind": "host"},
    ],
    ids=str,
)
def test_options_that_conflict(options, path):
    dv.save(path, [ramp(3)])
    with pytest.raises(ValueError, match=r"mmap|like|framework|NumPy"):
        dv.load(path, **options)


@pytest.mark.parametrize("rewrite", ["safetensors", "json"])
def test_a_rewritten_file_needs_verify_false(rewrite, path):
    dv.save(path, {"model": {"w": ramp(3)}, "step": 7}, metadata={"run": "a"})
    header, data = split(path)
    if rewrite == "json":
        header["__metadata__"]["run"] = "b"
        path.write_bytes(join(json.dumps(header, separators=",:").encode(), data))
    else:
        safetensors.numpy.save_file(
            {"model.w": ramp(3)}, path, header["__metadata__"] | {"run": "b"}
        )
    with pytest.raises(dv.FormatError, match="verify=False"):
        dv.load(path)
    assert_same(dv.load(path, verify=False)["model.w"], ramp(3))
    target = dv.load_into(path, {"model": {"w": np.zeros(3, "i4")}}, verify=False)
    assert_same(target["model"]["w"], ramp(3))
    with dv.open(path, verify=False) as file:
        assert file.metadata == {"run": "b"}


def zeros_like(tree, order="C"):
    return {name: np.zeros(array.shape, array.dtype, order) for name, array in tree.items()}


# Sizes that put no tensor, block or request on a page boundary.
LARGE = {
    "odd": ramp(1001, 2503, dtype="f4"),
    "turned": ramp(1237, 811, dtype="f4").T,
    **{f"small {i}": noise(3 + 997 * i, seed=i) for i in range(60)},
}
READERS = {
    "load": dv.load,
    "numpy": lambda path: dv.load(path, framework="numpy"),
    "mmap": lambda path: dv.load(path, mmap=True),
    "like": lambda path: dv.load(path, like=LARGE),
    "select": lambda path: dv.load(path, select=list(LARGE)),
    "dtype": lambda path: dv.load(path, dtype="f4"),
    "load_into": lambda path: dv.load_into(path, zeros_like(LARGE)),
    "load_into, strided": lambda path: dv.load_into(path, zeros_like(LARGE, "F")),
    "converting": lambda path: {
        name: array.astype(LARGE[name].dtype)
        for name, array in dv.load(path, like={k: v.astype("f8") for k, v in LARGE.items()}).items()
    },
}


@pytest.mark.parametrize("is_cold", [False, True], ids=["cached", "cold"])
@pytest.mark.parametrize("reader", READERS)
def test_every_reader_gives_the_values_and_notices_a_changed_byte(reader, is_cold, path):
    def read():
        evict(path) if is_cold else path.read_bytes()
        return READERS[reader](path)

    dv.save(path, LARGE)
    loaded = read()
    for name, array in LARGE.items():
        assert_same(loaded[name], array)
    for position in (4 * MIB, 11 * MIB + 1, -1):
        flip(path, position, 1)
        with pytest.raises(dv.FormatError, match="damaged"):
            read()
        flip(path, position, 1)


@pytest.mark.parametrize("is_cold", [False, True], ids=["cached", "cold"])
def test_damaged_bytes_never_reach_a_target(is_cold, path):
    dv.save(path, np.ones(9 * MIB, "u1"))
    flip(path, 5 * MIB)
    evict(path) if is_cold else path.read_bytes()
    target = np.zeros(9 * MIB, "u1")
    with pytest.raises(dv.FormatError):
        dv.load_into(path, target)
    assert target.max() <= 1
    assert dv.load_into(path, target, verify=False).max() == 0xFE


def cached_share(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as pages:
        states = np.zeros(-(-len(pages) // mmap.PAGESIZE), "u1")
        start = ctypes.c_void_p(np.frombuffer(pages, "u1").ctypes.data)
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(pages)), states.ctypes) == 0
    return (states & 1).mean()


def test_large_transfers_bypass_the_page_cache_on_a_local_disk(pytestconfig):
    # The build folder is on a disk, which the temporary one need not be.
    with tempfile.TemporaryDirectory(dir=pytestconfig.rootpath / "build") as folder:
        path, array = Path(folder, "state"), noise(64 * MIB + 1)
        dv.save(path, array, durable=False)
        assert cached_share(path) > 0.9
        dv.save(path, array)
        assert_same(dv.load(path), array)
        system = run("stat", "--file-system", "--format=%T", folder).strip()
        is_local_disk = system in ("ext2/ext3", "xfs", "btrfs", "f2fs", "overlayfs")
        assert (cached_share(path) < 0.5) == is_local_disk


def test_a_file_system_without_direct_io():
    with open(os.memfd_create("state"), "rb") as file:
        path = f"/proc/self/fd/{file.fileno()}"
        dv.save(path, LARGE)
        assert_same(dv.load(path)["odd"], LARGE["odd"])


def test_memory_stays_bounded(path):
    code = """
        from devferry._command import main
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        path = sys.argv[1]
        array = np.ones((8192, 12288), "f4").T
        before = peak()
        dv.save(path, {"w": array})
        dv.load_into(path, {"w": array})
        with open(path, "rb") as file:
            dv.load_into(file, {"w": array})
        main(["export", path, path + ".plain", "--dtype", "float64"])
        del array
        dv.load(path, framework="numpy")
        print(peak() - before)
    """
    assert int(run_python(code, path).split()[-1]) < 256
    assert main(["verify", f"{path}.plain"]) == 0
    for file in (path, Path(f"{path}.plain", "model.safetensors")):
        file.unlink()
