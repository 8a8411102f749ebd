"""Programs that mix devferry with PyTorch or CuPy, and never synchronize. They need a real GPU.

In each one the side that comes first is held back by a kernel that spins, so a missing wait gives
wrong values. `peer.hold()` holds the library's current stream, and `stall` one of our queues.
"""

import contextlib
import gc
import pickle

import numpy as np
import pytest

import devferry as dv
from cuda_peers import GPU, SHAPE, Torch, cupy_with, fresh_values, warmed_up
from support import assert_same, stall

# Large enough to be staged in pieces, and to span several of PyTorch's expandable segments' pages.
LARGE = (4096, 4096)

each_export = pytest.mark.parametrize("protocol", ["from_dlpack", "from_interface"])


@pytest.fixture(params=["torch", "cupy-default_pool", "cupy-async_pool"])
def library(request):
    name, _, pool = request.param.partition("-")
    with contextlib.nullcontext(Torch()) if name == "torch" else cupy_with(pool) as library:
        yield library
        library.synchronize()


@pytest.fixture(params=["default_stream", "side_stream"])
def peer(request, library):
    """The library, with its default stream or a non-blocking one current."""
    is_default = request.param == "default_stream"
    with contextlib.nullcontext() if is_default else library.use(library.new_stream()):
        yield library


@pytest.fixture
def queue():
    queue = dv.Queue(GPU)
    yield queue
    queue.synchronize()


def on_gpu(values, **placement):
    return dv.to_device(values, device=GPU, **placement)


def blank(shape=SHAPE, **placement):
    return dv.zeros(shape, "i4", device=GPU, **placement)


def add_one_late(peer, theirs):
    peer.hold()
    theirs += 1
    peer.assert_held()


def test_an_unordered_read_does_see_old_values(peer, cuda):
    """If this fails, holding a stream does not work here, and the other tests prove nothing."""

    def reads_old_values():
        theirs, stream = peer.upload(np.zeros(SHAPE, "i4")), cuda.new_stream()
        peer.hold()
        theirs += 1
        seen = cuda.read(peer.address(theirs), 64, stream)
        peer.synchronize()
        return not seen.any()

    # The first try loads kernels, and any one stream may share a hardware queue with the held one.
    assert any(reads_old_values() for _ in range(4))


# Their work comes first.


@each_export
@warmed_up
def test_get_sees_their_write_to_our_memory(peer, protocol):
    values = fresh_values()
    ours = on_gpu(values)
    theirs = getattr(peer, protocol)(ours)
    assert peer.address(theirs) == ours.buffer.ptr
    add_one_late(peer, theirs)
    assert_same(ours.get(), values + 1)


@warmed_up
def test_an_import_sees_their_earlier_write(peer):
    values = fresh_values()
    theirs = peer.upload(values)
    add_one_late(peer, theirs)
    assert_same(dv.view(theirs).T.get(), values.T + 1)


@warmed_up
def test_an_old_import_sees_each_later_write(peer):
    values = fresh_values()
    theirs = peer.upload(values)
    ours = dv.view(theirs)
    for step in (1, 2):
        add_one_late(peer, theirs)
        assert_same(ours.get(), values + step)


@each_export
@warmed_up
def test_their_stream_is_remembered_after_they_leave_it(peer, protocol):
    values = fresh_values()
    ours, stream = on_gpu(values), peer.new_stream()
    with peer.use(stream):
        add_one_late(peer, getattr(peer, protocol)(ours))
    assert_same(ours.get(), values + 1)


@pytest.mark.parametrize("owner", ["ours", "theirs"])
@warmed_up
def test_a_stream_that_they_enter_after_the_exchange_is_followed(peer, owner):
    values = fresh_values()
    if owner == "ours":
        theirs = peer.from_dlpack(ours := on_gpu(values))
    else:
        ours = dv.view(theirs := peer.upload(values))
    with peer.use(peer.new_stream()):
        add_one_late(peer, theirs)
        assert_same(ours.get(), values + 1)


@warmed_up
def test_our_write_waits_for_their_read(peer):
    values = fresh_values()
    ours = on_gpu(values)
    theirs = peer.from_dlpack(ours)
    peer.hold()
    result = theirs + 1
    peer.assert_held()
    ours.fill(-1)
    assert_same(peer.download(result), values + 1)


