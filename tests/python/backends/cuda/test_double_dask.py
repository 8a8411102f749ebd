"""Dask with GPUs: `cuda` serializers keep frames on the GPU, and the plugin assigns GPUs."""

import pytest
from distributed.protocol import deserialize, serialize

import devferry as dv
from devferry.interop.dask import DevicePlugin
from processes import local_cluster
from support import VIEWS, assert_placed, assert_same, ramp, stall

HOST_TRAFFIC = [
    f"bytes_{route}"
    for host in ("pinned", "pageable")
    for route in (f"{host}_to_device", f"device_to_{host}")
]


class Received:
    """Another library's device memory, as a transport allocates it."""

    def __init__(self, frame):
        self.memory = frame.copy(device="cuda:0", kind="device")
        self.__cuda_array_interface__ = self.memory.__cuda_array_interface__


@pytest.mark.parametrize("kind", ["device", "shared"])
@pytest.mark.parametrize("select", VIEWS.values(), ids=VIEWS)
def test_frames_never_touch_the_host(cuda, kind, select):
    host = ramp(4, 5, 6)
    view = select(dv.to_device(host, device="cuda:0", kind=kind))
    before = list(map(cuda.count, HOST_TRAFFIC))
    header, (frame,) = serialize(view, serializers=("cuda", "dask"), on_error="raise")
    interface = frame.__cuda_array_interface__
    assert header["serializer"] == "cuda"
    assert (interface["shape"], interface["typestr"]) == ((view.nbytes,), "|u1")
    arrived = deserialize(header, [Received(frame)])
    assert list(map(cuda.count, HOST_TRAFFIC)) == before
    assert_same(arrived, select(host))
    assert_placed(arrived, dv.Device("cuda:0"), kind)


def test_a_dense_array_is_its_own_frame_and_is_ready_when_exported(cuda):
    array, queue = dv.zeros((4, 6), "i4", device="cuda:0"), dv.Queue("cuda:0")
    stall(queue)
    array.set(ramp(4, 6), queue=queue)
    (frame,) = serialize(array[1:].T, serializers=("cuda",), on_error="raise")[1]
    assert frame.__cuda_array_interface__["data"][0] == array.buffer.ptr + 24
    assert cuda.read(array.buffer.ptr + 24, 72).tobytes() == ramp(4, 6)[1:].tobytes()


def test_frames_that_came_through_the_host_load_too():
    array = dv.to_device(ramp(8), device="cuda:1")
    header, frames = serialize(array[::2], serializers=("cuda",), on_error="raise")
    arrived = deserialize(header, [frame.tobytes() for frame in frames])
    assert_same(arrived, ramp(8)[::2])
    assert arrived.device == array.device


def test_pinned_memory_is_left_to_the_next_family():
    array = dv.zeros(4, "i4", device="cuda:0", kind="host")
    assert serialize(array, serializers=("cuda", "dask"))[0]["serializer"] == "dask"


def test_workers_take_the_gpus_in_turn(tmp_path):
    with local_cluster(tmp_path, workers=3) as client:
        client.register_plugin(DevicePlugin())
        future = client.scatter(dv.to_device(ramp(6), device="cpu")[::2], broadcast=True)

        def find(dask_worker, key=future.key):
            return str(dask_worker.data[key].device), dask_worker.data[key].get().tolist()

        assert sorted(client.run(find).values()) == [(f"cuda:{n}", [0, 2, 4]) for n in (0, 0, 1)]
