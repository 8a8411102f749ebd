"""Containers, objects and leaves through `save`, `load_into` and `like=`."""

import collections
import dataclasses
import enum
import types
from pathlib import Path, PurePosixPath

import ml_dtypes
import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
import safetensors.numpy

import devferry as dv
from checkpoint_files import split
from support import NESTED, assert_same, ramp

Point = collections.namedtuple("Point", "x y")


class Mode(enum.Enum):
    TRAIN = "train"
    TEST = (2, "test")
    IDLE = 3
    AWAY = Path("away")


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    weights: object
    mode: Mode = Mode.TRAIN
    size: int = dataclasses.field(default=0, init=False)


class Holder:
    def __init__(self, **state):
        self.state, self.loads = state, 0

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state
        self.loads += 1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def varied(fill, mode, level, folder, dtype):
    def array():
        return np.full(2, fill, "i4")

    return {
        "config": Config(array(), mode),
        "point": Point(array(), fill),
        "proxy": types.MappingProxyType({"a": array()}),
        "user": collections.UserDict({Level.LOW: array()}),
        "ordered": collections.OrderedDict(b=array(), a=fill),
        "default": collections.defaultdict(list, a=[array()]),
        "leaves": (
            level,
            Path(folder),
            PurePosixPath(folder),
            np.dtype(dtype),
            np.dtype(dtype).type,
        ),
        "bytes": bytes([fill] * fill),
    }


SAVED = (7, Mode.IDLE, Level.HIGH, "runs/é", ml_dtypes.bfloat16)
FRESH = (0, Mode.TRAIN, Level.LOW, "", "f4")


def test_without_a_template_all_is_plain(path):
    dv.save(path, varied(*SAVED))
    loaded = dv.load(path, framework="numpy")
    sevens = np.full(2, 7, "i4")
    assert repr(loaded["config"]) == repr({"weights": sevens, "mode": 3, "size": 0})
    assert repr([loaded["point"], loaded["proxy"]]) == repr([(sevens, 7), {"a": sevens}])
    assert loaded["leaves"] == (2, "runs/é", "runs/é", "bfloat16", "bfloat16")
    with dv.open(path) as file:
        assert list(file)[:2] == ["config.weights", "point.0"]


def test_a_template_gives_the_types_and_is_left_alone(path):
    dv.save(path, varied(*SAVED))
    template = varied(*FRESH)
    assert repr(dv.load(path, like=template)) == repr(varied(*SAVED))
    assert repr(template) == repr(varied(*FRESH))


def test_load_into_returns_the_targets_arrays_and_the_files_other_leaves(path):
    dv.save(path, varied(*SAVED))
    target = varied(*FRESH)
    loaded = dv.load_into(path, target)
    assert repr(loaded) == repr(varied(*SAVED))
    assert loaded["config"].weights is target["config"].weights


@pytest.mark.parametrize(
    "dtype", [">f8", "U3", "M8[ms]", NESTED, np.dtype("u1,f8", align=True)], ids=str
)
def test_any_dtype_is_a_leaf(dtype, path):
    dv.save(path, np.dtype(dtype))
    assert dv.load(path, like=np.dtype("f4")) == dtype


def test_enums_whose_values_are_not_plain(path):
    for saved, template in [
        (Mode.TEST, Mode.TRAIN),
        (Mode.TRAIN, Mode.TEST),
        (Mode.AWAY, Mode.IDLE),
    ]:
        dv.save(path, {"mode": saved})
        assert dv.load(path, like={"mode": template})["mode"] is saved


def test_an_object_gets_all_that_was_saved_for_it(path):
    state = {
        "table": ramp(3),
        "history": ramp(4, dtype="f4"),
        "seen": collections.Counter({5: 2, "b": 1}),
        "queue": [{"x": ramp(2, 3).T, "raw": b"ab", "from": Path("a"), "as": np.dtype("i2")}],
        "best": dv.to_device(ramp(2), device="opencl"),
        "gone": None,
    }
    dv.save(path, {"holder": Holder(**state)})
    table = np.zeros(3, "i4")
    stale = collections.Counter(stale=1)
    holder = Holder(table=table, history=np.zeros(0), seen=stale, queue=[], best=None, gone=ramp(2))
    assert dv.load_into(path, {"holder": holder})["holder"] is holder
    assert (repr(holder.state), holder.loads) == (repr(state), 1)
    assert not table.any()
    assert holder.state["queue"][0]["x"].flags.f_contiguous
    assert_same(holder.state["best"], ramp(2))
    assert repr(dv.load(path, like={"holder": Holder(queue=[])})["holder"]["queue"]) == repr(
        state["queue"]
    )


