"""Real Dask clusters on loopback. The tests share two clusters, and undo their changes to them."""

import contextlib
import gc
import os
import pickle
import runpy
import signal
import sys
import zlib
from functools import partial

import numpy as np
import pytest
from distributed import Client, WorkerPlugin
from distributed.comm.tcp import TCP

import devferry as dv
from devferry.interop.dask import DevicePlugin
from other_process import eventually
from processes import PATIENCE, assert_loopback_only, local_cluster, started, wait_until
from support import ROOT, VIEWS, assert_placed, assert_same, noise, ramp, run, without_drivers

EXAMPLE = ROOT / "examples" / "dask_chunks.py"
MIB = 1 << 20


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("pair"), workers=2) as client:
        yield client


@pytest.fixture
def client(pair):
    """A cluster of two workers, with none of these tests' plugins registered."""
    pair.wait_for_workers(2, PATIENCE)
    yield pair
    for name in {DevicePlugin.name, DieOnce.name} & set(pair.cluster.scheduler.worker_plugins):
        pair.unregister_worker_plugin(name)


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    """A scheduler that has no driver, and one worker that spills beyond 4 MB."""
    folder = tmp_path_factory.mktemp("lone")
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", folder / "scheduler.json"]
    memory = {"TARGET": "0.001", "SPILL": "False", "PAUSE": "False", "TERMINATE": "False"}
    with (
        started(
            *(sys.executable, "-m", "distributed.cli.dask_scheduler", "--port", "0", *common),
            env=without_drivers(tmp_path_factory.mktemp("no-drivers")),
        ),
        started(
            *(sys.executable, "-m", "distributed.cli.dask_worker", "--no-nanny", *common),
            *("--nthreads", "1", "--memory-limit", "4GB", "--local-directory", folder),
            env={f"DASK_DISTRIBUTED__WORKER__MEMORY__{key}": memory[key] for key in memory},
        ),
    ):
        wait_until((folder / "scheduler.json").exists)
        with Client(
            scheduler_file=str(folder / "scheduler.json"), timeout=PATIENCE, set_as_default=False
        ) as client:
            client.wait_for_workers(1, PATIENCE)
            (imported,) = client.run(lambda: "devferry" in sys.modules).values()
            assert not imported
            yield client


def result(future):
    return future.result(PATIENCE)


def default_devices(client):
    return sorted(client.run(lambda: str(dv.empty(1).device)).values())


def describe(array):
    return str(array.device), array.kind, array.buffer.nbytes, array.get()