@pytest.mark.parametrize("source", ["cache", "pool"])
@each_export
@warmed_up
def test_a_block_that_they_still_read_is_not_reused(peer, protocol, source):
    values = fresh_values()
    place = {"allocator": dv.Pool(GPU)} if source == "pool" else {"device": GPU}
    theirs = getattr(peer, protocol)(dv.to_device(values, **place))
    peer.hold()
    result = theirs + 1
    peer.assert_held()
    del theirs
    for successor in [dv.empty(SHAPE, "i4", **place) for _ in range(4)]:
        successor.fill(-1)
    assert_same(peer.download(result), values + 1)


def by_kernel(theirs, _folder):
    out = blank()
    source = "def assign(dst, src):\n    i, j = grid(2)\n    dst[i, j] = src[i, j]\n"
    dv.jit(source)[(64, 64), (16, 16)](out, theirs)
    return out


def by_checkpoint(theirs, folder):
    dv.save(folder / "state.safetensors", {"weights": theirs}, durable=False)
    return dv.load(folder / "state.safetensors", device="cpu")["weights"]


def by_pickle(theirs, _folder):
    return pickle.loads(pickle.dumps(dv.view(theirs), 5))


@pytest.mark.parametrize("read", [by_kernel, by_checkpoint, by_pickle])
@warmed_up
def test_every_kind_of_read_sees_their_write(peer, read, tmp_path):
    values = fresh_values()
    theirs = peer.upload(values)
    add_one_late(peer, theirs)
    assert_same(read(theirs, tmp_path), values + 1)


@warmed_up
def test_a_large_array_is_read_and_written_whole(peer):
    values = fresh_values(LARGE)
    theirs = peer.upload(values)
    peer.hold()
    theirs += 1
    assert_same(dv.view(theirs).get(), values + 1)
    peer.hold()
    theirs += 1
    dv.copy(theirs[1:, 1:], values[1:, 1:])
    values[0] += 2
    values[1:, 0] += 2
    assert_same(peer.download(theirs), values)


@pytest.mark.parametrize("peer", ["default_stream"], indirect=True)
@warmed_up
def test_a_raw_address_is_ordered_after_the_default_stream(peer):
    values, out = fresh_values(), np.zeros(SHAPE, "i4")
    theirs = peer.upload(values)
    add_one_late(peer, theirs)
    dv.copy_ptr_to_host(peer.address(theirs), out.reshape(-1).view("u1"), device=GPU)
    assert_same(out, values + 1)


# Our queued work comes first.


@each_export
@warmed_up
def test_an_export_waits_for_our_queued_write(peer, protocol, queue):
    values = fresh_values()
    ours, src = blank(), on_gpu(values)
    stall(queue)
    dv.copy(ours, src, queue=queue)
    assert_same(peer.download(getattr(peer, protocol)(ours) + 1), values + 1)


@each_export
@warmed_up
def test_an_old_export_waits_for_our_queued_write(peer, protocol, queue):
    values = fresh_values()
    ours, src = blank(), on_gpu(values)
    theirs = getattr(peer, protocol)(ours)
    stall(queue)
    dv.copy(ours, src, queue=queue)
    assert_same(peer.download(theirs + 1), values + 1)


@pytest.mark.parametrize("source", ["device", "host", "pageable"])
@warmed_up
def test_their_read_waits_for_our_queued_write(peer, source, queue):
    values = fresh_values()
    theirs = peer.upload(np.zeros(SHAPE, "i4"))
    src = values if source == "pageable" else on_gpu(values, kind=source)
    stall(queue)
    dv.copy(theirs, src.T, queue=queue)
    assert_same(peer.download(theirs + 1), values.T + 1)


@pytest.mark.parametrize("destination", ["device", "pageable"])
@warmed_up
def test_their_write_waits_for_our_queued_read(peer, destination, queue):
    values = fresh_values()
    theirs = peer.upload(values)
    dst = blank() if destination == "device" else np.zeros(SHAPE, "i4")
    stall(queue)
    dv.copy(dst.T, theirs, queue=queue)
    theirs += 1
    queue.synchronize()
    assert_same(dst, values.T)


