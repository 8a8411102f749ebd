"""Pickles that earlier versions wrote still load. write_pickle_fixtures.py stored them."""

import pickle
import sys

import pytest

import devferry as dv
from pickle_samples import SAMPLE_DTYPES, LabelledArray, SlottedArray, TaggedBuffer
from stored_pickles import NAMES, read
from support import ROOT, assert_placed, assert_same, ramp, run

FOLDER = ROOT / "tests" / "fixtures" / "pickles"
VERSIONS = sorted(folder.name for folder in FOLDER.glob("*/"))


@pytest.fixture(params=[f"{version}/{name}" for version in VERSIONS for name in NAMES])
def tree(request):
    return read(FOLDER / f"{request.param}.pickle")


def test_the_first_version_is_still_stored():
    assert "0.1.0" in VERSIONS


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("devferry._pickling", "rebuild"),
        ("devferry._pickling", "_copy_buffer"),
        ("devferry._pickling", "_reduce_array"),
        ("devferry._pickling", "_reduce_buffer"),
        ("devferry._packing", "leaf"),
        ("devferry._packing", "pack"),
        ("devferry._core", "nb_type"),
        ("devferry._compiler.symbols", "Intrinsic"),
        ("devferry._kernel", "CacheInfo"),
        ("devferry._kernel", "ConfiguredKernel"),
        ("devferry._jit", "jit"),
        ("devferry._jit", "DeviceFunction"),
        ("devferry._jit", "JitKernel"),
        ("devferry._vectorize", "vectorize"),
        ("devferry._vectorize", "Ufunc"),
        ("devferry._placement", "using"),
        ("devferry._checkpoints", "save"),
        ("devferry._checkpoints", "load"),
        ("devferry._checkpoints", "open"),
        ("devferry.interop._dask_plugin", "DevicePlugin"),
        ("devferry.interop._pyopencl_exporting", "export"),
        ("devferry.interop._pyopencl_pickling", "enable_pickling"),
    ],
)
def test_a_private_name_that_a_pickle_can_hold_still_resolves(module, name):
    """Pickle records where a function or class is defined, even if it is used by a public name."""
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name


def test_the_first_name_of_the_kernels_hook_still_resolves():
    hook = pickle.loads(b"\x80\x04cdevferry._kernel\nTravelling.__reduce__\n.")
    assert hook is dv.Kernel.__reduce__


def test_threads_may_race_to_load_the_first_pickle():
    """The registry is imported before its readers are, so a thread must not find it half full."""
    code = """
import pickle, sys, time
from concurrent.futures import ThreadPoolExecutor
data = sys.stdin.buffer.read()
def load(delay):
    time.sleep(delay / 200)
    return tuple(pickle.loads(data).get().tolist())
print(set(ThreadPoolExecutor(60).map(load, range(60))))
"""
    data = pickle.dumps(dv.to_device(ramp(3), device="cpu"))
    assert run(sys.executable, "-c", code, stdin=data).strip() == "{(0, 1, 2)}"


def test_buffers(tree):
    aligned, empty = tree["buffers"]
    assert (aligned.tobytes(), aligned.alignment, aligned.ptr % 4096) == (b"ferry", 4096, 0)
    assert (type(empty), empty.nbytes) == (dv.Buffer, 0)


def test_views_alias(tree):
    whole, turned, element, empty = tree["views"]
    host = ramp(2, 3, 4)
    assert_same(whole, host)
    whole[1] = host[1] = -host[1]
    assert_same(turned, host[::-1, 1:, ::2].T)
    assert (element.shape, element.item(), empty.shape) == ((), -23, (2, 0, 4))


def test_dtypes(tree):
    assert {name: array.dtype for name, array in tree["dtypes"].items()} == SAMPLE_DTYPES
    for array in tree["dtypes"].values():
        assert (array.shape, array.buffer.tobytes()) == ((2,), bytes(range(array.nbytes)))


def test_devices_and_kinds(tree):
    assert len(tree["kinds"]) == 6
    for (spec, kind), array in tree["kinds"].items():
        assert_placed(array, dv.Device(spec), kind)
        assert array.get().tolist() == [1, 2, 3]


def test_subclasses(tree):
    labelled, slotted = tree["subclasses"]
    assert (type(labelled), labelled.label) == (LabelledArray, "first")
    assert (type(slotted), slotted.unit) == (SlottedArray, "m")
    assert (type(slotted.buffer), slotted.buffer.tag) == (TaggedBuffer, "weights")
    assert labelled.buffer is slotted.buffer
    assert (labelled.get().tolist(), slotted.get().tolist()) == ([[1, 2], [3, 4]], [3, 4])
