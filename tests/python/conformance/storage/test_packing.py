"""`pack` and `Packed`."""

import copy
import pickle
import sys
import types
import weakref

import numpy as np
import pytest
from hypothesis import given

import devferry as dv
from aliased_views import assert_same_sharing, layout_sets
from pickle_samples import LabelledArray, SlottedArray, TaggedBuffer
from support import (
    DTYPES,
    VIEWS,
    assert_placed,
    assert_same,
    elsewhere,
    is_freed,
    noise,
    ramp,
    run_python,
    stall,
    without_drivers,
)


def round_trip(obj, **placement):
    return pickle.loads(pickle.dumps(dv.pack(obj))).unpack(**placement)


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_stored_compactly_and_placed_as_it_was(view, place):
    host = ramp(4, 5, 6)
    packed = dv.pack(VIEWS[view](dv.to_device(host, **place)))
    assert packed.nbytes == VIEWS[view](host).nbytes
    assert_same(packed.unpack(), VIEWS[view](host))
    assert_placed(packed.unpack(), **place)


def test_every_dtype(device):
    hosts = [noise((3, 4), dtype) for dtype in [*DTYPES, ">i4"]]
    arrays = [dv.Array(host.shape, host.dtype, device=device) for host in hosts]
    for array, host in zip(arrays, hosts, strict=True):
        dv.copy(array, host)
    for copied, host in zip(round_trip([a[::2, ::-1] for a in arrays]), hosts, strict=True):
        assert_same(copied, host[::2, ::-1])


@given(layouts=layout_sets())
def test_any_views_share_what_they_shared(layouts, device):
    buffer = dv.Buffer.to_device(noise(max(layout.end for layout in layouts)), device=device)
    views = [layout.on_device(buffer) for layout in layouts]
    assert_same_sharing(dv.pack(views).unpack(), views)


def test_many_small_views_and_buffers(device):
    host = ramp(50, 40)
    whole = dv.to_device(host, device=device)
    arrays = [whole[:, i] for i in range(40)] + [dv.to_device(row, device=device) for row in host]
    for copied, expected in zip(round_trip(arrays), [*host.T, *host], strict=True):
        assert_same(copied, expected)


def test_separate_imports_share_by_address():
    host = ramp(10)
    packed = dv.pack([dv.view(host[:6]), dv.view(host[4:])])
    assert packed.nbytes == host.nbytes
    first, second = packed.unpack()
    first[5] = -1
    assert second.get().tolist() == [4, -1, 6, 7, 8, 9]


def test_one_column_twice_is_stored_once_and_compactly(device):
    matrix = dv.to_device(ramp(100, 100), device=device)
    packed = dv.pack([matrix[:, 3], matrix[:, 3]])
    first, second = packed.unpack()
    assert (packed.nbytes, first.buffer is second.buffer) == (400, True)


def test_broadcasts_and_windows_are_not_expanded():
    host = ramp(100, 100)
    repeated = np.broadcast_to(host[:, 1], (10**6, 100))
    windows = np.lib.stride_tricks.sliding_window_view(host[0], 50)
    for view in (repeated, windows):
        packed = dv.pack(dv.view(view))
        assert packed.nbytes == 400
        assert_same(packed.unpack()[-2:], view[-2:])


def test_numbers_stay_aligned_behind_a_view_of_bytes(device):
    numbers = dv.to_device(ramp(8, dtype="f8"), device=device)
    originals = [numbers.view("u1")[3:20], numbers[1:]]
    copies = round_trip(originals)
    assert_same_sharing(copies, originals)
    assert copies[1].offset % 8 == 0
    assert copies[1].buffer.tobytes()[:3] == bytes(3)


def test_arrays_and_kernels_at_any_depth(device):
    array = dv.to_device(ramp(1000), device=device)
    kernel = dv.jit("def store(a): a[0] = 7")
    obj = types.SimpleNamespace(parts={"x": [(array[:3],)], "k": kernel}, twice=[array[5:7]] * 2)
    obj.itself = obj
    packed = dv.pack(obj)
    assert packed.nbytes == 20
    copied = packed.unpack(device="cpu")
    assert copied.itself is copied
    assert copied.twice[0] is copied.twice[1]
    (part,) = copied.parts["x"][0]
    copied.parts["k"][1, 1](part)
    assert part.get().tolist() == [7, 1, 2]