def test_an_objects_own_arrays_are_left_to_its_load_state_dict(path):
    class Accumulator(Holder):
        def load_state_dict(self, state):
            self.state["a"][:] = 0
            self.state["a"] += state["a"]

    dv.save(path, [Accumulator(a=ramp(3)), Holder(a=ramp(3), b=-ramp(3))])
    shared = np.broadcast_to(np.int32(0), 3)
    first, second = dv.load_into(
        path, [Accumulator(a=np.ones(3, "i4")), Holder(a=shared, b=shared)]
    )
    assert_same(first.state["a"], ramp(3))
    assert repr(second.state) == repr({"a": ramp(3), "b": -ramp(3)})


def test_an_objects_own_error_says_where_it_is_from(path):
    dv.save(path, {"sampler": Holder(a=1)})
    holder = Holder(a=0)
    holder.load_state_dict = lambda state: state["b"]
    with pytest.raises(KeyError) as caught:
        dv.load_into(path, {"sampler": holder})
    assert "load_state_dict of 'sampler'" in caught.value.__notes__[0]


def test_none_stands_for_whatever_was_saved(path):
    tree = {"losses": [1.5, 0.5], "best": {"w": ramp(2), "at": Path("a")}, "raw": b"ab"}
    dv.save(path, tree)
    assert repr(dv.load_into(path, dict.fromkeys(tree))) == repr(tree)


def test_mappings_keep_their_attributes(path):
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    tagged = collections.UserDict(step=0)
    tagged.tag = "mine"
    dv.save(path, [{"step": 5}] * 2)
    first, second = dv.load(path, like=[Attributes(step=0), tagged])
    assert (first.step, second["step"], second.tag, tagged["step"]) == (5, 5, "mine", 0)


def test_a_plain_tree_of_numpy_arrays_needs_no_notes(path):
    dv.save(path, {"a": ramp(3)})
    assert "python" not in split(path)[0]["__metadata__"]["devferry.manifest"]
    assert type(dv.load_into(path, Holder()).state["a"]) is np.ndarray
    dv.save(path, Holder(a=dv.to_device(ramp(3), device="cpu")))
    assert type(dv.load_into(path, Holder()).state["a"]) is dv.Array


def test_loading_nothing_is_reported(path):
    dv.save(path, {"model": {"w": ramp(2)}})
    with pytest.warns(UserWarning, match=r"nothing was loaded.*'model\.w'"):
        dv.load_into(path, {"w": np.zeros(2, "i4")}, strict=False)


def test_one_error_lists_every_mismatch_and_nothing_is_written(path):
    saved = {name: ramp(3) for name in ("fine", "shape", "dtype", "frozen", "extra", "number")}
    dv.save(path, saved | {"mode": "unknown", "array": 5, "holder": Holder(a=ramp(3))})
    holder = Holder(a=np.zeros(4, "i4"), field=1)
    target = {
        "fine": np.zeros(3, "i4"),
        "shape": np.zeros((3, 1), "i4"),
        "dtype": np.zeros(3, "f4"),
        "frozen": np.broadcast_to(np.int32(0), 3),
        "number": 1.5,
        "mode": Mode.TRAIN,
        "array": np.zeros(3),
        "holder": holder,
        "missing": np.zeros(1),
        "odd": {1},
    }
    with pytest.raises(ValueError, match="nothing was written") as caught:
        dv.load_into(path, target)
    named = {line.split("'")[1] for line in str(caught.value).splitlines()[1:]}
    assert named == {*target, "extra", "holder.a", "holder.field"} - {"fine", "holder"}
    assert (target["fine"].any(), holder.loads) == (False, 0)


