"""The same bytes as two arrays, of which only one was shared. Runs on a GPU too."""

import pickle

import numpy as np
import pytest

import devferry as dv
from raw_cuda import LEGACY_STREAM
from raw_library import (
    GPU,
    SIZE,
    InterfaceOnly,
    StandInStream,
    Tensor,
    TensorWithInterface,
    borrow,
    filled,
    write_late,
)
from support import assert_same, stall

ALIASES = {
    "numpy, pinned": ("host", np.asarray),
    "numpy, managed": ("shared", np.asarray),
    "a view of numpy": ("host", lambda array: dv.view(np.asarray(array))),
    "capsule": ("device", lambda array: dv.from_dlpack(array.__dlpack__(stream=-1))),
    "pointer": (
        "device",
        lambda array: dv.view(dv.Buffer.from_pointer(array.buffer.ptr, SIZE, device=GPU)),
    ),
}


def into(out, source, queue=None):
    dv.copy(out, source, queue=queue)
    return out


def through_a_file(alias, folder):
    dv.save(folder / "a", {"a": alias})
    return dv.load(folder / "a", device="cpu")["a"]


READS = {
    "to the host": lambda alias, _: into(filled(0), alias),
    "to the GPU": lambda alias, _: dv.to_device(alias, device=GPU),
    "a part": lambda alias, _: np.repeat(dv.view(alias)[5:7].get(), SIZE // 2),
    "queued": lambda alias, _: dv.to_device(alias, queue=dv.Queue(GPU)),
    "bytes": lambda alias, _: np.frombuffer(dv.view(alias).buffer.tobytes(), "u1"),
    "pickle": lambda alias, _: pickle.loads(pickle.dumps(dv.view(alias))),
    "file": through_a_file,
}


@pytest.fixture(params=ALIASES)
def pair(request):
    kind, make_alias = ALIASES[request.param]
    array = dv.to_device(filled(0), device=GPU, kind=kind)
    return array, make_alias(array)


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("keeps_it", [True, False])
def test_an_alias_sees_a_consumers_write(cuda, pair, keeps_it, read, tmp_path):
    (array, alias), stream = pair, cuda.new_stream()
    capsule, address = borrow(array, stream)
    write_late(cuda, address, 7, stream)
    if not keeps_it:
        del capsule
    assert_same(READS[read](alias, tmp_path), filled(7))


def test_work_on_an_alias_holds_a_consumer_back(cuda, pair):
    (array, alias), stream, queue = pair, cuda.new_stream(), dv.Queue(GPU)
    sevens = dv.to_device(filled(7), device=GPU)
    _capsule, address = borrow(array, stream)
    stall(queue)
    dv.copy(alias, sevens, queue=queue)
    assert_same(cuda.read(address, SIZE, stream), filled(7))


@pytest.mark.parametrize("library", [Tensor, TensorWithInterface])
def test_two_views_share_their_streams(cuda, library):
    theirs, stream = library(cuda, cuda.new_stream()), cuda.new_stream()
    first, second = dv.view(theirs), dv.view(theirs)
    _capsule, address = borrow(first, stream)
    write_late(cuda, address, 7, stream)
    assert_same(second, filled(7))
    write_late(cuda, address, 9, stream)
    assert_same(into(filled(0), theirs), filled(9))


def test_an_array_sees_the_stream_of_its_reimport(cuda):
    class Reexported:
        def __init__(self, array, stream):
            self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": stream}

    array, stream = dv.to_device(filled(0), device=GPU), cuda.new_stream()
    view = dv.view(Reexported(array, stream))
    write_late(cuda, view.buffer.ptr, 7, stream)
    assert_same(array, filled(7))


@pytest.mark.parametrize("library", [InterfaceOnly, TensorWithInterface])
@pytest.mark.parametrize("queued", [False, True])
def test_a_consumers_write_outlasts_the_view_that_it_borrowed(cuda, library, queued):
    theirs, stream = library(cuda, cuda.new_stream()), cuda.new_stream()
    others = dv.zeros((40, SIZE), "u1", device=GPU)
    capsule, address = borrow(dv.view(theirs), stream)
    write_late(cuda, address, 7, stream)
    del capsule
    for row in others:  # Enough loans of other imports for the finished ones to be swept.
        borrow(dv.from_dlpack(row.__dlpack__(stream=-1)), LEGACY_STREAM)
    queue = dv.Queue(GPU) if queued else None
    assert_same(dv.to_device(theirs, device=GPU, queue=queue), filled(7))


def test_an_ended_loan_does_not_hide_an_open_one(cuda):
    array, sevens = (dv.to_device(filled(value), device=GPU) for value in (0, 7))
    stream, queue = cuda.new_stream(), dv.Queue(GPU)
    _capsule, address = borrow(dv.from_dlpack(array[8:16].__dlpack__(stream=-1)), stream)
    borrow(array, stream)
    stall(queue)
    dv.copy(array, sevens, queue=queue)
    assert_same(cuda.read(address, 8, stream), filled(7)[:8])


class Convertible:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def assigned(value):
    out = dv.empty(SIZE, "f4", device="cpu")
    out[...] = value
    return out.get().astype("u1")


READS_BY_NUMPY = {
    "pack": lambda host: np.repeat(dv.pack([host[::2]]).unpack()[0], 2),
    "a cast": lambda host: assigned(memoryview(host)),
    "a list": lambda host: dv.to_device([memoryview(host)], device="cpu")[0],
    "a list of convertibles": lambda host: dv.to_device([Convertible(host)], device="cpu")[0],
}


@pytest.mark.parametrize("read", READS_BY_NUMPY)
def test_a_value_that_numpy_converts_sees_a_consumers_write(cuda, read):
    array, stream = dv.to_device(filled(0), device=GPU, kind="host"), cuda.new_stream()
    host = np.asarray(array)
    _capsule, address = borrow(array, stream)
    write_late(cuda, address, 7, stream)
    assert_same(READS_BY_NUMPY[read](host), filled(7))


def test_an_alias_sees_a_default_streams_write_to_the_raw_address(cuda, pair):
    array, alias = pair
    write_late(cuda, array.buffer.ptr, 7, LEGACY_STREAM)
    assert_same(into(filled(0), alias), filled(7))


def test_an_alias_follows_the_current_stream(cuda, library, pair):
    array, alias = pair
    _capsule, address = borrow(array, LEGACY_STREAM)
    library.current = StandInStream(cuda.new_stream())
    write_late(cuda, address, 7, library.current.handle)
    assert_same(into(filled(0), alias), filled(7))