def test_buffers_and_subclasses(device):
    buffer = TaggedBuffer("weights", 64, alignment=4096, device=device)
    buffer.copy_from_host(ramp(16))
    labelled = LabelledArray("first", (4,), "i4", buffer=buffer, offset=8)
    slotted = SlottedArray((2,), "i4", buffer=buffer)
    slotted.unit, labelled.friend = "m", slotted
    labelled, part, buffer = round_trip((labelled, dv.Buffer(labelled[1:3]), buffer))
    assert (type(buffer), buffer.tag, buffer.alignment) == (TaggedBuffer, "weights", 4096)
    assert (type(labelled), labelled.label, labelled.buffer) == (LabelledArray, "first", buffer)
    assert (type(labelled.friend), labelled.friend.unit) == (SlottedArray, "m")
    part.fill(0)
    assert (type(part), labelled.get().tolist()) == (dv.Buffer, [2, 0, 0, 5])


class OwnReduce(dv.Array):
    def __reduce__(self):
        return str, ("its own way",)


def test_a_subclass_may_reduce_itself():
    assert round_trip(OwnReduce(3, "i4", device="cpu")) == "its own way"


def test_it_is_a_snapshot_after_pending_writes(queue):
    array, host = dv.zeros(100, "i4", device=queue.device), ramp(3)
    stall(queue)
    array.set(ramp(100), queue=queue)
    packed = dv.pack((array[::2], host))
    array.fill(-1)
    host.fill(-1)
    for _ in range(2):
        copied, copied_host = packed.unpack()
        assert_same(copied, ramp(100)[::2])
        assert_same(copied_host, ramp(3))
        copied.fill(-2)
        copied_host.fill(-2)
    assert packed.nbytes == 212 < sys.getsizeof(packed)


def test_it_does_not_keep_its_sources(device):
    array = dv.zeros(10, "i4", device=device)
    reference = weakref.ref(array.buffer)
    packed = dv.pack([array, array[1:]])
    del array
    assert is_freed(reference)
    assert packed.nbytes == 40


def test_placement(device):
    packed, target = dv.pack(dv.to_device(ramp(5), device=device)), elsewhere(device)
    assert packed.unpack(device=target).device == target
    with dv.using(device=target):
        assert packed.unpack().device == target
        assert packed.unpack(device=device).device == device
    pool = dv.Pool(device)
    kept = packed.unpack(allocator=pool)
    assert pool.active_bytes >= kept.nbytes
    queue = dv.Queue(target)
    stall(queue)
    assert_same(packed.unpack(queue=queue), ramp(5))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_packed_pickles(protocol):
    packed = dv.pack({"a": dv.view(ramp(2, 3)), "host": ramp(2, 3).T, "none": dv.view(ramp(0))})
    again = pickle.loads(pickle.dumps(copy.deepcopy(packed), protocol))
    assert (type(again), again.nbytes) == (dv.Packed, 48)
    assert_same(again.unpack()["a"], ramp(2, 3))
    assert_same(again.unpack()["host"], ramp(2, 3).T)
    assert round_trip(dv.pack(1)).unpack() == 1


def test_out_of_band_frames_are_checked_and_may_be_reused():
    frames = []
    header = pickle.dumps(dv.pack(dv.view(ramp(1000))), 5, buffer_callback=frames.append)
    assert len(header) < 400
    (frame,) = (bytearray(frame) for frame in frames)
    packed = pickle.loads(header, buffers=[frame])
    frame[:] = bytes(len(frame))
    assert_same(packed.unpack(), ramp(1000))
    with pytest.raises(dv.FormatError, match="4000"):
        pickle.loads(header, buffers=[frame[1:]])


def test_a_relay_needs_no_device(tmp_path):
    stored = pickle.dumps(dv.pack(dv.to_device([1, 2, 3], device="delayed:0")))
    code = """
        import warnings
        packed = pickle.load(sys.stdin.buffer)
        assert "libOpenCL" not in open("/proc/self/maps").read()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            array = packed.unpack()
        assert [warning.category for warning in caught] == [dv.PlacementWarning]
        print(pickle.dumps(dv.pack(array[1:])).hex())
    """
    printed = run_python(code, stdin=stored, env=without_drivers(tmp_path))
    array = pickle.loads(bytes.fromhex(printed)).unpack()
    assert (str(array.device), array.get().tolist()) == ("delayed:0", [2, 3])


def test_bad_use():
    with pytest.raises(TypeError, match="pack"):
        dv.Packed()
    with pytest.raises(TypeError, match="pickle"):
        dv.pack([dv.Queue("cpu")])
    with pytest.raises(TypeError):
        dv.pack(1).unpack(devise="cpu")
