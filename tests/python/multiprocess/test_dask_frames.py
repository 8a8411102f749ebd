"""Dask's serializers, `sizeof` and tokens, within one process."""

import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
from dask.base import tokenize
from dask.sizeof import sizeof
from distributed import protocol
from distributed.protocol import deserialize, deserialize_bytes, serialize, serialize_bytes
from hypothesis import given
from hypothesis import strategies as st

import devferry as dv
from pickle_samples import LabelledArray, SlottedArray, TaggedBuffer
from support import (
    DTYPES,
    PADDED,
    ROOT,
    VIEWS,
    assert_placed,
    assert_same,
    host_can_reach,
    noise,
    ramp,
    run,
    run_python,
    stall,
)


def round_trip(value):
    """Round-trips as spilling does: through msgpack, with read-only frames at odd addresses."""
    return deserialize_bytes(serialize_bytes(value, on_error="raise"))


def frame_bytes(value):
    header, frames = serialize(value, on_error="raise")
    assert header["serializer"] == "dask"
    return sum(frame.nbytes for frame in frames)


@pytest.mark.parametrize("select", VIEWS.values(), ids=VIEWS)
def test_a_view_travels_as_its_own_elements(place, select):
    host = ramp(4, 5, 6)
    view = select(dv.to_device(host, **place))
    arrived = round_trip(view)
    assert_same(arrived, select(host))
    assert_placed(arrived, **place)
    assert frame_bytes(view) == sizeof(view) == arrived.buffer.nbytes == select(host).nbytes
    assert not arrived.buffer.readonly


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-24, 24)), max_size=4))
def test_any_layout_arrives_in_no_more_bytes_than_it_has(device, axes):
    shape, strides = [extent for extent, _ in axes], [stride for _, stride in axes]
    host = noise(600)
    view = dv.Array(
        shape, "u2", buffer=dv.Buffer.to_device(host, device=device), offset=295, strides=strides
    )
    assert_same(round_trip(view), np.ndarray(shape, "u2", host, 295, strides))
    assert sizeof(view) == frame_bytes(view) <= min(view.nbytes, host.nbytes)


@pytest.mark.parametrize("dtype", [*DTYPES, np.dtype(">i4")], ids=str)
def test_dtypes(device, dtype):
    host = noise((3, 4), dtype)
    array = dv.Array(host.shape, dtype, buffer=dv.Buffer.to_device(host.base, device=device))
    assert_same(round_trip(array), host)
    assert_same(round_trip(array[::-1, 1::2]), host[::-1, 1::2])


def test_the_order_of_axes_in_memory_is_kept(device):
    view = dv.to_device(ramp(4, 6), device=device).T[::2]
    assert round_trip(view).strides == (4, 12)


def test_a_subclass_s_own_indexing_is_not_used():
    class Flipped(dv.Array):
        def __getitem__(self, key):
            return super().__getitem__(slice(None, None, -1))[key]

    view = Flipped(4, "u1", buffer=dv.Buffer.to_device(ramp(8, dtype="u1")), strides=(2,))
    assert round_trip(view).get().tolist() == [0, 2, 4, 6]


def test_the_stride_of_a_single_row_is_not_sent(device):
    column = dv.to_device(ramp(3, 4), device=device)[:, :1]
    assert round_trip(column).strides == (4, 0)


def test_a_broadcast_axis_is_sent_once(device):
    host = ramp(5, 8)
    buffer = dv.to_device(host, device=device).buffer
    view = dv.Array((1000, 5), "i4", buffer=buffer, strides=(0, 32))
    assert frame_bytes(view) == sizeof(view) == 20
    assert_same(round_trip(view), np.broadcast_to(host[:, 0], (1000, 5)))


@pytest.mark.parametrize("strides", [(8, 8), (-8, 8), (8, -8), (-8, -8)])
def test_a_sliding_window_weighs_what_it_holds(device, strides):
    buffer = dv.zeros(1000, "f8", device=device).buffer
    offset = (strides[0] < 0) * 4000 + (strides[1] < 0) * 3992
    window = dv.Array((501, 500), "f8", buffer=buffer, offset=offset, strides=strides)
    assert sizeof(window) == frame_bytes(window) == 8000