def test_casting(path):
    dv.save(path, [ramp(3, dtype="f8") / 3, ramp(3)])
    target = [np.zeros(3, "f4"), np.zeros(3, ">i4")]
    with pytest.raises(TypeError, match=r"'0'.*casting='same_kind'"):
        dv.load_into(path, target)
    dv.load_into(path, target, casting="same_kind")
    assert_same(target[0], (ramp(3) / 3).astype("f4"))
    assert_same(target[1], ramp(3, dtype=">i4"))
    with pytest.raises(TypeError, match=r"'0'.*int32"):
        dv.load(path, like=[np.zeros(3, "i4"), np.zeros(3, "i4")])


def test_strict_false_and_select_leave_the_rest_alone(path):
    dv.save(path, {"a": ramp(2), "b": ramp(2), "extra": 1, "holder": Holder(x=ramp(2), n=5)})
    for options in (
        {"strict": False, "select": ["a", "extra", "holder.n"]},
        {"select": ["a", "holder.n"]},
    ):
        holder, idle = Holder(x=np.zeros(2, "i4"), n=0, own=1), Holder(n=0)
        target = {"a": np.zeros(2, "i4"), "b": np.zeros(2, "i4"), "holder": holder, "idle": idle}
        loaded = dv.load_into(path, target | {"own": 3}, **options)
        assert (target["a"].tolist(), target["b"].any(), loaded["own"]) == ([0, 1], False, 3)
        assert (holder.state["n"], holder.state["own"], holder.state["x"].any()) == (5, 1, False)
        assert idle.loads == 0


def test_a_flat_file_fills_a_nested_target(path):
    safetensors.numpy.save_file({"model.layers.0": ramp(2), "model.embed": ramp(3)}, path)
    embed = np.zeros(3, "i4")
    holder = Holder(layers=[np.zeros(2, "i4")], embed=embed)
    assert dv.load_into(path, {"model": holder})["model"].state["layers"][0].tolist() == [0, 1]
    target = {"layers": [np.zeros(2, "i4")], "embed": embed, "tied": embed[:]}
    assert dv.load_into(path, {"model": target})["model"]["tied"].tolist() == [0, 1, 2]


def test_arrays_of_the_target_that_share_memory(path):
    dv.save(path, [ramp(4), -ramp(4)])
    memory = np.zeros(6, "i4")
    with pytest.raises(ValueError, match="'1' is the same memory as '0'"):
        dv.load_into(path, [memory[:4], memory[:4]])
    dv.load_into(path, [memory[:4], memory[2:]])
    assert memory.tolist() == [0, 1, 0, -1, -2, -3]


def test_a_template_that_repeats_an_array_ties_only_what_the_file_ties(path):
    tied = ramp(3)
    dv.save(path, [tied, tied, -tied])
    first, second, third = dv.load(path, like=[np.zeros(3, "i4")] * 3)
    assert (first is second, first.tolist(), third.tolist()) == (True, [0, 1, 2], [0, -1, -2])


def test_templates_of_other_libraries(path):
    queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    dv.save(path, [ramp(3), b"ab", b"cd"])
    template = [cl_array.zeros(queue, 3, "i4"), bytearray(2), dv.Buffer(2, device="opencl")]
    array, raw, buffer = dv.load(path, like=template)
    assert (array.get().tolist(), raw, buffer.tobytes()) == ([0, 1, 2], bytearray(b"ab"), b"cd")
    assert (buffer.device, template[0].get().any()) == (dv.Device("opencl"), False)


def test_kernels_need_trust(path):
    dv.save(path, {"kernel": dv.jit("def f(a): pass")})
    with pytest.raises(dv.FormatError, match="trust_code"):
        dv.load_into(path, {"kernel": None})
    assert callable(dv.load_into(path, {"kernel": None}, trust_code=True)["kernel"][1, 1])


def test_an_array_like_dataclass_stays_an_array(path):
    @dataclasses.dataclass
    class Grid:
        size: int

        def __array__(self, dtype=None, copy=None):
            return ramp(self.size)

    dv.save(path, Grid(3))
    assert_same(dv.load(path), ramp(3))


def test_objects_that_contain_themselves(path):
    holder = Holder()
    holder.state["me"] = holder
    with pytest.raises(ValueError, match="contains itself"):
        dv.save(path, holder)
    dv.save(path, {})
    with pytest.raises(ValueError, match="contains itself"):
        dv.load_into(path, holder)
    holder.state_dict = lambda: holder
    with pytest.raises(ValueError, match="contains itself"):
        dv.save(path, holder)
