"""`pickle`, `cloudpickle` and `copy`."""

import copy
import pickle
import pickletools
import warnings

import cloudpickle
import numpy as np
import pytest

import devferry as dv
from pickle_samples import LabelledArray, SlottedArray, TaggedBuffer
from support import (
    DTYPES,
    VIEWS,
    assert_placed,
    assert_same,
    elsewhere,
    has_address,
    noise,
    ramp,
    run_python,
    stall,
    without_drivers,
)


def to_frames(obj):
    frames = []
    return pickle.dumps(obj, 5, buffer_callback=frames.append), frames


def out_of_band(obj):
    header, frames = to_frames(obj)
    return pickle.loads(header, buffers=frames)


TRIPS = {
    **{f"protocol-{n}": lambda x, n=n: pickle.loads(pickle.dumps(x, n)) for n in range(2, 6)},
    "out-of-band": out_of_band,
    "cloudpickle": lambda x: pickle.loads(cloudpickle.dumps(x)),
    "deepcopy": copy.deepcopy,
}
each_trip = pytest.mark.parametrize("trip", TRIPS.values(), ids=TRIPS)


@each_trip
@pytest.mark.parametrize("size", [0, 1000])
def test_buffer_survives(place, trip, size):
    buffer = dv.Buffer(size, alignment=8192, **place)
    buffer.copy_from_host(noise(size))
    loaded = trip(buffer)
    buffer.fill(0)
    assert type(loaded) is dv.Buffer
    assert (loaded.tobytes(), loaded.alignment) == (noise(size).tobytes(), 8192)
    assert_placed(loaded, **place)
    if size and has_address(**place):
        assert loaded.ptr % 8192 == 0


@each_trip
def test_views_keep_their_layouts_and_alias_again(place, trip):
    host = ramp(4, 5, 6)
    array = dv.to_device(host, **place)
    buffer, views = trip((array.buffer, {name: take(array) for name, take in VIEWS.items()}))
    views["whole"][1, 2] = host[1, 2] = -1
    for name, take in VIEWS.items():
        assert views[name].buffer is buffer
        assert (views[name].strides, views[name].offset) == (
            take(array).strides,
            take(array).offset,
        )
        assert_same(views[name], take(host))
    assert_placed(buffer, **place)
    assert_same(array, ramp(4, 5, 6))


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype(">f8")], ids=str)
def test_every_dtype_survives(device, dtype):
    array = dv.Array(3, dtype, buffer=dv.Buffer.to_device(noise(3 * dtype.itemsize), device=device))
    assert_same(pickle.loads(pickle.dumps(array)), noise(3, dtype))


def test_shallow_copy_is_another_view(device):
    array = dv.to_device(ramp(4), device=device)[::-1]
    twin = copy.copy(array)
    twin[0] = 9
    assert twin is not array
    assert array.get().tolist() == [9, 2, 1, 0]


def test_deepcopy_stays_on_the_sources_device(place):
    array = dv.to_device(ramp(4), **place)
    with dv.using(device=elsewhere(place["device"])):
        assert_placed(copy.deepcopy(array), **place)


@each_trip
def test_subclass_dict_and_slots_survive(device, trip):
    buffer = TaggedBuffer("weights", 24, device=device)
    buffer.copy_from_host(ramp(6))
    labelled = LabelledArray("first", (2, 3), "i4", buffer=buffer)
    slotted, unset = (SlottedArray(6, "i4", buffer=buffer) for _ in range(2))
    slotted.unit, labelled.itself, buffer.users = "m", labelled, [slotted]

    labelled, slotted, unset = trip((labelled, slotted, unset))
    assert (type(labelled), labelled.label) == (LabelledArray, "first")
    assert (type(slotted), slotted.unit) == (SlottedArray, "m")
    assert not hasattr(unset, "unit")
    assert (type(labelled.buffer), labelled.buffer.tag) == (TaggedBuffer, "weights")
    assert labelled.itself is labelled
    assert labelled.buffer is slotted.buffer
    assert labelled.buffer.users[0] is slotted
    assert_same(labelled, ramp(2, 3))