def test_gaps_in_gathered_records_are_zero(device):
    array = dv.Array(64, PADDED, buffer=dv.Buffer.to_device(b"\xff" * 64 * 12, device=device))
    np.full(32 * 12, 0xEE, "u1")  # Dirties the memory that the frame is likely to reuse.
    (frame,) = serialize(array[::2])[1]
    assert bytes(frame) == bytes([0, 255, 0, 0, 255, 255, 255, 255, 0, 0, 0, 0]) * 32


def test_dense_host_memory_is_its_own_frame(place):
    array = dv.to_device(ramp(6, 8), **place)
    if host_can_reach(**place):
        for view in (array, array.T, array[2:4], array[::-1], array.buffer):
            assert np.shares_memory(serialize(view)[1][0], np.asarray(array))
    arrived = deserialize(*serialize(array))
    arrived.fill(-1)
    assert_same(array, ramp(6, 8))


def test_frames_follow_pending_writes(place, queue):
    array = dv.zeros(8, "i4", **place)
    for view in (array, array[::2]):
        stall(queue)
        view.set(ramp(view.size) + view.size, queue=queue)
        assert_same(round_trip(view), ramp(view.size) + view.size)


def test_serializing_keeps_nothing_alive():
    array = dv.zeros((4, 4), "i4")[::2]
    reference = weakref.ref(array.buffer)
    gc.disable()
    try:
        tokenize(array)
        round_trip(array)
        del array
        assert reference() is None
    finally:
        gc.enable()


def test_buffers_keep_their_alignment_and_drop_a_pools_padding(device):
    buffer = dv.Buffer(1001, alignment=4096, allocator=dv.Pool(device))
    buffer.copy_from_host(noise(1001))
    arrived = round_trip(buffer)
    assert (type(arrived), arrived.alignment, arrived.device) == (dv.Buffer, 4096, device)
    assert bytes(arrived) == noise(1001).tobytes()
    assert frame_bytes(buffer) == sizeof(buffer) == 1001
    assert round_trip(dv.Buffer(0, device=device)).nbytes == 0


def test_subclasses_keep_their_state_and_still_send_only_their_elements(device):
    buffer = dv.to_device(ramp(1000), device=device).buffer
    labelled = LabelledArray("odd", 3, "i4", buffer=buffer, offset=4, strides=8)
    labelled.itself, labelled.weights = labelled, ramp(2)
    assert frame_bytes(labelled) == 12 + 8
    arrived = round_trip(labelled)
    assert (type(arrived), arrived.label, arrived.weights.tolist()) == (
        LabelledArray,
        "odd",
        [0, 1],
    )
    assert arrived.itself is arrived
    assert_same(arrived, ramp(6)[1::2])

    slotted = SlottedArray(2, "i4", buffer=buffer)
    slotted.unit = "m"
    assert round_trip(slotted).unit == "m"
    assert round_trip(TaggedBuffer("spare", 8, device=device)).tag == "spare"


def test_a_subclass_may_be_local_or_have_its_own_reducer():
    class Local(dv.Array):
        pass

    class Summary(dv.Array):
        def __reduce__(self):
            return str, (f"{self.size} elements",)

    assert type(round_trip(Local(3, "i4"))) is Local
    assert round_trip(Summary(3, "i4")) == "3 elements"


def test_arguments_beside_a_lambda_still_follow_plain_pickle(device):
    """A lambda makes Dask try its own pickler, which consults the serializers."""
    array = dv.to_device(ramp(4), device=device)
    _, whole, part = pickle.loads(protocol.pickle.dumps((lambda: None, array, array[2:])))
    assert part.buffer is whole.buffer


def test_the_cuda_family_leaves_other_memory_to_the_next(device):
    array = dv.to_device(ramp(4), device=device)
    assert serialize(array, serializers=("cuda", "dask"))[0]["serializer"] == "dask"


def test_arrival_follows_the_default_placement(device, other):
    pool = dv.Pool(other)
    serialized = serialize(dv.to_device(ramp(64), device=device))
    dv.set_default(allocator=pool)
    arrived = deserialize(*serialized)
    assert (arrived.device, pool.active_bytes) == (other, 256)


def test_short_frames_and_newer_versions_are_refused():
    header, (frame,) = serialize(dv.to_device(ramp(4)))
    with pytest.raises(dv.FormatError, match="16 bytes, but its frame has 12"):
        deserialize(header, [frame[:12]])
    header["sub-header"]["version"] = 2
    with pytest.raises(dv.FormatError, match=r"version 2.*upgrading"):
        deserialize(header, [frame])


