"""`plan`. The oracle is NumPy, making the same copies one after another."""

import itertools
import pickle
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devferry as dv
import layouts
from support import PADDED, assert_same, is_freed, noise, ramp, stall

SENT = (slice(1, 2), slice(1, -1), slice(-2, -1))
RECEIVED = (slice(-1, None), slice(1, -1), slice(0, 1))


def halo_pieces():
    """The 26 pairs of indices, (ghost cells, cells), of a periodic grid."""
    return [
        (tuple(RECEIVED[i] for i in way), tuple(SENT[i] for i in way))
        for way in itertools.product(range(3), repeat=3)
        if way != (1, 1, 1)
    ]


def rounds_of(plan):
    return str(plan).count("then:") + 1


def test_a_halo_exchange_is_one_fused_step(place):
    expected = ramp(9, 8, 7, dtype="f8")
    grid = dv.to_device(expected, **place)
    plan = dv.plan([(grid[ghosts], grid[cells]) for ghosts, cells in halo_pieces()])
    assert_same(grid, expected)
    plan.run()
    assert_same(grid, np.pad(expected[1:-1, 1:-1, 1:-1], 1, mode="wrap"))
    assert rounds_of(plan) == 1
    if place["device"].backend != "delayed":  # It has no compiler, and so takes transfers.
        assert str(plan).count("route:") == 1
        assert "fused: 26 copies" in str(plan)


@pytest.mark.parametrize("queued", [False, True])
def test_halos_go_to_another_device_and_back(place, other, queued):
    expected = ramp(6, 7, 8, dtype="f8")
    grid, queue = dv.to_device(expected, **place), dv.Queue(place["device"]) if queued else None
    pieces = [(g, c, dv.empty(grid[c].shape, "f8", device=other)) for g, c in halo_pieces()]
    plan = dv.plan(
        pair for g, c, message in pieces for pair in [(message, grid[c]), (grid[g], message)]
    )
    assert rounds_of(plan) == 2
    for step in (1, 2):
        grid.set(expected * step)
        plan.run(queue=queue)
        assert_same(grid, np.pad(expected[1:-1, 1:-1, 1:-1] * step, 1, mode="wrap"))


@settings(max_examples=25)
@given(pairs=st.lists(layouts.copies(), max_size=8), data=st.data())
def test_any_pairs_give_the_result_of_copying_in_order(device, other, pairs, data):
    nbytes = max((layout.end for pair in pairs for layout in pair), default=1)
    raws = [noise(nbytes, seed=seed) for seed in range(4)]
    buffers = [
        dv.Buffer.to_device(raw, device=where, kind=data.draw(st.sampled_from(where.kinds)))
        for raw, where in zip(raws, [device, device, other, other], strict=True)
    ]
    chosen = [data.draw(st.tuples(st.integers(0, 3), st.integers(0, 3))) for _ in pairs]
    copies = list(zip(pairs, chosen, strict=True))
    plan = dv.plan((d.on_device(buffers[i]), s.on_device(buffers[j])) for (d, s), (i, j) in copies)
    for where in data.draw(st.permutations([None, device, other]))[:2]:
        plan.run(queue=where and dv.Queue(where))
        for (dst, src), (i, j) in copies:
            layouts.assign(dst.on_host(raws[i]), src.on_host(raws[j].copy()))
        for buffer, raw in zip(buffers, raws, strict=True):
            assert_same(buffer.copy_to_host(), raw)


@settings(max_examples=15)
@given(pairs=st.lists(layouts.copies(), min_size=4, max_size=8))
def test_independent_pairs_of_any_layout_are_fused(device, other, pairs):
    sides = []
    for seed, (dst, src) in enumerate(pairs):
        raw, source = noise(dst.end + 8, seed=seed), noise(src.end, seed=100 + seed)
        to = dv.Buffer.to_device(raw, device=device)
        sides.append((to, raw, src.on_device(dv.Buffer.to_device(source, device=other))))
        layouts.assign(dst.on_host(raw), src.on_host(source))
    plan = dv.plan(
        (dst.on_device(to), src) for (dst, _), (to, _, src) in zip(pairs, sides, strict=True)
    )
    assert rounds_of(plan) == 1
    plan.run()
    for to, raw, _ in sides:
        assert_same(to.copy_to_host(), raw)


def test_pairs_convert(device, other):
    views = [lambda a: a, lambda a: a.T, lambda a: a[::-1, 1::3], lambda a: a[3], lambda a: a[1:]]
    types = [("f4", "f2"), ("f2", "f4"), ("f4", "f4")]
    pairs, results = [], []
    for view, (to, of) in itertools.product(views, types):
        source = (ramp(40, 64) / 7).astype(of)
        dst = dv.empty(view(source).shape, to, device=device)
        pairs.append((dst, view(dv.to_device(source, device=other))))
        results.append(view(source).astype(to))
    dv.plan(pairs, casting="same_kind").run()
    for (dst, _), expected in zip(pairs, results, strict=True):
        assert_same(dst, expected)


def test_more_buffers_than_a_kernel_has_arguments(device, other):
    values = noise((150, 100))
    sources = [dv.to_device(row, device=other) for row in values]
    copies = [dv.zeros(100, "u1", device=device) for _ in values]
    dv.plan(zip(copies, sources, strict=True)).run()
    assert_same(np.stack([each.get() for each in copies]), values)


def test_more_bytes_than_the_staging_holds_and_some_large_copies(device):
    values = noise((48, 230_000))
    large = noise((2, 5 << 20))
    rows, whole = (dv.zeros(x.shape, "u1", device=device) for x in (values, large))
    back, whole_back = np.zeros_like(values), np.zeros_like(large)
    up = [(rows[i], values[i]) for i in range(48)] + [(whole[i], large[i]) for i in range(2)]
    down = [(back[i], rows[i]) for i in range(48)] + [(whole_back[i], whole[i]) for i in range(2)]
    dv.plan(up + down).run()
    assert_same(back, values)
    assert_same(whole_back, large)