def test_shallow_copy_keeps_the_subclass(device):
    array = LabelledArray("first", 3, "i4", device=device)
    twin = copy.copy(array)
    assert (type(twin), twin.label) == (LabelledArray, "first")
    assert twin.buffer is array.buffer


@pytest.mark.parametrize(("base", "arguments"), [(dv.Buffer, [3]), (dv.Array, [3, "u1"])])
def test_cloudpickle_carries_a_subclass_that_has_no_module(base, arguments):
    class Notebook(base):
        def describe(self):
            return self.nbytes

    printed = run_python(
        "x = pickle.load(sys.stdin.buffer); print(type(x).__name__, x.describe())",
        stdin=cloudpickle.dumps(Notebook(*arguments, device="cpu")),
    )
    assert printed == "Notebook 3"


class Cached(dv.Array):
    def __getstate__(self):
        return {"rebuilt": True}


def test_subclass_may_choose_its_own_state(device):
    array = Cached(3, "i4", device=device)
    array.set(ramp(3))
    array.cache = (row for row in ())
    loaded = pickle.loads(pickle.dumps(array))
    assert vars(loaded) == {"rebuilt": True}
    assert_same(loaded, ramp(3))


@each_trip
def test_borrowed_read_only_memory_loads_as_writable_memory_of_its_own(trip):
    data = bytes([1, 2, 3])
    loaded = trip(dv.view(data))
    loaded[0] = 9
    assert (loaded.tobytes(), list(data)) == (b"\x09\2\3", [1, 2, 3])
    assert loaded.buffer.owner is None


def test_protocol_5_hands_each_buffer_out_of_band_once(place):
    array = dv.to_device(ramp(100_000), **place)
    header, frames = to_frames([array, array[::2], array.buffer])
    assert len(header) < 1000
    assert [bytes(frame.raw()) for frame in frames] == [ramp(100_000).tobytes()]


def test_frames_are_a_snapshot_taken_after_pending_writes(place):
    array, queue = dv.zeros(100, "i4", **place), dv.Queue(place["device"])
    stall(queue)
    array.set(ramp(100), queue=queue)
    header, frames = to_frames(array)
    array.fill(-1)
    assert_same(pickle.loads(header, buffers=frames), ramp(100))


@pytest.mark.parametrize(
    "convert", [bytes, bytearray, lambda raw: np.array(raw), pickle.PickleBuffer]
)
def test_loads_from_the_same_frames_are_writable_and_independent(place, convert):
    header, frames = to_frames(dv.to_device(ramp(100), **place))
    frames = [convert(frame.raw()) for frame in frames]
    first, second = (pickle.loads(header, buffers=frames) for _ in range(2))
    first.fill(-1)
    assert_same(first, np.full(100, -1, "i4"))
    assert_same(second, ramp(100))


@pytest.mark.parametrize("size", [0, 399, 401])
def test_frame_lengths_are_checked(device, size):
    header, _ = to_frames(dv.to_device(ramp(100), device=device))
    with pytest.raises((ValueError, dv.FormatError), match="400"):
        pickle.loads(header, buffers=[bytes(size)])


@pytest.mark.parametrize("frame", [None, 400, "x" * 400, np.zeros(800, "u1")[::2]], ids=type)
def test_frames_must_be_contiguous_bytes(device, frame):
    header, _ = to_frames(dv.to_device(ramp(100), device=device))
    with pytest.raises((TypeError, ValueError, BufferError, dv.FormatError)):
        pickle.loads(header, buffers=[frame])


def test_pool_and_its_padding_are_not_stored(place):
    pool = dv.Pool(**place)
    pool(1024).fill(0xEE)
    array = dv.zeros(1001, "u1", allocator=pool, queue=dv.Queue(place["device"]))
    assert (pool.active_bytes, pool.held_bytes) == (1024, 0)  # The filled block was reused.
    active, stored = pool.active_bytes, pickle.dumps(array, 4)
    loaded = pickle.loads(stored)
    assert b"\xee\xee" not in stored
    assert (loaded.buffer.nbytes, pool.active_bytes) == (1001, active)