def test_a_worker_that_never_imported_devferry_takes_weighs_and_returns_an_array(lone):
    host = ramp(256, 256)
    future = lone.scatter(dv.to_device(host, device="opencl:0")[:, ::2])
    assert lone.nbytes([future.key], summary=False) == {future.key: host.nbytes // 2}
    back = result(future)
    assert_same(back, host[:, ::2])
    assert str(back.device) == "opencl:0"


def test_a_scheduler_with_no_device_relays_arguments_unchanged(lone, place):
    assert lone.run_on_scheduler(lambda: list(map(str, dv.devices()))) == ["cpu"]
    array = dv.to_device(ramp(8), **place)

    def write_through(whole, part):
        part[0] = -1
        return str(whole.device), whole.kind, whole.get().tolist()

    assert result(lone.submit(write_through, array, array[6:])) == (
        str(place["device"]),
        place["kind"],
        [0, 1, 2, 3, 4, 5, -1, 7],
    )


def test_spilling_frees_the_pool_and_reloading_refills_it(lone, device):
    hosts = [noise((1024, 2048), seed=seed) for seed in range(6)]
    lone.register_plugin(DevicePlugin(device, limit=6 * MIB))
    try:
        # Twice the pool's limit in all, so this passes only if spilling frees the blocks.
        futures = [lone.scatter(dv.to_device(host.repeat(2, 1))[:, ::2]) for host in hosts]
        keys = {future.key for future in futures}
        (on_disk,) = lone.run(lambda dask_worker: set(dask_worker.data.disk)).values()
        assert len(keys & on_disk) >= 5
        for future, host in zip(futures, hosts, strict=True):
            report = lone.submit(lambda a: (str(a.device), a.tobytes()[-4096:]), future)
            assert result(report) == (str(device), host.tobytes()[-4096:])
            assert_same(result(future), host)
    finally:
        lone.unregister_worker_plugin(DevicePlugin.name)


def test_a_worker_short_of_memory_empties_its_pools_cache(lone):
    """This worker's memory use is always above its spill target."""

    def find_pool():
        return next(each for each in gc.get_referents(*gc.get_objects()) if type(each) is dv.Pool)

    def held_bytes():
        return find_pool().held_bytes

    def fill_cache():
        dv.empty(MIB, "u1")
        return held_bytes()

    lone.register_plugin(DevicePlugin("cpu"))
    try:
        # `run` occupies the event loop, so nothing trims before it returns.
        assert list(lone.run(fill_cache).values()) == [MIB]
        wait_until(lambda: not any(lone.run(held_bytes).values()))
    finally:
        lone.unregister_worker_plugin(DevicePlugin.name)


def test_every_process_listens_on_loopback_only(client, lone):
    addresses = [at for each in (client, lone) for at in (each.scheduler.address, *each.nthreads())]
    ports = {int(address.rpartition(":")[2]) for address in addresses}
    assert assert_loopback_only(os.getpid()) >= ports


def test_views_reach_a_worker_and_come_back_as_their_own_elements(client, place):
    host = ramp(4, 5, 6)
    array = dv.to_device(host, **place)
    futures = client.scatter([select(array) for select in VIEWS.values()])
    reports = client.gather(client.map(describe, futures))
    for select, (device, kind, nbytes, values) in zip(VIEWS.values(), reports, strict=True):
        assert (device, kind, nbytes) == (str(place["device"]), place["kind"], select(host).nbytes)
        assert_same(values, select(host))

    column = result(client.submit(lambda whole: whole[:, 1, 2], futures[0]))
    assert_same(column, host[:, 1, 2])
    assert_placed(column, **place)
    assert column.buffer.nbytes == column.nbytes


def test_scattering_slices_sends_the_array_once(client, device, monkeypatch):
    sent = []
    write = TCP.write

    async def counted_write(comm, *arguments, **options):
        sent.append(await write(comm, *arguments, **options))
        return sent[-1]

    host = noise((512, 2048))
    array = dv.to_device(host, device=device)
    with monkeypatch.context() as patch:
        patch.setattr(TCP, "write", counted_write)
        futures = client.scatter([array[:, first::16] for first in range(16)], direct=True)
    assert host.nbytes <= sum(sent) < 1.1 * host.nbytes
    for first, arrived in enumerate(client.gather(futures)):
        assert_same(arrived, host[:, first::16])


def test_a_result_passes_between_workers_onto_the_receivers_device(client):
    client.register_plugin(DevicePlugin(["cpu", "opencl:0"]))
    by_device = {spec: at for at, spec in client.run(lambda: str(dv.empty(1).device)).items()}
    made = client.submit(lambda: dv.to_device(ramp(6, 8))[::2].T, workers=by_device["cpu"])
    device, _, nbytes, values = result(client.submit(describe, made, workers=by_device["opencl:0"]))
    assert (device, nbytes) == ("opencl:0", 96)
    assert_same(values, ramp(6, 8)[::2].T)


def test_a_changed_array_is_scattered_anew(client, device):
    array = dv.zeros(4, "i4", device=device)
    before = client.scatter(array)
    array[3] = 7
    after = client.scatter(array)
    assert [result(each).get().tolist() for each in (before, after)] == [[0] * 4, [0, 0, 0, 7]]


@pytest.mark.parametrize("scattered", [True, False])
def test_workers_write_to_one_shared_array_and_nothing_holds_it_afterwards(client, scattered):
    def fill(handle, row):
        handle.open()[row] = row + 1

    def is_let_go():
        gc.collect()
        client.run(gc.collect)
        return pool.active_bytes == 0

    pool = dv.Pool("cpu", shareable=True)
    array = dv.zeros((3, 1000), "i4", allocator=pool)
    handle = client.scatter(dv.share(array)) if scattered else dv.share(array)
    for row, worker in enumerate(client.scheduler_info()["workers"]):
        result(client.submit(fill, handle, row, workers=[worker]))
    # Dask pickles a function once more, for its name.
    result(client.submit(fill, handle, 2) if scattered else client.submit(partial(fill, handle, 2)))
    del handle
    if not scattered:  # The scheduler logs its latest messages, arguments included.
        for stream in client.cluster.scheduler.stream_comms.values():
            stream.recent_message_log.clear()
    assert array[:, -1].get().tolist() == [1, 2, 3]
    del array
    assert eventually(is_let_go)


def test_a_handle_passes_from_worker_to_worker(client):
    first, second = client.scheduler_info()["workers"]
    made = client.submit(lambda: dv.share(ramp(5)), workers=[first], pure=False)
    result(client.submit(lambda handle: handle.open().fill(7), made, workers=[second]))
    assert result(made).open().tolist() == [7] * 5


def test_views_alias_inside_a_packed(client, device):
    array = dv.to_device(ramp(100_000), device=device)
    future = client.scatter(dv.pack({"left": array[:6], "right": array[4:8]}))

    def write_through(packed):
        views = packed.unpack()
        views["right"][0] = -1
        return packed.nbytes, str(views["left"].device), views["left"].get().tolist()

    assert result(client.submit(write_through, future)) == (32, str(device), [0, 1, 2, 3, -1, 5])


@pytest.mark.parametrize("spec", ["cpu", "opencl:0"])
def test_workers_compile_only_what_brings_no_binary(client, spec):
    @dv.vectorize(["int32(int32)"])
    def triple(x):
        return 3 * x

    def call(function, array):
        return function(array).get().tolist(), tuple(function.cache_info())

    array = dv.to_device(ramp(3), device=spec)
    source_only = pickle.loads(pickle.dumps(triple))
    triple(array)
    for address in client.nthreads():
        for shipped in (triple, client.scatter(triple, workers=address)):
            values, (compiled, _) = result(
                client.submit(call, shipped, array, workers=address, pure=False)
            )
            assert (values, compiled) == ([0, 3, 6], 0)
    # An array of another rank needs a new program. This shows that the count detects a compilation.
    _, (compiled, _) = result(
        client.submit(call, source_only, dv.zeros((3, 3), "i4", device=spec).T[::2])
    )
    assert compiled == 1


@pytest.mark.parametrize(
    "error", [dv.Error, dv.DeviceError, dv.CompileError, dv.FormatError, dv.OutOfMemoryError]
)
def test_errors_keep_their_type_on_the_way_to_the_client(client, error):
    def fail():
        raise error("the cause")

    arrived = client.submit(fail).exception(PATIENCE)
    assert (type(arrived), str(arrived)) == (error, "the cause")


def test_the_plugin_deals_devices_in_turn_and_can_be_replaced_or_removed(client):
    client.register_plugin(DevicePlugin(["opencl:1", dv.Device("opencl:0"), "cpu"]))
    assert default_devices(client) == ["opencl:0", "opencl:1"]
    client.register_plugin(DevicePlugin("opencl:1"))
    assert default_devices(client) == ["opencl:1", "opencl:1"]
    client.unregister_worker_plugin(DevicePlugin.name)
    assert default_devices(client) == [str(dv.empty(1).device)] * 2


def test_the_plugins_pool_serves_tasks(client):
    def allocate():
        return dv.empty(2 * MIB, "u1").nbytes

    client.register_plugin(DevicePlugin("opencl:0", limit=MIB))
    with pytest.raises(dv.OutOfMemoryError):
        result(client.submit(allocate, pure=False))
    client.register_plugin(DevicePlugin("opencl:0", pool=False))
    assert result(client.submit(allocate, pure=False)) == 2 * MIB


def test_the_plugin_keeps_a_workers_own_choice_of_device(client):
    client.run(lambda: os.environ.update(DEVFERRY_DEVICE="opencl:1"))
    try:
        client.register_plugin(DevicePlugin())
    finally:
        client.run(lambda: os.environ.pop("DEVFERRY_DEVICE"))
    assert default_devices(client) == ["opencl:1", "opencl:1"]


def test_the_plugin_reports_a_device_that_a_worker_lacks(client):
    with pytest.raises(dv.DeviceError, match="opencl:99"):
        client.register_plugin(DevicePlugin("opencl:99"))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": 0}, TypeError),
        ({"device": []}, ValueError),
        ({"pool": MIB}, TypeError),
        ({"limit": -1}, ValueError),
        ({"limit": "1GB"}, TypeError),
        ({"pool": False, "limit": MIB}, ValueError),
    ],
    ids=str,
)
def test_the_plugin_refuses_bad_arguments_at_once(options, error):
    with pytest.raises(error):
        DevicePlugin(**options)


