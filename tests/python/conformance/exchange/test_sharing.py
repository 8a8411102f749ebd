"""`share` and shareable pools on every device, with a real second process."""

import pickle

import numpy as np
import pytest

import devferry as dv
from other_process import MIB, OtherProcess, eventually
from support import DTYPES, VIEWS, assert_placed, assert_same, is_discrete, noise, ramp, stall


def can_share(device, kind="device"):
    if device.backend == "cuda":
        return kind == "device"
    return device.backend != "delayed" and not is_discrete(device)


@pytest.fixture
def pool(device):
    if not can_share(device):
        pytest.skip(f"{device} has no shareable memory, which another test checks")
    return dv.Pool(device, shareable=True)


@pytest.fixture(scope="module")
def _one_process():
    with OtherProcess() as process:
        yield process


@pytest.fixture
def there(_one_process):
    yield _one_process
    _one_process("handle = a = b = views = None")


@dv.jit
def add_into(out, values):
    i = dv.lang.grid(1)
    if i < out.shape[0]:
        out[i] += values[i]


def test_memory_arrives_in_its_place_or_the_error_names_pack(place, there):
    device, kind = place["device"], place["kind"]
    array = dv.to_device(ramp(6), **place)
    if can_share(device, kind):
        assert dv.Pool(device, kind=kind, shareable=True)(8).kind == kind
    else:
        with pytest.raises(dv.DeviceError, match=f"'{kind}' memory of {device} .* pack"):
            dv.Pool(device, kind=kind, shareable=True)
        if kind != "host":
            with pytest.raises(dv.DeviceError, match="pack"):
                dv.share([ramp(3), array])
            return
        device = dv.Device("cpu")  # Pinning does not cross processes.
    handle = dv.share(array)
    assert_placed(handle.open(), device, kind)
    seen = there("a = handle.open(); a[1] = -1; str(a.device), a.kind", handle=handle)
    assert seen == (str(device), kind)
    assert handle.open().get().tolist() == [0, -1, 2, 3, 4, 5]
    assert_same(array, ramp(6))


def test_a_write_on_either_side_is_seen_on_the_other(pool, there):
    array = dv.to_device(ramp(1000), allocator=pool)
    there("a = handle.open()", handle=dv.share(array))
    array[::2] = 7
    expected = ramp(1000)
    expected[::2] = 7
    assert_same(there("a.get()"), expected)
    there("add_into[4, 256](a, a.copy())", add_into=add_into)
    assert_same(array, expected * 2)


@pytest.mark.parametrize("in_place", [True, False])
def test_views_alias(pool, device, there, in_place):
    expected = ramp(4, 5, 6)
    whole = dv.to_device(expected, device=device, allocator=pool if in_place else None)
    handle = dv.share({name: view(whole) for name, view in VIEWS.items()})
    there("views = handle.open(); views['permuted'][...] = views['permuted'][::-1]", handle=handle)
    VIEWS["permuted"](expected)[...] = VIEWS["permuted"](expected)[::-1]
    for name, array in handle.open().items():
        assert_same(array, VIEWS[name](expected))
    assert_same(whole, expected if in_place else ramp(4, 5, 6))


def test_every_type_arrives(pool, device, there):
    expected = [noise((3, 5), dtype) for dtype in DTYPES]
    handle = dv.share([dv.to_device(values, device=device).T for values in expected])
    arrived = there("[a.get() for a in handle.open()]", handle=handle)
    for actual, values in zip(arrived, expected, strict=True):
        assert_same(actual, values.T)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_buffer_is_again_that_of_its_views(pool, device, in_place):
    array = dv.to_device(ramp(8), device=device, allocator=pool if in_place else None)
    buffer, tail = dv.share((array.buffer, array[4:])).open()
    assert tail.buffer is buffer
    assert buffer.tobytes() == ramp(8).tobytes()