@warmed_up
def test_their_allocator_does_not_reuse_what_we_still_read(peer, queue):
    values = fresh_values()
    theirs, dst = peer.upload(values), blank()
    stall(queue)
    dv.copy(dst, theirs, queue=queue)
    del theirs
    successors = [peer.full(-1) for _ in range(4)]
    assert_same(dst, values)
    assert all((peer.download(each) == -1).all() for each in successors)


# A queue only enqueues.


@pytest.mark.parametrize("kind", ["device", "host"])
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
@warmed_up
def test_queued_copies_return_while_their_stream_is_held(peer, step, kind, queue):
    values, news = fresh_values(), fresh_values()
    theirs, dst, src = peer.upload(values), blank(kind=kind), on_gpu(news, kind=kind)
    add_one_late(peer, theirs)
    dv.copy(dst, theirs, queue=queue)
    dv.copy(theirs[:, ::step], src[:, ::step], queue=queue)
    peer.assert_held()
    expected = values + 1
    assert_same(dst, expected)
    expected[:, ::step] = news[:, ::step]
    assert_same(peer.download(theirs), expected)


@pytest.mark.parametrize("value", [0, 0x01020304])
@warmed_up
def test_a_queued_fill_returns_while_their_stream_is_held(peer, value, queue):
    theirs = peer.upload(fresh_values())
    add_one_late(peer, theirs)
    dv.view(theirs).set(value, queue=queue)
    peer.assert_held()
    assert_same(peer.download(theirs + 1), np.full(SHAPE, value + 1, "i4"))


@warmed_up
def test_their_stream_is_a_queue(peer):
    values = fresh_values()
    theirs, dst = peer.upload(values), peer.upload(np.zeros(SHAPE, "i4"))
    add_one_late(peer, theirs)
    dv.copy(dst, theirs.T, queue=peer.current_stream())
    peer.assert_held()
    assert_same(peer.download(dst + 1), values.T + 2)


@warmed_up
def test_our_queue_is_their_stream(peer, queue):
    values = fresh_values()
    ours, src = blank(), on_gpu(values)
    with peer.use(peer.from_queue(queue)):
        peer.hold()
        dv.copy(ours, src, queue=queue)
        theirs = peer.from_dlpack(ours)
        theirs += 1
        peer.assert_held()
    assert_same(ours.get(), values + 1)


@warmed_up
def test_a_loop_that_alternates_between_the_libraries(peer, queue):
    """Each step makes and drops arrays on both sides, so both allocators reuse memory."""
    values = fresh_values()
    theirs = peer.upload(values)
    peer.hold()
    for _ in range(20):
        turned = dv.view(theirs).T.copy(order="C", queue=queue)
        theirs = peer.from_dlpack(turned) + 1
    assert_same(peer.download(theirs), values + 20)


@pytest.mark.parametrize("is_queued", [False, True])
@warmed_up
def test_a_plan_follows_a_stream_that_they_enter_after_planning(peer, is_queued, queue):
    values = fresh_values()
    theirs, dst = peer.upload(values), peer.upload(np.zeros(SHAPE, "i4"))
    plan = dv.plan((dst[i : i + 64], theirs[i : i + 64]) for i in range(0, SHAPE[0], 64))
    with peer.use(peer.new_stream()):
        add_one_late(peer, theirs)
        plan.run(queue=queue if is_queued else None)
        assert_same(peer.download(dst + 1), values + 2)


# Graph capture comes last, because a capture that fails can spoil the library's later work.


@pytest.mark.parametrize("peer", ["default_stream"], indirect=True)
@pytest.mark.parametrize(
    "call",
    [
        "dv.copy(ours, theirs)",
        "dv.copy(theirs, ours, queue=queue)",
        "imported.get()",
        "dv.copy(ours, other, queue=peer.current_stream())",
    ],
)
def test_a_call_under_graph_capture_is_refused_and_harms_nothing(peer, call, queue):
    values = fresh_values()
    theirs, ours, other = peer.upload(values), on_gpu(-values), blank()
    theirs += 1  # A kernel cannot be loaded during the capture.
    names = {"dv": dv, "imported": dv.view(theirs), **locals()}
    gc.collect()
    peer.synchronize()

    def work(array=theirs):
        array += 1
        with pytest.raises(dv.DeviceError, match="capture"):
            exec(call, names)
        array += 1

    replay = peer.capture(work)
    replay()
    assert_same(names["imported"].get(), values + 3)
    assert_same(ours, -values)