class DieOnce(WorkerPlugin):
    """Kills the first worker that starts a task."""

    name = "die-once"

    def __init__(self, marker):
        self.marker = marker

    def transition(self, key, start, finish, **details):
        if finish == "executing":
            with contextlib.suppress(FileExistsError):
                self.marker.touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("specs", [["cpu", "cpu"], ["opencl:0", "opencl:1"]], ids="-".join)
def test_the_example_survives_a_killed_worker(client, specs, tmp_path):
    example = runpy.run_path(str(EXAMPLE), run_name="not_importable")
    host = np.random.default_rng(1).random((40, 67), np.float32)
    client.register_plugin(DevicePlugin(specs))
    before = set(client.run(os.getpid).values())
    client.register_plugin(DieOnce(tmp_path / "died"))

    image = dv.to_device(host, device=specs[0])
    sharpened, _ = example["map_chunks"](client, example["sharpen"], image)
    assert_same(sharpened, example["sharpen_with_numpy"](host))

    client.wait_for_workers(2, PATIENCE)
    assert len(before & set(client.run(os.getpid).values())) == 1
    assert default_devices(client) == specs  # The new worker took over the dead one's device.


def test_the_example_runs_as_a_program():
    printed = run(sys.executable, EXAMPLE, "--device=opencl", "--workers=1", "--size=99")
    assert "the workers compiled 0 programs\nagainst NumPy: ok" in printed


@pytest.mark.slow
def test_more_than_2_gib_arrive_whole(tmp_path):
    size = 2**31 + 8
    array = dv.zeros(size, "u1", device="cpu")
    np.asarray(array).view("u8")[:] = np.arange(size // 8, dtype="u8")
    array[-1] = 0xA5
    expected = zlib.crc32(array)
    with local_cluster(tmp_path, workers=1) as client:
        future = client.scatter(array, direct=True)
        report = client.submit(lambda a: (a.nbytes, a[-1].item(), zlib.crc32(a)), future)
        assert result(report) == (size, 0xA5, expected)
