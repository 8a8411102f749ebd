"""What a checkpoint can hold, and what `save` and `open` refuse."""

import collections
import os
import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import devferry as dv
from checkpoint_files import split
from pickle_samples import SAMPLE_DTYPES
from support import NESTED, DlpackOnly, assert_same, noise, ramp


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def round_trip(path, tree):
    dv.save(path, tree, durable=False)
    return dv.load(path)


def nested(depth, leaf, wrap):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


keys = st.text(max_size=4).filter(lambda key: "." not in key and not key.lstrip("-").isdigit())
trees = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(keys | st.integers(), inner, max_size=4)
    ),
    max_leaves=15,
)


@settings(suppress_health_check=list(HealthCheck))
@given(tree=trees)
def test_any_tree_of_values(tree, path):
    assert repr(round_trip(path, tree)) == repr(tree)


def test_awkward_keys_and_values(path):
    tree = {
        "a.b": {"": [], "größe 重み 🙂": (), 'q"\\\n\0': {}},
        7: [2**63 - 1, 2**63, -(2**63), -(2**63) - 1, -0.0, float("inf"), True],
        "7": {},
        2**70: "\0\x7f\u2028",
        "__metadata__": {"dict": "tensor"},
    }
    assert repr(round_trip(path, tree)) == repr(tree)
    assert round_trip(path, -(7**20_000)) == -(7**20_000)
    (nan,) = struct.unpack("<d", bytes.fromhex("230100000000f8ff"))
    assert struct.pack("<d", round_trip(path, nan)) == struct.pack("<d", nan)


def test_arrays_under_awkward_keys(path):
    loaded = round_trip(path, {"a.b": {"é\n": ramp(1), -3: (ramp(2),)}})
    assert_same(loaded["a.b"]["é\n"], ramp(1))
    assert_same(loaded["a.b"][-3][0], ramp(2))
    with dv.open(path) as file:
        assert list(file) == ["a.b.é\n", "a.b.-3.0"]


def test_numpy_scalars_stay_scalars(path):
    scalars = [
        *(np.float32(1.5), np.float64(2), np.uint64(2**64 - 1), np.bool_(True), np.complex64(1j)),
        *(np.longdouble(1) / 3, ml_dtypes.bfloat16(-2), np.datetime64("2020-01-02")),
        *(np.str_("é"), np.bytes_(b"ab"), np.str_(""), np.bytes_(b""), np.ones(1, NESTED)[0]),
    ]
    for loaded, scalar in zip(round_trip(path, scalars), scalars, strict=True):
        assert (type(loaded), loaded.dtype, loaded) == (type(scalar), scalar.dtype, scalar)
    assert_same(round_trip(path, np.array(5)), np.array(5))


def test_subclasses_come_back_as_their_bases(path):
    ordered = collections.OrderedDict(a=1, b=collections.namedtuple("Pair", "x y")(1, 2))
    ordered.move_to_end("a")
    ordered[np.int8(3)] = None
    assert repr(round_trip(path, ordered)) == "{'b': (1, 2), 'a': 1, 3: None}"


def test_anything_that_view_accepts(path):
    buffer = dv.Buffer.to_device(b"ab", device="cpu")
    for loaded in round_trip(path, [b"ab", buffer, DlpackOnly(np.array([97, 98], "u1"))]):
        assert_same(loaded, np.array([97, 98], "u1"))


@pytest.mark.parametrize(
    "dtype",
    [
        *(dtype for dtype in SAMPLE_DTYPES.values() if dtype != ">f8"),
        *map(np.dtype, [">U2", ">M8[10ms]", "m8", "clongdouble"]),
        np.dtype([('it\'s "x": é\\', ">f4", (2, 3)), ("in", [("y", ">i2"), ("z", "<i2")], (2,))]),
        np.dtype({"names": ["b", "a"], "formats": [">u2", ml_dtypes.bfloat16], "offsets": [2, 0]}),
    ],
    ids=str,
)
def test_dtypes_come_back_exactly(dtype, path):
    assert_same(round_trip(path, noise((2, 3), dtype)), noise((2, 3), dtype))


def test_renaming_loaded_fields_leaves_later_loads_alone(path):
    fields = [("old", "i4"), ("inner", [("older", "u1")])]
    loaded = round_trip(path, noise(2, fields)).get()
    loaded.dtype["inner"].names = ("newer",)
    loaded.dtype.names = ("new", "outer")
    assert_same(dv.load(path), noise(2, fields))


def test_fields_are_saved_under_their_current_names(path):
    loaded = round_trip(path, noise(2, [("old", "i4"), ("inner", [("older", "u1")])]))
    loaded.dtype["inner"].names = ("newer",)
    assert round_trip(path, loaded).dtype == [("old", "i4"), ("inner", [("newer", "u1")])]
    loaded.dtype.names = ("new", "outer")
    assert round_trip(path, loaded).dtype == [("new", "i4"), ("outer", [("newer", "u1")])]


def test_big_endian_numbers_come_back_native_unless_they_alias(path):
    host = ramp(3, 4, dtype=">c8")
    assert_same(round_trip(path, host.T), host.T.astype("<c8"))
    whole, row = round_trip(path, [host, host[1]])
    assert_same(whole, host)
    assert_same(row, host[1])


def test_sixty_four_axes(path):
    host = ramp(2, *[1] * 62, 3, dtype="c16")
    assert_same(round_trip(path, host.T), host.T)