def test_pickle_names_its_placement_and_no_extension_module(place):
    stored = pickle.dumps(dv.zeros(3, "i4", **place), 4)
    words = {word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)}
    assert {str(place["device"]), place["kind"]} <= words
    modules = [word for word in words if word.startswith("devferry")]
    assert modules
    assert not any("_core" in module for module in modules)


def test_loading_places_on_using_then_the_default_then_the_saved_device(device, other):
    stored = pickle.dumps(dv.to_device(ramp(3), device=device))
    assert pickle.loads(stored).device == device
    dv.set_default(device=elsewhere(other))
    assert pickle.loads(stored).device == elsewhere(other)
    with dv.using(device=other):
        moved = pickle.loads(stored)
    dv.set_default()
    assert_same(moved, ramp(3))
    assert moved.device == pickle.loads(pickle.dumps(moved)).device == other


def test_loading_takes_the_kind_and_allocator_of_using(place):
    stored, pool = pickle.dumps(dv.to_device(ramp(3), device="cpu")), dv.Pool(**place)
    with dv.using(**place):
        assert_placed(pickle.loads(stored), **place)
    with dv.using(allocator=pool):
        loaded = pickle.loads(stored)
    assert pool.active_bytes >= loaded.nbytes
    assert_same(loaded, ramp(3))


def test_loading_obeys_the_environment(device):
    printed = run_python(
        "a = pickle.load(sys.stdin.buffer); print(a.device, a.get().tolist())",
        stdin=pickle.dumps(dv.to_device(ramp(3), device=elsewhere(device))),
        env={"DEVFERRY_DEVICE": str(device)},
    )
    assert printed == f"{device} [0, 1, 2]"


def test_missing_kind_warns_and_is_remembered():
    stored = pickle.dumps(dv.to_device(ramp(3), device="cpu", kind="shared"))
    with dv.using(device="delayed:0"), pytest.warns(dv.PlacementWarning, match="shared"):
        loaded = pickle.loads(stored)
    assert_placed(loaded, dv.Device("delayed:0"), "device")
    assert_same(loaded, ramp(3))
    assert_placed(pickle.loads(pickle.dumps(loaded)), dv.Device("cpu"), "shared")


def test_deviceless_relay_warns_and_changes_nothing(device, tmp_path):
    arrays = [dv.to_device(ramp(4), device=device, kind=kind) for kind in device.kinds]
    printed = run_python(
        """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pairs = pickle.load(sys.stdin.buffer)
        assert all(each.category is dv.PlacementWarning for each in caught)
        assert all(sys.argv[1] in str(each.message) for each in caught)
        assert bool(caught) == (sys.argv[1] not in map(str, dv.devices()))
        assert all(whole.get().tolist() == [0, 1, 2, 3] for whole, _ in pairs)
        print(pickle.dumps(pairs).hex())
        """,
        device,
        stdin=pickle.dumps([(array, array[1:]) for array in arrays]),
        env=without_drivers(tmp_path),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pairs = pickle.loads(bytes.fromhex(printed))
    for (whole, tail), kind in zip(pairs, device.kinds, strict=True):
        assert_placed(whole, device, kind)
        assert tail.buffer is whole.buffer
        assert_same(tail, ramp(4)[1:])


def test_out_of_band_pickling_takes_one_copy_of_host_memory(device):
    printed = run_python(
        """
        def status(field):
            with open("/proc/self/status") as lines:
                return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

        def dump(nbytes):
            array, frames = dv.empty(nbytes, "u1", device=sys.argv[1]), []
            array.buffer.fill(7)
            before = status("VmRSS")
            pickle.dumps((array, array[1:]), 5, buffer_callback=frames.append)
            assert [(frame.raw().nbytes, frame.raw()[-1]) for frame in frames] == [(nbytes, 7)]
            return (status("VmHWM") - before) / nbytes

        dump(4096)  # Loads the driver's code first, so that it is not counted below.
        print(dump(256 << 20))
        """,
        device,
    )
    assert float(printed) <= 1.05
