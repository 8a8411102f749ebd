"""The same bytes as two arrays, of which only one was shared. Runs on a GPU too."""

import pickle

import numpy as np
import pytest

import devferry as dv
from raw_library import GPU, SIZE, Tensor, TensorWithInterface, borrow, filled, write_late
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
