"""`save`, `load` and `open` on each target."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import devferry as dv
from aliased_views import assert_same_sharing, layout_sets
from checkpoint_files import evict, flip, split
from kernel_samples import check_travellers, travellers
from support import (
    DTYPES,
    VIEWS,
    assert_placed,
    assert_same,
    elsewhere,
    noise,
    ramp,
    run_python,
    stall,
    without_drivers,
)

BLOCK = 1 << 16


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def round_trip(path, tree, **options):
    dv.save(path, tree, durable=False)
    return dv.load(path, **options)


def test_views_are_stored_compactly_and_placed_as_they_were(path, place):
    host = ramp(4, 5, 6)
    tree = {name: view(dv.to_device(host, **place)) for name, view in VIEWS.items()}
    loaded = round_trip(path, tree)
    assert len(split(path)[1]) == sum(array.nbytes for array in tree.values())
    for name, view in VIEWS.items():
        assert_same(loaded[name], view(host))
        assert_placed(loaded[name], **place)


def test_every_dtype(path, device):
    hosts = [noise((3, 4), dtype) for dtype in DTYPES]
    loaded = round_trip(path, [dv.to_device(host, device=device)[::-1] for host in hosts])
    with dv.open(path) as file:
        for index, host in enumerate(hosts):
            assert_same(loaded[index], host[::-1])
            assert_same(file[str(index)][1:, ::2].read(), host[::-1][1:, ::2])


@settings(suppress_health_check=list(HealthCheck))
@given(layouts=layout_sets())
def test_any_views_share_what_they_shared(layouts, path, device):
    buffer = dv.Buffer.to_device(noise(max(layout.end for layout in layouts)), device=device)
    views = [layout.on_device(buffer) for layout in layouts]
    assert_same_sharing(round_trip(path, views), views)
    with dv.open(path) as file:
        for entry, view in zip(file.values(), views, strict=True):
            assert_same(entry.read(), view.get())
    for loaded in (dv.load(path, framework="numpy"), dv.load(path, like=views)):
        for array, view in zip(loaded, views, strict=True):
            assert_same(array, view.get())
    assert_same(dv.load(path, select="0")[0], views[0].get())


@pytest.mark.parametrize("is_cold", [False, True], ids=["cached", "cold"])
def test_load_into_fills_any_layout_and_converts(is_cold, path, place):
    host = {
        "w": ramp(1500, 1501, dtype="f4"),
        "b": ramp(7, dtype="f4"),
        "n": ramp(2, 3, dtype="i2"),
    }
    dv.save(path, host | {"tied": host["w"]})
    if is_cold:
        evict(path)
    padded = dv.zeros((7, 2), "f4", **place)
    target = {"w": dv.zeros((1501, 1500), "f8", **place).T, "b": padded[::-1, 1]}
    target |= {"n": dv.zeros((2, 3), "i2", **place), "tied": target["w"]}
    assert dv.load_into(path, target, casting="safe")["w"] is target["w"]
    for name, array in host.items():
        assert_same(target[name], array.astype(target[name].dtype))
    assert not padded[:, 0].get().any()


def test_load_into_comes_after_pending_work(path, queue):
    dv.save(path, ramp(1000))
    array = dv.zeros(1000, "i4", device=queue.device)
    stall(queue)
    dv.copy(array, -ramp(1000), queue=queue)
    dv.load_into(path, array)
    queue.synchronize()
    assert_same(array, ramp(1000))


def test_like_and_dtype_keep_the_placement(path, place):
    weights = ramp(4, 5, dtype="f4")
    template = dv.zeros((5, 4), "f8", **place).T
    dv.save(path, dv.to_device(weights, **place), durable=False)
    like, converted = dv.load(path, like=template), dv.load(path, dtype="f2")
    assert (like.strides, template.get().any()) == (template.strides, False)
    for array, dtype in [(like, "f8"), (converted, "f2")]:
        assert_placed(array, **place)
        assert_same(array, weights.astype(dtype))


def test_arrays_of_many_chunks_among_small_ones(path, device):
    host = noise((3, 701, 1003), "f4")
    big, twin = dv.to_device(host, device=device), dv.to_device(host, device=device)
    small = [noise(size, "u1", size) for size in (1, BLOCK - 1, BLOCK, BLOCK + 1, 9 * BLOCK)]
    tree = [big, *(dv.to_device(one, device=device) for one in small), twin[::-1, 1:].T]
    for loaded, expected in zip(
        round_trip(path, tree), [host, *small, host[::-1, 1:].T], strict=True
    ):
        assert_same(loaded, expected)


def test_saving_waits_for_pending_writes(path, queue):
    array = dv.zeros(1000, "i4", device=queue.device)
    stall(queue)
    array.set(ramp(1000), queue=queue)
    assert_same(round_trip(path, array), ramp(1000))


def test_placement(path, device):
    target = elsewhere(device)
    assert round_trip(path, dv.to_device(ramp(5), device=device), device=target).device == target
    with dv.using(device=target), dv.open(path) as file:
        assert dv.load(path).device == file[""].read().device == target
        assert dv.load(path, device=device).device == file[""].read(device=device).device == device
    pool, queue = dv.Pool(device), dv.Queue(target)
    kept = dv.load(path, allocator=pool)
    assert pool.active_bytes >= kept.nbytes
    assert_same(dv.load(path, queue=queue), ramp(5))


def test_a_missing_device_warns_once_and_is_remembered(path, tmp_path):
    dv.save(path, [dv.to_device([n], device="delayed:0") for n in range(3)])
    code = """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tree = dv.load(sys.argv[1])
        print([(warning.category.__name__, warning.filename) for warning in caught])
        dv.save(sys.argv[1], tree)
    """
    printed = run_python(code, path, env=without_drivers(tmp_path))
    assert printed == "[('PlacementWarning', '<string>')]"
    assert [(str(a.device), a.item()) for a in dv.load(path)] == [
        ("delayed:0", n) for n in range(3)
    ]


def test_kernels_need_trust(path):
    dv.save(path, {"weights": ramp(3), "code": travellers()})
    with pytest.raises(dv.FormatError, match=r"'code\.declared'.*trust_code=True"):
        dv.load(path)
    with pytest.raises(TypeError, match="trust_code"):
        dv.load(path, trust_code="no")
    with dv.open(path) as file:
        assert list(file) == ["weights"]
    check_travellers(dv.load(path, trust_code=True)["code"], "cpu")


@pytest.mark.parametrize(
    "key",
    [
        np.s_[...],
        np.s_[2],
        np.s_[1, 2, 3],
        np.s_[:, 100:400],
        np.s_[::-2, ::97, None, 5::-1],
        np.s_[..., -1],
        np.s_[:, 5:5],
    ],
    ids=str,
)
def test_slices(key, path, device):
    host = noise((5, 600, 451), "f4")
    dv.save(path, {"a": {"b": host}}, durable=False)
    expected = np.asarray(host[key])
    with dv.open(path) as file:
        entry = file["a.b"][key]
        assert (entry.shape, entry.dtype) == (expected.shape, expected.dtype)
        assert_same(entry.read(device=device), expected)
        around = dv.zeros((*expected.shape[::-1], 2), "f4", device=device)
        target = around[..., 1].T
        assert entry.read_into(target) is target
    assert_same(target, expected)
    assert not around.get()[..., 0].any()


def test_a_slice_reads_and_verifies_only_its_blocks(path, device):
    host = noise((8, 4 * BLOCK))
    dv.save(path, {"w": host})
    flip(path, -6 * BLOCK)  # In row 6, at column 2 * BLOCK.
    with dv.open(path) as file:
        for key in (np.s_[:6], np.s_[7], np.s_[:, : 2 * BLOCK], np.s_[1::2], np.s_[:, 3 * BLOCK]):
            assert_same(file["w"][key].read(device=device), host[key])
        target = dv.zeros(1, "u1", device=device)
        with pytest.raises(dv.FormatError, match="'w' is damaged"):
            file["w"][6, 3 * BLOCK - 1, None].read_into(target)
        assert target.item() == 0


def test_threads_share_an_open_file(path, device):
    host = noise((4, 5 * BLOCK))
    dv.save(path, {"w": host}, durable=False)
    target = dv.zeros(host.shape, "u1", device=device)
    with dv.open(path) as file, ThreadPoolExecutor(4) as threads:
        reads = [threads.submit(file["w"][row].read_into, target[row]) for row in range(4)]
    assert [read.exception() for read in reads] == [None] * 4
    assert_same(target, host)


def test_host_memory_does_not_grow_with_the_array(device, path):
    assert_bounded_memory(device, path, 192 << 20, 64 << 20)


@pytest.mark.slow
def test_four_gibibytes_take_at_most_128_mib_more(device, path):
    assert_bounded_memory(device, path, 4 << 30, 128 << 20)


def assert_bounded_memory(device, path, nbytes, allowed):
    """Device memory may count towards the process's RSS, so the baseline includes the array."""
    code = """
        def status(field):
            with open("/proc/self/status") as lines:
                return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

        path, device, nbytes = sys.argv[1], sys.argv[2], int(sys.argv[3])
        dv.save(path, dv.zeros(4096, "u1", device=device))  # Loads the driver's code.
        array = dv.empty(nbytes, "u1", device=device)
        array.buffer.fill(7)
        array[-1] = 9
        before = status("VmRSS")
        dv.save(path, array, durable=False)
        del array
        array = dv.load(path)
        assert array[nbytes - 2 :].get().tolist() == [7, 9]
        print(status("VmHWM") - before)
    """
    try:
        assert int(run_python(code, path, device, nbytes)) <= allowed
    finally:
        path.unlink(missing_ok=True)
