"""Checkpoints and `Packed` pickles that write_checkpoint_fixtures.py once stored still load."""

import numpy as np
import pytest
import test_stored_pickles as pickles

import devferry as dv
from pickle_samples import SAMPLE_DTYPES
from support import ROOT, assert_placed, assert_same, ramp

FOLDER = ROOT / "tests" / "fixtures" / "checkpoints"
VERSIONS = sorted(folder.name for folder in FOLDER.glob("*/"))


@pytest.fixture(params=VERSIONS)
def path(request):
    return FOLDER / request.param / "state.safetensors"


@pytest.fixture
def tree(path):
    return dv.load(path, trust_code=True)


def assert_stores_seven(kernel):
    array = dv.zeros(1, "intp", device="cpu")
    kernel[1, 1](array)
    assert array.item() == 7


def test_the_first_version_is_still_stored():
    assert "0.1.0" in VERSIONS


def test_views_alias(tree):
    pickles.test_views_alias(tree)
    head, tail = tree["span"]
    assert_same(tail, ramp(10, dtype="f8")[4:])
    tail.fill(0)
    assert head.tobytes() == ramp(4, dtype="f8").tobytes()[3:] + bytes(16)


def test_dtypes(tree):
    for name, dtype in SAMPLE_DTYPES.items():
        expected = np.frombuffer(bytes(range(2 * dtype.itemsize)), dtype)
        assert_same(tree["dtypes"][name], expected.astype("<f8") if name == ">f8" else expected)


def test_devices_and_kinds(tree):
    assert len(tree["kinds"]) == 6
    for name, array in tree["kinds"].items():
        spec, kind = name.split()
        assert_placed(array, dv.Device(spec), kind)
        assert array.get().tolist() == [1, 2, 3]


def test_values_keys_and_the_kernel(tree):
    values = [None, True, -5, -(2**70), -0.0, float("nan"), 1 - 2j, "é\n", (), {}]
    assert repr(tree["values"]) == repr(values)
    assert repr(tree["keys"]) == repr({"a.b": 1, "重み": 2, 3: (np.float16(1.5),), 2**64: []})
    assert_stores_seven(tree["kernel"])


def test_slices_and_metadata(path):
    with dv.open(path) as file:
        assert file.metadata == {"run": "first"}
        assert_same(file["blocks"][16_000::7].read(), ramp(17_000)[16_000::7])


@pytest.mark.parametrize("name", pickles.NAMES)
def test_packed(name, path):
    packed = pickles.read(path.parent / "packed" / f"{name}.pickle")
    pickles.test_buffers(packed.unpack())
    pickles.test_views_alias(packed.unpack())
    pickles.test_dtypes(packed.unpack())
    pickles.test_devices_and_kinds(packed.unpack())
    assert_same(packed.unpack()["host"], ramp(6))
    assert_stores_seven(packed.unpack()["kernel"])
    labelled, slotted = packed.unpack()["subclasses"]
    labelled.fill(9)
    assert (labelled.label, slotted.unit, slotted.get().tolist()) == ("first", "m", [9, 9])