def test_a_readonly_opening_sees_writes_and_refuses_its_own(pool, there):
    array = dv.to_device(ramp(300), allocator=pool)
    there("a = handle.open(readonly=True)", handle=dv.share(array))
    array[0] = 9
    assert there("b = a.copy(); add_into[2, 256](b, a); b[0].item()", add_into=add_into) == 18
    for write in ("a[0] = 1", "a.fill(0)", "add_into[2, 256](a, b)", "dv.share(a).open()[0] = 1"):
        with pytest.raises(ValueError, match="read-only"):
            there(write)
    assert array.get()[:2].tolist() == [9, 1]


@pytest.fixture(params=["writable", "read-only", "read-only first"])
def openings(request, pool):
    """A writable opening of some memory, and a second one."""
    with OtherProcess() as owner:
        handle = owner(
            "dv.share(dv.to_device(values, device=device))",
            values=ramp(256, 256),
            device=pool(1).device,
        )
    second = handle.open(readonly=True) if request.param == "read-only first" else None
    first = handle.open()
    if second is None:
        second = pickle.loads(pickle.dumps(handle)).open(readonly=request.param == "read-only")
    return first, second


def test_two_openings_are_the_same_memory(openings):
    first, second = openings
    expected = ramp(256, 256)
    for view in (np.transpose, lambda a: a[::-1]):
        dv.copy(first, view(second))
        expected = view(expected).copy()
        assert_same(first, expected)

    dv.plan([(first[1:], second[:-1]), (first[0], second[9])]).run()
    expected[1:] = expected[:-1]
    expected[0] = expected[9]
    assert_same(second, expected)

    packed = dv.pack([first, second[3:]])
    assert packed.nbytes == expected.nbytes
    for a, b in (packed.unpack(), dv.share([first, second[3:]]).open()):
        a[3] = -5
        assert b[0, 0].item() == -5

    queue = dv.Queue(first.device)
    for value in (1, 2):
        source = dv.to_device(np.full((256, 256), value, "i4"), device=first.device)
        stall(queue)
        dv.copy(first, source, queue=queue)
        assert (second.get() == value).all()


@pytest.mark.parametrize("in_place", [True, False])
def test_share_waits_for_pending_work(pool, queue, there, in_place):
    array = dv.zeros(1000, "i4", device=queue.device, allocator=pool if in_place else None)
    for value in (1, 2):
        source = dv.to_device(np.full(1000, value, "i4"), device=queue.device)
        stall(queue)
        dv.copy(array, source, queue=queue)
        assert there("handle.open().get().min()", handle=dv.share(array)) == value


def test_a_block_is_reused_only_when_every_process_has_let_go(pool, there):
    there("a = handle.open(); del handle", handle=dv.share(dv.zeros(MIB, "u1", allocator=pool)))
    for _ in range(3):
        dv.empty(MIB, "u1", allocator=pool).fill(255)
    assert eventually(lambda: (pool.active_bytes, pool.held_bytes) == (MIB, MIB))
    assert there("a.get().max()") == 0
    there("a = None")
    assert eventually(lambda: (pool.active_bytes, pool.held_bytes) == (0, 2 * MIB))
    both = [pool(MIB), pool(MIB)]
    assert (pool.active_bytes, pool.held_bytes) == (2 * MIB, 0)
    del both
    pool.trim()
    assert eventually(lambda: pool.active_bytes == 0)
    pool.trim()
    assert pool.held_bytes == 0


def test_a_limit_counts_the_blocks_that_others_hold(pool, device, there):
    limited = dv.Pool(device, shareable=True, limit=1000)
    there("a = handle.open(); del handle", handle=dv.share(limited(1000)))
    with pytest.raises(dv.OutOfMemoryError, match="limit of 1000"):
        limited(1)
    there("a = None")
    assert eventually(lambda: limited.active_bytes == 0)
    assert limited(900).nbytes == 900


def test_memory_outlives_its_killed_owner_and_can_be_passed_on(pool, device, there):
    with OtherProcess() as owner:
        handle = owner(
            "pool = dv.Pool(device, shareable=True); dv.share(dv.to_device(a, allocator=pool))",
            a=ramp(MIB),
            device=device,
        )
    array = handle.open()
    del handle
    assert_same(array, ramp(MIB))
    there("handle.open()[5] = -1", handle=dv.share(array))
    assert array[5].item() == -1
