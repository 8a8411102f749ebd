"""What is particular to CuPy on a real GPU. test_cuda_programs.py has most of the ordering."""

import gc

import pytest

import devferry as dv
from cuda_peers import GPU, cupy_with, fresh_values, warmed_up
from support import VIEWS, DlpackOnly, assert_placed, assert_same, ramp


@pytest.fixture(params=["default_pool", "async_pool"])
def peer(request):
    with cupy_with(request.param) as peer:
        yield peer
        peer.synchronize()


@pytest.fixture
def cupy(peer):
    return peer.cupy


class InterfaceOnly:
    def __init__(self, array):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__


@pytest.mark.parametrize("wrap", [None, DlpackOnly, InterfaceOnly])
@pytest.mark.parametrize("name", VIEWS)
def test_views_import(cupy, name, wrap):
    """Through DLPack, CuPy gives a negative stride as a huge positive one."""
    theirs, expected = cupy.asarray(ramp(4, 5, 6)), ramp(4, 5, 6)
    part = VIEWS[name](theirs)
    ours = dv.view(wrap(part) if wrap else part)
    assert_same(ours, VIEWS[name](expected))
    ours.fill(-1)
    VIEWS[name](expected)[...] = -1
    assert_same(theirs.get(), expected)


@pytest.mark.parametrize("protocol", ["asarray", "from_dlpack"])
@pytest.mark.parametrize("name", VIEWS)
def test_views_export(cupy, name, protocol):
    ours = VIEWS[name](dv.to_device(ramp(4, 5, 6), device=GPU))
    assert_same(getattr(cupy, protocol)(ours).get(), VIEWS[name](ramp(4, 5, 6)))


@pytest.mark.parametrize("options", [{}, {"ptds": True}], ids=["blocking", "per_thread"])
@pytest.mark.parametrize("kind", ["device", "shared"])
@warmed_up
def test_streams_that_are_tied_to_the_default_one_are_awaited(peer, kind, options):
    values = fresh_values()
    ours = dv.to_device(values, device=GPU, kind=kind)
    with peer.cupy.cuda.Stream(**options):
        theirs = peer.from_dlpack(ours)
        peer.hold()
        theirs += 1
        peer.assert_held()
        assert_same(ours.get(), values + 1)


@pytest.mark.parametrize("owner", ["ours", "theirs"])
@warmed_up
def test_a_stream_may_be_dropped_after_the_exchange(peer, owner):
    """CuPy destroys a stream with its last reference, and a dead handle would crash the driver."""
    values, queue = fresh_values(), dv.Queue(GPU)
    with peer.new_stream():
        if owner == "ours":
            theirs = peer.from_dlpack(ours := dv.to_device(values, device=GPU))
        else:
            ours = dv.view(theirs := peer.upload(values))
        peer.hold()
        theirs += 1
    gc.collect()
    assert_same(ours.get(), values + 1)
    ours.set(7, queue=queue)
    assert (peer.download(theirs) == 7).all()


def test_their_allocators_place_our_arrays(cupy):
    def managed(nbytes):
        return cupy.ndarray(nbytes, "u1", cupy.cuda.malloc_managed(nbytes))

    for allocator, kind in [
        (lambda nbytes: cupy.empty(nbytes, "u1"), "device"),
        (managed, "shared"),
    ]:
        ours = dv.to_device(ramp(5, 7), allocator=allocator)
        assert_placed(ours, dv.Device(GPU), kind)
        assert_same(ours.T, ramp(5, 7).T)


@warmed_up
def test_a_block_from_their_allocator_waits_for_its_last_user(peer):
    """Their pools hand out a freed block at once, because its next use is on the same stream."""
    values, news = fresh_values(), fresh_values()
    with peer.new_stream():
        theirs = peer.upload(values)
        peer.hold()
        result = theirs + 1
        del theirs
        ours = dv.to_device(news, allocator=lambda nbytes: peer.cupy.empty(nbytes, "u1"))
        assert_same(peer.download(result), values + 1)
        assert_same(ours, news)
