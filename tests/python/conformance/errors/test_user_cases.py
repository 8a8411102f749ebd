"""Faults that users have reported in other libraries, each restated as a small input.

Cases that need more set-up are with related tests: a Fortran array in `test_checkpoint_format`, a
killed saver in `test_checkpoint_atomicity`, a notebook's ufunc in `test_kernel_pickling`, and 2 GiB
over MPI in `test_mpi`.
"""

import pickle
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import devferry as dv
from checkpoint_files import flip, split
from support import DlpackOnly, ramp, run, run_python, stall, without_drivers


def test_c_order_upload_into_a_fortran_array(place):
    array = dv.Array((2, 3), "i8", order="F", **place)
    array.set(np.array([[1, 2, 3], [4, 5, 6]]))
    assert array.get().tolist() == array.copy().get().tolist() == [[1, 2, 3], [4, 5, 6]]


def test_padded_rows(place):
    buffer = dv.Buffer.to_device(ramp(8), **place)
    array = dv.Array((2, 3), "i4", buffer=buffer, strides=(16, 4))
    assert array.get().tolist() == [[0, 1, 2], [4, 5, 6]]
    array.set(np.full((2, 3), -1))
    assert buffer.copy_to_host().view("i4").tolist() == [-1, -1, -1, 3, -1, -1, -1, 7]


def test_broadcast_host_array_round_trips(place):
    array = dv.to_device(np.broadcast_to([7, 8, 9], (2, 3)), **place)
    assert array.get().tolist() == [[7, 8, 9], [7, 8, 9]]


def test_strided_view_moves_to_a_second_device(device, other):
    view = dv.to_device(ramp(3, 4), device=device)[::2, 1::2]
    for moved in (view.copy(device=other), dv.to_device(view, device=other)):
        assert (moved.device, moved.get().tolist()) == (other, [[1, 3], [9, 11]])


def test_overlapping_self_assignment(place):
    m = dv.to_device(ramp(2, 4), **place)
    m[:, 1:] = m[:, :-1]
    assert m.get().tolist() == [[0, 0, 1, 2], [4, 4, 5, 6]]


def test_an_empty_slice_advertises_a_null_pointer(place):
    empty = dv.to_device(ramp(5), **place)[2:2]
    assert hasattr(empty, "__cuda_array_interface__") == (empty.device.backend == "cuda")
    if empty.device.backend == "cuda":
        interface = empty.__cuda_array_interface__
        assert (interface["shape"], interface["data"][0]) == ((0,), 0)
        assert dv.view(SimpleNamespace(__cuda_array_interface__=interface)).get().tolist() == []


def test_negative_stride_through_dlpack(place):
    view = dv.to_device(ramp(2, 3, dtype="i2"), **place)[:, ::-1]
    assert np.from_dlpack(view, device="cpu").tolist() == [[2, 1, 0], [5, 4, 3]]


def test_reversed_import_through_dlpack():
    assert dv.from_dlpack(np.arange(4)[::-1]).get().tolist() == [3, 2, 1, 0]


def test_unsupported_dlpack_layout_is_a_catchable_error():
    with pytest.raises(BufferError):
        dv.from_dlpack(DlpackOnly(np.zeros(3, "u1,i4")["f1"]))


def test_bfloat16_through_dlpack():
    host = np.array([1.0, -2.0], ml_dtypes.bfloat16)
    array = dv.from_dlpack(DlpackOnly(dv.view(host)))
    assert (array.dtype, array.buffer.ptr + array.offset) == (host.dtype, host.ctypes.data)
    assert array.view("u2").get().tolist() == [0x3F80, 0xC000]


def test_upload_from_a_temporary_on_a_stalled_queue(place):
    buffer, queue = dv.Buffer(4096, **place), dv.Queue(place["device"])
    stall(queue)
    buffer.copy_from_host(np.full(4096, 0x5A, "u1"), queue=queue)
    blocks = [np.full(4096, 0xFF, "u1") for _ in range(32)]
    queue.synchronize()
    del blocks
    assert buffer.tobytes() == b"\x5a" * 4096


def test_pickle_writes_a_shared_buffer_once(place):
    a = dv.to_device(ramp(1000), **place)
    stored = pickle.dumps((a, a[2:5]))
    a, view = pickle.loads(stored)
    view[0] = 99
    assert 4000 < len(stored) < 4600
    assert a[2].item() == 99


def test_load_without_the_device_under_a_host_override(device, tmp_path):
    printed = run_python(
        """
        import warnings
        warnings.simplefilter("error")
        with dv.using(device="cpu"):
            (array,) = pickle.load(sys.stdin.buffer)["k"]
        print(array.device, array.get().tolist())
        """,
        stdin=pickle.dumps({"k": [dv.to_device([1, 2, 3], device=device)]}),
        env=without_drivers(tmp_path),
    )
    assert printed == "cpu [1, 2, 3]"


@pytest.mark.slow
def test_more_than_two_gibibytes(device):
    size, frames = 2**31 + 8, []
    host = np.zeros(size, "u1")  # Pages that are never written take no memory.
    host[0], host[-1] = 1, 2
    array = dv.to_device(host, device=device)
    header = pickle.dumps(array, 5, buffer_callback=frames.append)
    del array
    loaded = pickle.loads(header, buffers=frames)
    assert loaded.nbytes == frames[0].raw().nbytes == size
    assert loaded[-2:].get().tolist() == [0, 2]
    assert loaded[:: size - 1].get().tolist() == [1, 2]


def test_process_pools_do_not_hang(device, tmp_path):
    script = tmp_path / "pools.py"
    script.write_text(
        """
import multiprocessing, sys
import devferry as dv

def read(array):
    try:
        print(array.get().tolist(), flush=True)
    except dv.DeviceError as error:
        print("use spawn" if "spawn" in str(error) else error, flush=True)

if __name__ == "__main__":
    array = dv.to_device([1, 2, 3], device=sys.argv[1])
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=read, args=[array], daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
"""
    )
    forked, spawned = run(sys.executable, script, device).splitlines()
    assert forked == ("[1, 2, 3]" if device.backend == "cpu" else "use spawn")
    assert spawned == "[1, 2, 3]"


def test_saving_a_small_slice_leaves_its_parent_behind(place, tmp_path):
    part = dv.to_device(ramp(10**6, dtype="f4"), **place)[:10]
    packed = dv.pack(part)
    assert packed.nbytes == 40
    assert len(pickle.dumps(packed)) < 400
    dv.save(tmp_path / "part", {"a": part})
    assert (tmp_path / "part").stat().st_size < 500
    assert split(tmp_path / "part")[1] == ramp(10, dtype="f4").tobytes()


def test_adjacent_views_spill_together(place):
    """The C++ tests count the transfers."""
    host = ramp(100, 4)
    packed = dv.pack(list(dv.to_device(host, **place)))
    assert packed.nbytes == 1600
    assert [row.get().tolist() for row in packed.unpack()] == host.tolist()


def test_damaged_weights_do_not_load(device, tmp_path):
    dv.save(tmp_path / "model", {"weights": dv.to_device(ramp(16), device=device)})
    flip(tmp_path / "model", -20)
    with pytest.raises(dv.FormatError, match="'weights' is damaged"):
        dv.load(tmp_path / "model")
