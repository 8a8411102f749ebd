"""Devices, and where the placement keywords put new memory."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import devferry as dv
from support import assert_placed, assert_same, elsewhere, ramp, run_python, stall

MAKERS = {
    "Buffer": lambda **where: dv.Buffer(8, **where),
    "Buffer.to_device": lambda **where: dv.Buffer.to_device(b"12345678", **where),
    "Array": lambda **where: dv.Array((2,), "i4", **where),
    "empty": lambda **where: dv.empty(2, "i4", **where),
    "zeros": lambda **where: dv.zeros(2, "i4", **where),
    "to_device": lambda **where: dv.to_device([1, 2], **where),
}
each_maker = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def test_device_describes_itself(device):
    assert device in dv.devices()
    assert str(device).split(":")[0] == device.backend
    assert str(device) in repr(device)
    assert isinstance(device.name, str)
    assert device.name
    assert "device" in device.kinds
    assert set(device.kinds) <= {"device", "shared", "host"}


def test_devices_compare_and_hash_by_spec(device, other):
    again = dv.Device(str(other))
    assert (device == again) is (str(device) == str(other))
    assert (device != again) is (str(device) != str(other))
    assert hash(again) == hash(other)
    assert device != object()


def test_bare_back_end_name_means_its_first_device(device):
    first = "cpu" if device.backend == "cpu" else f"{device.backend}:0"
    assert str(dv.Device(device.backend)) == first


def test_cpu_comes_first_and_has_every_kind():
    assert str(dv.devices()[0]) == "cpu"
    assert set(dv.Device("cpu").kinds) == {"device", "shared", "host"}


def test_missing_device_says_why_and_lists_those_present(device):
    with pytest.raises(dv.DeviceError, match=f"{device.backend}:99") as caught:
        dv.Device(f"{device.backend}:99")
    assert all(str(present) in str(caught.value) for present in dv.devices())


@each_maker
def test_keywords_place(make, place):
    assert_placed(make(**place), **place)
    assert_placed(make(device=str(place["device"]), kind=place["kind"]), **place)
    assert_placed(make(allocator=dv.Pool(**place)), **place)
    with dv.using(**place):
        assert_placed(make(), **place)
    dv.set_default(**place)
    assert_placed(make(), **place)


@each_maker
def test_queue_implies_its_device(make, device, queue):
    assert_placed(make(queue=queue), device, "device")
    assert_placed(make(queue=queue, device=device), device, "device")


def test_only_listed_kinds_are_given(device):
    for kind in {"shared", "host", "pinned", "Device", ""} - set(device.kinds):
        with pytest.raises(ValueError, match="kind"):
            dv.Buffer(8, device=device, kind=kind)


def test_argument_beats_using_beats_default(device):
    away = elsewhere(device)
    dv.set_default(device=device)
    with dv.using(device=away):
        assert dv.Buffer(1).device == away
        assert dv.Buffer(1, device=device).device == device
    assert dv.Buffer(1).device == device


def test_queue_and_pool_follow_the_default(device):
    with dv.using(device=device):
        assert dv.Queue().device == device
        assert dv.Pool()(8).device == device


def test_set_default_with_no_keywords_forgets_it():
    original = dv.Buffer(1).device
    dv.set_default(device="delayed:1")
    dv.set_default()
    assert dv.Buffer(1).device == original


def test_environment_is_below_set_default(device):
    printed = run_python(
        """
        print(dv.Buffer(1).device)
        dv.set_default(device="delayed:1")
        print(dv.Buffer(1).device)
        """,
        env={"DEVFERRY_DEVICE": str(device)},
    )
    assert printed.split() == [str(device), "delayed:1"]


def test_nested_using_merges_by_keyword(place):
    with dv.using(device=place["device"]), dv.using(kind=place["kind"]):
        assert_placed(dv.Buffer(1), **place)
    with dv.using(device="cpu", kind=place["kind"]):
        with dv.using(device=place["device"]):
            assert_placed(dv.Buffer(1), **place)
        assert_placed(dv.Buffer(1), dv.Device("cpu"), place["kind"])


def test_using_ends_on_an_exception(device):
    dv.set_default(device=device)
    with pytest.raises(KeyError), dv.using(device=elsewhere(device)):
        raise KeyError
    assert dv.Buffer(1).device == device


def test_using_is_per_thread_and_the_default_is_not(device):
    dv.set_default(device=device)
    entered, checked = threading.Event(), threading.Event()

    def visit():
        first = dv.Buffer(1).device
        with dv.using(device=elsewhere(device)):
            entered.set()
            checked.wait(60)
            return first, dv.Buffer(1).device

    with ThreadPoolExecutor(1) as threads:
        seen = threads.submit(visit)
        entered.wait(60)
        meanwhile = dv.Buffer(1).device
        checked.set()
    assert meanwhile == device
    assert seen.result() == (device, elsewhere(device))


def test_using_is_per_task(device):
    async def visit(where):
        with dv.using(device=where):
            await asyncio.sleep(0)
            return dv.Buffer(1).device

    async def both():
        return await asyncio.gather(visit(device), visit(elsewhere(device)))

    assert asyncio.run(both()) == [device, elsewhere(device)]


def test_lower_queues_and_allocators_for_other_devices_are_ignored(device):
    away = elsewhere(device)
    pool, hidden = dv.Pool(away), dv.Pool(away)
    dv.set_default(allocator=lambda nbytes: hidden(nbytes))
    with dv.using(queue=dv.Queue(away), allocator=pool):
        assert dv.zeros(4, "i4", device=device).device == device
        with dv.using(device=device):
            assert dv.zeros(4, "i4").device == device
    assert pool.active_bytes + pool.held_bytes == 0


def test_lower_allocator_for_the_same_device_is_used(device):
    pool = dv.Pool(device)
    with dv.using(allocator=pool):
        buffer = dv.Buffer(100, device=device)
    assert pool.active_bytes >= buffer.nbytes


@pytest.mark.parametrize("keyword", ["queue", "allocator"])
def test_conflict_within_one_level_raises(device, keyword):
    away = elsewhere(device)
    clash = {"device": device, keyword: dv.Queue(away) if keyword == "queue" else dv.Pool(away)}
    with pytest.raises(ValueError, match=str(away)):
        dv.Buffer(1, **clash)
    with pytest.raises(ValueError, match=str(away)), dv.using(**clash):
        pass
    with pytest.raises(ValueError, match=str(away)):
        dv.set_default(**clash)


def test_copy_stays_with_its_source(place):
    array = dv.to_device(ramp(4), **place)
    away = elsewhere(place["device"])
    with dv.using(device=away):
        assert_placed(array.copy(), **place)
        assert_placed(array.buffer.copy(), **place)
    assert array.copy(device=away).device == away
    assert array.buffer.copy(device=away).device == away
    assert_placed(array.copy(kind="device"), place["device"], "device")


def test_using_a_queue_places_and_still_blocks(device, queue):
    host = ramp(100)
    stall(queue)
    with dv.using(queue=queue):
        array = dv.to_device(host)
        host.fill(-1)  # An upload that was still pending would read this.
        assert_same(array.get(), ramp(100))
    assert array.device == device


def test_allocator_result_decides_device_and_kind(place):
    asked = []

    def allocator(nbytes):
        asked.append(nbytes)
        return dv.Buffer(nbytes + 64, **place)

    array = dv.to_device(ramp(5), allocator=allocator)
    assert asked == [20]
    assert array.buffer.nbytes == 20
    assert_placed(array, **place)
    assert_same(array, ramp(5))


@pytest.mark.parametrize("allocator", [bytearray, lambda nbytes: np.empty(nbytes, "u1")])
def test_allocator_may_return_anything_that_view_accepts(allocator):
    memory = allocator(20)
    array = dv.to_device(ramp(5), allocator=lambda _: memory)
    assert bytes(memory) == ramp(5).tobytes()
    assert str(array.device) == "cpu"
    assert_same(array, ramp(5))


def test_ambient_allocator_may_allocate_through_devferry(device):
    asked = []

    def allocator(nbytes):
        asked.append(nbytes)
        return dv.Buffer(nbytes, alignment=4096, device=device)

    with dv.using(allocator=allocator):
        assert dv.zeros(4, "i4").device == device
    dv.set_default(allocator=allocator)
    assert dv.zeros(4, "i4").device == device
    assert asked == [16, 16]


def test_zeros_clears_what_an_allocator_returns(place):
    dirty = dv.Buffer.to_device(b"\xff" * 40, **place)
    assert_same(dv.zeros(10, "i4", allocator=lambda _: dirty), np.zeros(10, "i4"))
    assert dirty.tobytes() == bytes(40)