@pytest.mark.parametrize(
    "tree",
    [
        {"a.b": ramp(1), "a": {"b": ramp(2)}},
        {"a": {1: ramp(1), "1": ramp(2)}},
        {"a.0": 5, "a": [ramp(2)]},
    ],
)
def test_a_dotted_name_may_not_repeat(tree, path):
    with pytest.raises(ValueError, match=r"two leaves have the dotted name 'a\.[b01]'"):
        dv.save(path, tree)
    assert os.listdir(path.parent) == []


def test_a_shared_span_takes_no_leaf_s_name(path):
    host = ramp(10)
    tree = {"devferry": {"shared": [host[:6], ramp(3), host[4:]]}}
    loaded = round_trip(path, tree)["devferry"]["shared"]
    assert list(split(path)[0]) == ["__metadata__", "devferry.shared.1", "devferry.shared.1_"]
    for array, expected in zip(loaded, tree["devferry"]["shared"], strict=True):
        assert_same(array, expected)


@pytest.mark.parametrize(
    "leaf",
    [
        {1},
        object(),
        len,
        np.array([None]),
        np.ma.array([1], mask=[True]),
        np.zeros(1, [((5, "x"), "f4")]),
        np.bytes_(b"a\0"),
        np.str_("a\0"),
        {1.5: 0},
        {True: 0},
    ],
    ids=repr,
)
def test_an_unsupported_leaf_is_named(leaf, path):
    with pytest.raises(TypeError, match=r"'model\.layers\.1'"):
        dv.save(path, {"model": {"layers": [ramp(1), leaf]}})
    assert os.listdir(path.parent) == []


def test_other_bad_arguments(path):
    with pytest.raises(ValueError, match=r"'text'.*surrogate"):
        dv.save(path, {"text": "\ud800"})
    with pytest.raises(ValueError, match="reserves the name"):
        dv.save(path, {"__metadata__": ramp(1)})
    with pytest.raises(ValueError, match="reserved"):
        dv.save(path, {}, metadata={"devferry.version": "2"})
    with pytest.raises(TypeError, match="metadata 'step' must be a str"):
        dv.save(path, {}, metadata={"step": 1})
    with pytest.raises(TypeError, match="metadata"):
        dv.save(path, {}, metadata="step")
    with pytest.raises(TypeError, match="progress"):
        dv.save(path, {}, progress=1)
    with pytest.raises(TypeError, match=r"path comes first.*PathLike"):
        dv.save({}, path)
    with pytest.raises(ValueError, match="null"):
        dv.save(f"{path}\0", {})
    with pytest.raises(ValueError, match="limit of 100 MB"):
        dv.save(path, {}, metadata={"long": "x" * 10**8})
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {"k": x}])
def test_nesting_has_a_limit(wrap, path):
    dv.save(path, nested(100, ramp(2, dtype="c16"), wrap))
    with dv.open(path) as file:
        assert [name.count(".") for name in file] == [99]
    with pytest.raises(ValueError, match="limit of 100"):
        dv.save(path, nested(101, 1, wrap))


def test_a_cycle_is_refused(path):
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ValueError, match="contains itself"):
        dv.save(path, cycle)


def open_paths():
    return [os.path.realpath(fd) for fd in os.scandir("/proc/self/fd")]


def test_an_open_file_is_a_mapping_of_its_arrays(path):
    records = noise(4, NESTED)
    dv.save(path, {"step": 3, "w": ramp(2, 3), "r": records}, metadata={"née": "\n", "a": ""})
    with dv.open(os.fsencode(path)) as file:
        assert (list(file), len(file), "w" in file, 5 in file) == (["w", "r"], 2, True, False)
        assert file.metadata == {"née": "\n", "a": ""}
        with pytest.raises(KeyError, match="step"):
            file["step"]
        assert_same(file["r"]["point"]["y"][1:].read(), records["point"]["y"][1:])
        entry = file["w"]
        assert entry.read_into(np.empty((2, 3), ">i4")).tolist() == ramp(2, 3).tolist()
        with pytest.raises(IndexError):
            entry[2]
        with pytest.raises(TypeError, match="float32"):
            entry.read_into(np.empty((2, 3), "f4"))
        with pytest.raises(ValueError, match="shape"):
            entry[0].read_into(np.empty((2, 3), "i4"))
        with pytest.raises(ValueError, match="read-only"):
            entry.read_into(np.broadcast_to(np.int32(0), (2, 3)))
        with pytest.raises(TypeError, match="read"):
            np.asarray(entry)
        assert str(path) in open_paths()
    with pytest.raises(ValueError, match="closed"):
        entry.read()
    assert str(path) not in open_paths()


def test_progress_counts_bytes(path):
    host, total = np.zeros(70 << 20, "u1"), 70 << 20
    for work in (
        lambda progress: dv.save(path, host, durable=False, progress=progress),
        lambda progress: dv.load(path, progress=progress),
    ):
        reports = []
        work(lambda *report, reports=reports: reports.append(report))
        assert reports == [(0, total), (64 << 20, total), (total, total)]


def test_field_names_may_be_numpy_strings(path):
    records = np.zeros(2, {"names": list(np.array(["numpy", "names"])), "formats": ["i2", "f4"]})
    dv.save(path, records)
    assert_same(dv.load(path), records)