def test_a_packed_is_neither_split_nor_copied(device):
    array = dv.to_device(ramp(1000), device=device)
    packed = dv.pack([array[:600], array[500:], ramp(3), array[:0]])
    header, frames = serialize(packed)
    assert np.shares_memory(serialize(deserialize(header, frames))[1][2], frames[2])
    assert packed.nbytes < sizeof(packed) < packed.nbytes + 2000
    left, right, host, _ = round_trip(packed).unpack()
    right[0] = -1
    assert (left[500].item(), left.device, host.tolist()) == (-1, device, [0, 1, 2])
    assert round_trip(dv.pack(None)).unpack() is None

    before = tokenize(dv.pack(array))
    assert tokenize(round_trip(dv.pack(array))) == before
    array[999] = 0
    assert tokenize(dv.pack(array)) != before

    with pytest.raises(dv.FormatError, match="whole and in order"):
        deserialize(header, [*frames[:-1], frames[-1][1:]])
    header["sub-header"]["pickle version"] = 99
    with pytest.raises(dv.FormatError, match="upgrading"):
        deserialize(header, frames)


def test_the_first_version_still_loads():
    """The file is what `serialize_bytes` gave for these four, in a list. Never rewrite it."""
    stored = (ROOT / "tests" / "fixtures" / "dask" / "0.1.0.spill").read_bytes()
    gathered, reversed_rows, buffer, packed = deserialize_bytes(stored)
    assert_same(gathered, ramp(4, 6).T[::2])
    assert_same(reversed_rows, ramp(4, 6)[::-1])
    assert (bytes(buffer), buffer.tag) == (b"\x07" * 5, "spare")
    assert_same(packed.unpack()["row"], ramp(4, 6)[1])


def test_tokens_follow_the_elements(place):
    array = dv.to_device(ramp(4, 6), **place)
    column = array[:, 1]
    before = tokenize(array), tokenize(array.buffer), tokenize(column)
    assert tokenize(array.copy(), ensure_deterministic=True) == before[0]
    assert tokenize(column.copy()) == before[2]
    array[3, 5] = -1
    assert tokenize(array) != before[0]
    assert tokenize(array.buffer) != before[1]
    assert tokenize(column) == before[2]
    array[3, 1] = -1
    assert tokenize(column) != before[2]


def test_every_piece_of_a_large_array_counts_in_its_token():
    array = dv.zeros((5 << 20) + 1, "u1", device="cpu")
    tokens = {tokenize(array)}
    for index in range(0, array.size, 1 << 20):
        array[index] = 1
        tokens.add(tokenize(array))
        array[index] = 0
    assert len(tokens) == 7


def test_tokens_tell_apart_what_has_the_same_bytes(targets):
    array = dv.to_device(ramp(4, 4), device="cpu")
    alike = [
        *(array.copy(device=each, kind=kind) for each in targets for kind in each.kinds),
        *(array.T, array[::-1], array.reshape(16), array.view("u4"), array.view(">i4")),
        *(LabelledArray(label, (4, 4), "i4", buffer=array.buffer) for label in "ab"),
        array.buffer,
        array.get(),
    ]
    assert len(set(map(tokenize, alike))) == len(alike)


CHECK_REGISTRATION = """
from dask.base import tokenize
from dask.sizeof import sizeof
from distributed.protocol import cuda, serialize
view = dv.zeros(1000, "i8", device="cpu")[::2]
assert sizeof(view) == serialize(view)[1][0].nbytes == 4000
assert cuda.cuda_serialize.dispatch(dv.Array)
assert type(cuda.__loader__) is type(cuda.__spec__.loader) is type(pickle.__loader__)
print(tokenize(view))
"""


def test_registration_works_in_either_import_order_and_tokens_agree():
    first = run_python(
        "assert not {'dask', 'distributed', 'cloudpickle'} & set(sys.modules)\n"
        "import importlib.util\n"
        "assert importlib.util.find_spec('dask.sizeof').loader.get_source('dask.sizeof')\n"
        + CHECK_REGISTRATION
    )
    second = run(
        sys.executable, "-c", f"import distributed, pickle, devferry as dv{CHECK_REGISTRATION}"
    )
    assert first == second.strip() == tokenize(dv.zeros(500, "i8", device="cpu"))