def test_columns_are_independent_however_many(device):
    values = ramp(5, 700)
    src, dst = dv.to_device(values, device=device), dv.zeros((5, 700), "i4", device=device)
    # The last pair depends on the first, across the point where testing each two of them stops.
    plan = dv.plan([*((dst[:, i], src[:, i]) for i in range(700)), (dst[:, 1], dst[:, 0])])
    assert rounds_of(plan) <= 4
    plan.run()
    values[:, 1] = values[:, 0]
    assert_same(dst, values)


def test_a_chain_of_dependent_copies_keeps_its_order(device):
    array = dv.to_device(ramp(6, 4), device=device)
    dv.plan((array[i + 1], array[i]) for i in range(5)).run()
    assert_same(array, np.tile(ramp(4), (6, 1)))


def test_a_value_that_the_plan_writes_is_what_it_repeats(device, queue):
    value, first = np.zeros((), "i4"), dv.to_device(np.int32(5), device=device)
    filled = dv.zeros(600_000, "i4", device=device)
    plan = dv.plan([(value, first), (filled, value)])
    for number, where in [(5, None), (6, queue), (7, None)]:
        first.set(number)
        plan.run(queue=where)
        assert_same(filled, np.full(600_000, number, "i4"))


def test_runs_are_ordered_with_queued_work(device, queue):
    src, dst = dv.zeros((4, 50), "i4", device=device), np.zeros((4, 50), "i4")
    later, new = dv.zeros((4, 50), "i4", device=device), dv.to_device(ramp(4, 50), device=device)
    plan = dv.plan([(to[i], src[i]) for to in (dst, later) for i in range(4)])
    stall(queue)
    dv.copy(src, new, queue=queue)
    plan.run()
    assert_same(dst, ramp(4, 50))
    assert_same(later, ramp(4, 50))

    src.set(3)
    stall(queue)
    plan.run(queue=queue)
    del plan
    src.set(4)
    assert_same(later, np.full((4, 50), 3, "i4"))


def test_threads_share_a_plan_and_run_their_own(device):
    values = noise((8, 40, 30), "i4")
    src, hosts = dv.to_device(values, device=device), np.zeros((4, 8, 30, 40), "i4")
    plans = [dv.plan((host[i], src[i].T) for i in range(8)) for host in hosts]

    def work(plan):
        for _ in range(10):
            plan.run()

    threads = [threading.Thread(target=work, args=[plan]) for plan in [*plans, plans[0]]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(hosts, np.broadcast_to(values.transpose(0, 2, 1), hosts.shape))


def test_a_plan_keeps_its_operands_alive():
    src, dst = ramp(4), np.zeros(4, "i4")
    plan, reference = dv.plan([(dst, src)]), weakref.ref(src)
    del src
    assert not is_freed(reference)
    plan.run()
    assert_same(dst, ramp(4))
    del plan
    assert is_freed(reference)


def test_a_plan_of_nothing(device):
    array = dv.to_device(ramp(3), device=device)
    for pairs in ([], [(array[:0], ramp(0)), (array, array)]):
        plan = dv.plan(pairs)
        plan.run()
        assert str(plan) == "route: nothing\nmoved: 0 bytes\nstaged: 0 bytes"
    assert_same(array, ramp(3))


class OnlyConverts:
    def __array__(self, dtype=None, copy=None):
        return ramp(4)


@pytest.mark.parametrize(
    ("pair", "error", "cause"),
    [
        ("(array, ramp(4, dtype='f8'))", TypeError, "float64"),
        ("(array, np.zeros(4, PADDED))", TypeError, "int32"),
        ("(array, ramp(5))", ValueError, r"\(5,\)"),
        ("(np.broadcast_to(ramp(4), 4), array)", ValueError, "read-only"),
        ("(array, [1, 2, 3, 4])", TypeError, "src must be an array"),
        ("(array, OnlyConverts())", TypeError, "src must be an array"),
        ("(None, array)", TypeError, "dst must be an array"),
        ("(array, np.zeros(4, object))", TypeError, "object"),
        ("(array,)", ValueError, "1 item"),
        ("ramp(2, 4)", TypeError, "tuple"),
    ],
)
def test_a_bad_pair_is_named_and_nothing_is_written(device, pair, error, cause):
    array = dv.zeros(4, "i4", device=device)
    bad = eval(pair, globals() | {"array": array, "PADDED": PADDED})
    with pytest.raises(error, match=f"plan: pair 2: .*{cause}"):
        dv.plan([(array, ramp(4)), (array, ramp(4)), bad], casting="safe")
    assert_same(array, np.zeros(4, "i4"))


def test_other_misuse():
    with pytest.raises(TypeError, match="not iterable"):
        dv.plan(None)
    with pytest.raises(ValueError, match="casting"):
        dv.plan([], casting="any")
    with pytest.raises(TypeError, match=r"devferry\.plan"):
        dv.Plan()
    with pytest.raises(TypeError, match="pickle"):
        pickle.dumps(dv.plan([]))


def test_a_resized_numpy_array_stops_the_run():
    src, dst, untouched = np.arange(4), np.zeros(4, int), np.zeros(4, int)
    plan = dv.plan([(untouched, np.arange(4)), (dst, src)])
    src.resize(1 << 20, refcheck=False)
    with pytest.raises(ValueError, match="resized"):
        plan.run()
    assert not untouched.any()
